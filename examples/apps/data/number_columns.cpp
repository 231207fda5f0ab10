#include "examples/apps/data/number_columns.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "examples/apps/data/number.hpp"

namespace example {
namespace {

constexpr double kLargest = 1e100;  // so that sums of squares stay finite

NumberColumns::Survey survey_cells(const Column& column) {
  NumberColumns::Survey survey;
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

NumberColumns::NumberColumns(const Table& table) : table_(table) {
  for (const Column& column : table.columns) {
    const Survey& survey = surveys_.emplace_back(survey_cells(column));
    has_point_ |= survey.words == 0 && survey.point;
    has_comma_ |= survey.words == 0 && survey.comma;
  }
}

char NumberColumns::decimal_mark(const Column& column) const {
  const Survey& cells = survey(column);
  if (cells.point && cells.comma) {
    const auto [first, second] = std::minmax(*cells.point, *cells.comma);
    table_.refuse_cell(column, second,
                       fmt::format("has another decimal mark than {} on line {}. Use one in the whole column",
                                   quote(column[first]), table_.lines[first]));
  }
  if (cells.point || cells.comma) return cells.point ? '.' : ',';
  if (has_point_ != has_comma_) return has_point_ ? '.' : ',';
  if (assumes_decimals(column)) return cells.open_point ? '.' : ',';
  const bool point_is_usual = table_.separator == ',' && !has_comma_;
  if (const auto open = cells.open_comma || point_is_usual ? cells.open_comma : cells.open_point) {
    table_.refuse_cell(column, *open,
                       "is ambiguous: its mark may part decimals or thousands. Add a zero to the decimals of one cell, "
                       "or save the file without thousands separators");
  }
  return '.';
}

bool NumberColumns::assumes_decimals(const Column& column) const {
  const Survey& cells = survey(column);
  const bool untold = !cells.point && !cells.comma && !has_point_ && !has_comma_ && table_.separator != ',';
  return untold && cells.unmarked == 0 && cells.open_point.has_value() != cells.open_comma.has_value();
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
