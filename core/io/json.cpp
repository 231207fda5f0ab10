#include "core/io/json.hpp"

#include <set>
#include <vector>

#include "core/base/fail.hpp"
#include "core/io/file.hpp"

namespace norma::io {
namespace {

constexpr int kMaxLevels = 64;
// More than the tensors of the longest header have. Each takes up to 200 bytes of memory, however short its text is.
constexpr int kMaxValues = 21'000'000;

[[noreturn]] void refuse_syntax(std::string_view subject, std::size_t position) {
  fail("{} is not valid JSON in UTF-8, at its byte {}", subject, position);
}

}  // namespace

// The parser takes a zero byte for the end and skips a byte order mark. And before it reports an error, it spells out
// each control character since the last token, which for megabytes of line breaks takes gigabytes.
void screen_json(std::string_view subject, std::string& text) {
  if (text.starts_with('\xEF')) refuse_syntax(subject, 1);
  bool in_string = false;
  int levels = 0, values = 0;
  for (std::size_t i = 0; i < text.size(); ++i) {
    const char byte = text[i];
    if (byte == '"') {
      in_string = !in_string;
    } else if (byte == '\\') {
      ++i;
    } else if (static_cast<unsigned char>(byte) < ' ') {
      if (in_string || (byte != '\t' && byte != '\n' && byte != '\r')) refuse_syntax(subject, i + 1);
      text[i] = ' ';
    } else if (!in_string) {
      const bool opens = byte == '[' || byte == '{';
      if (byte == ']' || byte == '}') --levels;
      if (opens && ++levels > kMaxLevels) fail("{} is nested past the limit of {} levels", subject, kMaxLevels);
      if ((opens || byte == ',') && ++values > kMaxValues)
        fail("{} passes the limit of {} values", subject, kMaxValues);
    }
  }
}

Json parse_json(std::string_view subject, std::string text) {
  screen_json(subject, text);
  std::vector<std::set<std::string>> keys(kMaxLevels + 1);  // of the open object at each level
  const auto check_key = [&](int level, Json::parse_event_t event, const Json& key) {
    if (event == Json::parse_event_t::object_start) keys[level + 1].clear();
    if (event == Json::parse_event_t::key && !keys[level].insert(key.get<std::string>()).second) {
      fail("{} has the key {} twice", subject, quote(key.get<std::string>()));
    }
    return false;
  };
  try {
    // The keys get a pass that keeps nothing, since the parser needs quadratic time to build a tree beside a callback.
    std::ignore = Json::parse(text, check_key);
    keys.clear();
    return Json::parse(text);
  } catch (const Json::parse_error& error) {  // its own message would repeat the file's bytes, however many
    refuse_syntax(subject, error.byte);
  } catch (const Json::out_of_range&) {
    fail("{} has a number that overflows, but needs each to fit in f64", subject);
  }
}

std::string_view kind_of(const Json& value) {
  if (value.is_number_unsigned())
    return value.get<std::uint64_t>() > INT64_MAX ? "a number that overflows" : "a number";
  if (value.is_number()) return value.is_number_float() ? "a fraction or a number that overflows" : "a negative number";
  if (value.is_structured()) return value.is_array() ? "a list" : "an object";
  return value.is_string() ? "text" : value.is_null() ? "null" : "true or false";
}

}  // namespace norma::io
