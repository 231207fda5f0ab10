#pragma once

#include <optional>
#include <string_view>

namespace example {

/// A number as a spreadsheet shows it: "-1.5e3", "1,234.5", "1 234,5", "$12", "12%", "(12)". `decimal` is '.' or ',',
/// and the other of the two may part thousands. One that is out of range, or "inf", gives infinity.
std::optional<double> parse_number(std::string_view text, char decimal);
/// With either decimal mark.
inline bool is_number(std::string_view text) { return parse_number(text, '.') || parse_number(text, ','); }
/// The percent sign or the currency of a number. Empty if it has none.
std::string_view unit_of(std::string_view number);

using Words = std::initializer_list<std::string_view>;
/// Letter case does not matter.
bool is_one_of(std::string_view text, Words words);

/// Whether the cell is empty, or what a program writes for no value: "NA", "NaN", "null", "?" and the like.
bool is_missing(std::string_view cell);
/// Also "-", "None" and "unknown", which can be categories in a column of text.
bool is_missing_number(std::string_view cell);

}  // namespace example
