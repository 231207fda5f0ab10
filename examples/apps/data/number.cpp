#include "examples/apps/data/number.hpp"

#include <strings.h>

#include <algorithm>
#include <charconv>
#include <cstdlib>
#include <limits>
#include <string>

namespace example {
namespace {

const Words kCurrencies = {"$", "€", "£", "¥", "₹"};

bool is_digit(char c) { return c >= '0' && c <= '9'; }

/// Removes the one of `words` that the text starts with, and tells whether there was one.
bool take(std::string_view& text, Words words) {
  const auto* word = std::find_if(words.begin(), words.end(), [&](std::string_view w) { return text.starts_with(w); });
  if (word != words.end()) text.remove_prefix(word->size());
  return word != words.end();
}

std::string_view take_digits(std::string_view& text) {
  const std::string_view digits(text.begin(), std::find_if_not(text.begin(), text.end(), is_digit));
  text.remove_prefix(digits.size());
  return digits;
}

/// The digits before the decimal mark, without the marks between their groups of three.
std::string take_whole_part(std::string_view& text, char decimal) {
  std::string digits(take_digits(text));
  if (digits.empty() || digits.size() > 3 || digits[0] == '0') return digits;
  for (std::string_view rest = text; take(rest, {decimal == '.' ? "," : ".", " ", "\u00a0", "\u202f", "'", "’"});) {
    const std::string_view group = take_digits(rest);
    if (group.size() != 3) break;
    digits += group;
    text = rest;
  }
  return digits;
}

std::optional<double> parse_formatted(std::string_view text, char decimal) {
  const auto take_currency = [&] { return take(text, kCurrencies); };
  const auto take_space = [&] { take(text, {" ", "\u00a0", "\u202f"}); };
  double scale = 1;
  if (text.ends_with('-') || (text.ends_with(')') && take(text, {"("}))) {  // as in accounts
    text.remove_suffix(1);
    scale = -1;
    take_currency();
  } else if (text.empty() || !is_digit(text[0])) {
    if (take_currency()) take_space();
    if (!take(text, {"+"}) && take(text, {"-", "−"})) scale = -1;
    if (take_currency()) take_space();
    if (is_one_of(text, {"inf", "infinity"})) return std::numeric_limits<double>::infinity();
  }
  const std::size_t size = text.size();
  std::string plain = take_whole_part(text, decimal);
  const bool grouped = plain.size() < size - text.size();
  if (take(text, {{&decimal, 1}})) plain.append(".").append(take_digits(text));
  if (plain.empty() || plain == ".") return {};
  if (!text.empty()) {
    if (!grouped && take(text, {"e", "E"})) {
      plain += !take(text, {"+"}) && take(text, {"-"}) ? "e-" : "e";
      plain += take_digits(text);
      if (!is_digit(plain.back())) return {};
    }
    take_space();
    if (!take_currency() && take(text, {"%"})) scale /= 100;
    if (!text.empty()) return {};
  }
  double value = 0;
  if (std::from_chars(plain.data(), plain.data() + plain.size(), value).ec != std::errc()) {
    value = std::strtod(plain.c_str(), nullptr);  // tells too small from too large
  }
  return scale * value;
}

}  // namespace

bool is_one_of(std::string_view text, Words words) {
  return std::any_of(words.begin(), words.end(), [&](std::string_view word) {
    return text.size() == word.size() && strncasecmp(text.data(), word.data(), word.size()) == 0;
  });
}

std::optional<double> parse_number(std::string_view text, char decimal) {
  // Most cells are plain. One that ends with a digit is not "nan".
  if (!text.empty() && is_digit(text.back()) && (decimal == '.' || text.find('.') == std::string_view::npos)) {
    double value = 0;
    const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
    if (error == std::errc() && end == text.data() + text.size()) return value;
  }
  return parse_formatted(text, decimal);
}

std::string_view unit_of(std::string_view number) {
  if (number.empty() || (is_digit(number.front()) && is_digit(number.back()))) return "";
  const auto* sign =
      std::ranges::find_if(kCurrencies, [&](auto currency) { return number.find(currency) != number.npos; });
  return number.find('%') != number.npos ? "%" : sign != kCurrencies.end() ? *sign : "";
}

bool is_missing(std::string_view cell) {
  return cell.empty() || is_one_of(cell, {"na", "n/a", "#n/a", "<na>", "nan", "-nan", "null", "\\n", "?"});
}

bool is_missing_number(std::string_view cell) {
  return is_missing(cell) || is_one_of(cell, {"-", "--", ".", "none", "unknown", "missing"});
}

}  // namespace example
