#include "examples/apps/trainer/escape.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <bit>

#include "examples/apps/data/text.hpp"

namespace example {
namespace {

/// Or the first byte, if the text does not start with UTF-8.
std::string_view leading_character(std::string_view text) {
  const std::string_view first = text.substr(0, std::max(1, std::countl_one(static_cast<unsigned char>(text[0]))));
  return utf8_length(first) == first.size() ? first : text.substr(0, 1);
}

bool is_formula(std::string_view text) {
  const std::size_t start = text.find_first_not_of(" \t\r\n");
  if (start == text.npos) return false;
  if (text[start] == '=' || text[start] == '@') return true;
  // Classes are often called -1 and +1, which are only numbers.
  return (text[start] == '+' || text[start] == '-') && text.find_first_not_of("0123456789.", start + 1) != text.npos;
}

}  // namespace

std::vector<std::string> printable_characters(std::string_view text, std::string_view allowed) {
  std::vector<std::string> characters;
  while (!text.empty()) {
    const std::string_view character = leading_character(text);
    // Persian, Indic scripts and emoji are spelt with the two joiners.
    const bool stays = allowed.find(character) != allowed.npos || character == "\u200c" || character == "\u200d";
    characters.push_back(stays ? std::string(character) : printable(character));
    text.remove_prefix(character.size());
  }
  return characters;
}

std::string printable_lines(std::string_view text) {
  return fmt::format("{}", fmt::join(printable_characters(text, "\t\n"), ""));
}

std::string xml_text(std::string_view text) {
  std::string result;
  for (const std::string& character : printable_characters(text)) {
    if (character == "<" || character == ">" || character == "&") {
      result += fmt::format("&#{};", int{character[0]});
    } else {
      result += character == "\ufffe" || character == "\uffff" ? "\ufffd" : character;  // XML has neither
    }
  }
  return result;
}

std::string csv_cell(std::string_view text) {
  std::string cell = std::string(is_formula(text) ? "'" : "") + printable_lines(text);
  // Some spreadsheets part the cells at semicolons or tabs.
  if (cell.find_first_of(",;\"\t\n") == cell.npos && !cell.starts_with(' ') && !cell.ends_with(' ')) return cell;
  std::string quoted = "\"";
  for (const char c : cell) quoted.append(c == '"' ? 2 : 1, c);
  return quoted + '"';
}

}  // namespace example
