#include "examples/apps/data/number_columns.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "examples/apps/data/number.hpp"

namespace example {
namespace {

constexpr double kLargest = 1e100;  // so that sums of squares stay finite

NumberSurvey survey_cells(const Column& column) {
  NumberSurvey survey;
  for (std::size_t row = 0; row < column.size(); ++row) {
    const std::string_view cell = column[row];
    const auto mark = [row](std::optional<std::size_t>& first) { first = first.value_or(row); };
    const bool has_point = cell.find('.') != std::string_view::npos;
    const bool unmarked = !has_point && cell.find(',') == std::string_view::npos;
    const bool by_point = parse_number(cell, '.').has_value();
    const bool settled = by_point && survey.point;
    const bool by_comma = unmarked ? by_point : !settled && parse_number(cell, ',').has_value();
    if (by_point || by_comma) {
      ++survey.numbers;
      survey.unmarked += unmarked ? 1 : 0;
      if (by_point != by_comma) mark(by_point ? survey.point : survey.comma);
      if (by_point == by_comma && !unmarked) mark(has_point ? survey.open_point : survey.open_comma);
    } else if (!is_missing_number(cell)) {
      ++survey.words;
      mark(survey.word);
    }
  }
  return survey;
}

}  // namespace

NumberColumns::NumberColumns(const Table& table) : table_(table), dialect_(table.dialect) {
  for (const Column& column : table.columns) dialect_.observe(surveys_.emplace_back(survey_cells(column)));
}

char NumberColumns::decimal_mark(const Column& column) const {
  const NumberSurvey& cells = survey(column);
  if (cells.point && cells.comma) {
    const auto [first, second] = std::minmax(*cells.point, *cells.comma);
    table_.refuse_cell(column, second,
                       fmt::format("has another decimal mark than {} on line {}. Use one in the whole column",
                                   quote(column[first]), table_.lines[first]));
  }
  const DecimalMark guess = dialect_.decimal_mark(cells);
  if (guess.ambiguous_row) refuse_ambiguous(column, *guess.ambiguous_row);
  return guess.mark;
}

void NumberColumns::refuse_ambiguous(const Column& column, std::size_t row) const {
  table_.refuse_cell(column, row,
                     "is ambiguous: its mark may part decimals or thousands. Add a zero to the decimals of one cell, "
                     "or save the file without thousands separators");
}

std::vector<double> NumberColumns::values(const Column& column) const {
  if (const auto word = survey(column).word) {
    table_.refuse_cell(column, *word, "is not a number, but this is a column of numbers. Correct the cell or empty it");
  }
  const char decimal = decimal_mark(column);
  std::vector<double> values(column.size());
  for (std::size_t row = 0; row < column.size(); ++row) {
    values[row] = parse_number(column[row], decimal).value_or(NAN);
    if (std::abs(values[row]) > kLargest) {
      table_.refuse_cell(column, row, fmt::format("is too large: a number needs to be within ±{}", kLargest));
    }
  }
  return values;
}

}  // namespace example
