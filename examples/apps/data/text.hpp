// Users' text: decoded, compared, and shown in messages.
#pragma once

#include <fmt/format.h>

#include <cstdint>
#include <filesystem>
#include <norma/error.hpp>
#include <string>
#include <string_view>
#include <vector>

namespace example {

/// Lines for the user, safe to print.
using Notes = std::vector<std::string>;

/// How many of the first bytes are UTF-8.
std::size_t utf8_length(std::string_view bytes);
inline constexpr std::string_view kByteOrderMark = "\ufeff";
/// The encoding that a byte order mark at the start names, or null.
const char* marked_encoding(std::string_view bytes);
/// Appends to `text` as far as the bytes are in `encoding`, which has iconv's name. Tells whether they all are.
bool to_utf8(std::string_view bytes, const std::string& encoding, std::string& text);

/// The same for names that differ only in letter case, in runs of spaces, or in how Unicode spells them.
std::string name_key(std::string_view name);
/// As name_key, but letter case matters.
std::string cased_key(std::string_view value);
/// As name_key, but "a" and "A" stay apart: single letters are classes of their own in handwriting.
std::string value_key(std::string_view value);

/// Any bytes as UTF-8 that does nothing to a terminal. The rest becomes \xNN.
std::string printable(std::string_view bytes);
/// Printable, in quotes, and cut short if it is long.
std::string quote(std::string_view text);
std::string quote_path(const std::filesystem::path& path);
/// "1 row", "2 rows".
std::string counted(std::int64_t count, std::string_view noun);
/// The first few items, and the number of the others.
std::string listed(const std::vector<std::string>& items, std::ptrdiff_t most = 12);

/// Throws a norma::Error that starts with the file's name.
template <class... Args>
[[noreturn]] void refuse(const std::filesystem::path& path, fmt::format_string<Args...> cause, Args&&... args) {
  throw norma::Error(quote_path(path) + " " + fmt::format(cause, std::forward<Args>(args)...));
}

}  // namespace example
