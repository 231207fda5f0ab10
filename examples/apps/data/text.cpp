#include "examples/apps/data/text.hpp"

#include <iconv.h>
#include <utf8proc.h>

#include <array>
#include <cerrno>
#include <memory>

namespace example {
namespace {

const std::uint8_t* bytes_of(std::string_view text) { return reinterpret_cast<const std::uint8_t*>(text.data()); }

struct Character {
  utf8proc_int32_t code = -1;  // for a byte that is not UTF-8
  std::size_t size = 1;
};

Character first_character(std::string_view text) {
  Character character;
  const auto size = utf8proc_iterate(bytes_of(text), std::ssize(text), &character.code);
  if (size > 0) character.size = size;
  return character;
}

std::string key(std::string_view text, int more_options) {
  // Sorting a run of accents takes quadratic time, and text this long is neither a name nor a category.
  if (text.size() > 1000) return std::string(text);
  const int options = UTF8PROC_STABLE | UTF8PROC_COMPOSE | UTF8PROC_COMPAT | UTF8PROC_IGNORE | UTF8PROC_STRIPCC;
  utf8proc_uint8_t* mapped = nullptr;
  const auto size =
      utf8proc_map(bytes_of(text), std::ssize(text), &mapped, static_cast<utf8proc_option_t>(options | more_options));
  const std::unique_ptr<void, void (*)(void*)> owner(mapped, std::free);
  if (size == UTF8PROC_ERROR_NOMEM) throw std::bad_alloc();
  if (size < 0) return std::string(text);
  std::string result;
  for (const char c : std::string_view(reinterpret_cast<const char*>(mapped), size)) {
    if (c != ' ' || !(result.empty() || result.ends_with(' '))) result += c;
  }
  if (result.ends_with(' ')) result.pop_back();
  return result;
}

}  // namespace

std::size_t utf8_length(std::string_view bytes) {
  std::size_t length = 0;
  while (length < bytes.size()) {
    const bool ascii = static_cast<unsigned char>(bytes[length]) < 0x80;
    const Character character = ascii ? Character{0} : first_character(bytes.substr(length));
    if (character.code < 0) break;
    length += character.size;
  }
  return length;
}

const char* marked_encoding(std::string_view bytes) {
  using namespace std::string_view_literals;
  if (bytes.starts_with("\xff\xfe\0\0"sv) || bytes.starts_with("\0\0\xfe\xff"sv)) return "UTF-32";
  if (bytes.starts_with("\xff\xfe") || bytes.starts_with("\xfe\xff")) return "UTF-16";
  return bytes.starts_with(kByteOrderMark) ? "UTF-8" : nullptr;
}

bool to_utf8(std::string_view bytes, const std::string& encoding, std::string& text) {
  iconv_t opened = iconv_open("UTF-8", encoding.c_str());
  if (reinterpret_cast<std::intptr_t>(opened) == -1) {
    throw norma::Error(fmt::format("--encoding: got {}, but needs a name that `iconv -l` lists", quote(encoding)));
  }
  const std::unique_ptr<void, int (*)(iconv_t)> converter(opened, iconv_close);
  char* in = const_cast<char*>(bytes.data());  // iconv only reads it
  std::size_t left = bytes.size();
  text.reserve(left);
  // A last call with no input gives the letter that some code pages hold back for an accent.
  for (bool last = false; !last;) {
    last = left == 0;
    std::array<char, 1 << 16> block;
    char* out = block.data();
    std::size_t room = block.size();
    const bool stuck = iconv(opened, last ? nullptr : &in, &left, &out, &room) == SIZE_MAX && errno != E2BIG;
    text.append(block.data(), out);
    if (stuck) return false;
  }
  return true;
}

std::string name_key(std::string_view name) { return key(name, UTF8PROC_CASEFOLD); }

std::string cased_key(std::string_view value) { return key(value, 0); }

std::string value_key(std::string_view value) {
  const std::string cased = cased_key(value);
  return first_character(cased).size == cased.size() ? cased : name_key(value);
}

std::string printable(std::string_view bytes) {
  std::string text;
  while (!bytes.empty()) {
    const auto [code, size] = first_character(bytes);
    const utf8proc_category_t category = code < 0 ? UTF8PROC_CATEGORY_CC : utf8proc_category(code);
    const bool acts = category == UTF8PROC_CATEGORY_CC || category == UTF8PROC_CATEGORY_CF ||
                      category == UTF8PROC_CATEGORY_ZL || category == UTF8PROC_CATEGORY_ZP;
    for (const unsigned char byte : bytes.substr(0, size)) {
      text += acts ? fmt::format("\\x{:02x}", byte) : std::string(1, static_cast<char>(byte));
    }
    bytes.remove_prefix(size);
  }
  return text;
}

std::string quote(std::string_view text) {
  constexpr std::size_t kMostBytes = 60;
  if (text.size() <= kMostBytes) return fmt::format("\"{}\"", printable(text));
  return fmt::format("\"{}...\"", printable(text.substr(0, utf8_length(text.substr(0, kMostBytes)))));
}

std::string quote_path(const std::filesystem::path& path) { return fmt::format("\"{}\"", printable(path.native())); }

std::string counted(std::int64_t count, std::string_view noun) {
  return fmt::format("{} {}{}", count, noun, count == 1 ? "" : noun.ends_with('s') ? "es" : "s");
}

std::string listed(const std::vector<std::string>& items, std::ptrdiff_t most) {
  const auto shown = std::min(std::ssize(items), most);
  const std::string others = shown < std::ssize(items) ? fmt::format(" and {} more", items.size() - shown) : "";
  return fmt::format("{}{}", fmt::join(items.begin(), items.begin() + shown, ", "), others);
}

}  // namespace example
