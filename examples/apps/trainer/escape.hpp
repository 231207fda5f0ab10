// Users' text, made fit for the place where it is written.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace example {

/// The text's characters in UTF-8. A control character, or a byte that is not UTF-8, comes as \xNN for each byte.
/// Those in `allowed` stay as they are.
std::vector<std::string> printable_characters(std::string_view text, std::string_view allowed = "");
/// Likewise, with the text's tabs and line breaks.
std::string printable_lines(std::string_view text);

std::string xml_text(std::string_view text);

/// Quoted where it needs to be, and after an apostrophe if a spreadsheet would take it for a formula.
std::string csv_cell(std::string_view text);

}  // namespace example
