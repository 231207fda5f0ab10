#include "core/io/json.hpp"

#include "core/base/fail.hpp"

namespace norma::io {

void JsonReader::parse(std::string text) {
  blank_control_characters(text);
  Json::sax_parse(text, this);
}

/// The parser takes a zero byte for the end and skips a byte order mark. And before it reports an error, it spells out
/// each control character since the last token, which for megabytes of line breaks takes gigabytes.
void JsonReader::blank_control_characters(std::string& text) const {
  if (text.starts_with('\xEF')) refuse(1);
  bool in_string = false;
  for (std::size_t i = 0; i < text.size(); ++i) {
    if (text[i] == '"') {
      in_string = !in_string;
    } else if (text[i] == '\\') {
      ++i;
    } else if (static_cast<unsigned char>(text[i]) < ' ') {
      if (in_string || (text[i] != '\t' && text[i] != '\n' && text[i] != '\r')) refuse(i + 1);
      text[i] = ' ';
    }
  }
}

void JsonReader::refuse(std::size_t position) const {
  fail("{} is not valid JSON in UTF-8, at its byte {}", subject_, position);
}

}  // namespace norma::io
