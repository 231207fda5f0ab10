#include <algorithm>
#include <cmath>

#include "examples/apps/data/table.hpp"

namespace example {
namespace {

constexpr double kLargest = 1e100;  // so that sums of squares stay finite

bool is_called_missing(std::string_view cell, const Hints& hints) {
  return std::ranges::any_of(hints.missing, [&](const std::string& word) { return is_one_of(cell, {word}); });
}

NumberSurvey survey_cells(const Column& column, const Hints& hints) {
  NumberSurvey survey;
  for (std::size_t row = 0; row < column.size(); ++row) {
    const std::string_view cell = column[row];
    if (is_called_missing(cell, hints)) continue;
    const auto mark = [row](std::optional<std::size_t>& first) { first = first.value_or(row); };
    const bool has_point = cell.find('.') != std::string_view::npos;
    const bool unmarked = !has_point && cell.find(',') == std::string_view::npos;
    const bool by_point = parse_number(cell, '.').has_value();
    const bool settled = by_point && survey.point;
    const bool by_comma = unmarked ? by_point : !settled && parse_number(cell, ',').has_value();
    if (by_point || by_comma) {
      ++survey.numbers;
      survey.unmarked += unmarked ? 1 : 0;
      if (survey.unit.empty()) survey.unit = unit_of(cell);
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

NumberColumns::NumberColumns(const Table& source) : table(source) {
  for (const Column& column : table.columns) {
    const NumberSurvey& cells = surveys_.emplace_back(survey_cells(column, table.hints));
    has_point_ |= cells.words == 0 && cells.point;
    has_comma_ |= cells.words == 0 && cells.comma;
  }
}

char NumberColumns::decimal_mark(const Column& column) const {
  const NumberSurvey& cells = survey(column);
  if (cells.point && cells.comma) {
    const auto [first, second] = std::minmax(*cells.point, *cells.comma);
    table.refuse_cell(column, second, "has another decimal mark than {} on line {}. Use one in the whole column",
                      quote(column[first]), table.lines[first]);
  }
  // The column's own cells decide first, then the user, then the other columns, and last the separator.
  if (cells.point || cells.comma) return cells.point ? '.' : ',';
  if (!table.hints.decimal.empty()) return table.hints.decimal == "point" ? '.' : ',';
  if (has_point_ != has_comma_) return has_point_ ? '.' : ',';
  const bool point_is_usual = table.separator == ',' && !has_comma_;
  const auto open = cells.open_comma || point_is_usual ? cells.open_comma : cells.open_point;
  if (!open) return '.';
  table.refuse_cell(column, *open,
                    "is ambiguous: its mark may part decimals or thousands. Give --decimal point or --decimal comma");
}

std::vector<double> NumberColumns::values(const Column& column) const {
  if (const auto word = survey(column).word) {
    table.refuse_cell(column, *word,
                      "is not a number, but this is a column of numbers. Correct it, or list it in --missing if it "
                      "stands for no value. To train on the column as categories, name it in --text");
  }
  const char decimal = decimal_mark(column);
  std::vector<double> values(column.size());
  for (std::size_t row = 0; row < column.size(); ++row) {
    values[row] = is_called_missing(column[row], table.hints) ? NAN : parse_number(column[row], decimal).value_or(NAN);
    if (std::abs(values[row]) > kLargest) {
      table.refuse_cell(column, row, "is too large: a number needs to be within ±{}", kLargest);
    }
  }
  return values;
}

std::vector<double> NumberColumns::values_in(const Column& column, std::string_view unit) const {
  std::vector<double> numbers = values(column);
  for (std::size_t row = 0; row < column.size() && table.version > 1; ++row) {
    const std::string_view own = unit_of(column[row]);
    if (own == unit || std::isnan(numbers[row]) || numbers[row] == 0) continue;
    const bool percent = own == "%" || unit == "%";
    if (table.hints.units == "ignore") {
      if (percent) numbers[row] *= own == "%" ? 100 : 0.01;
    } else if (!own.empty() && !unit.empty()) {
      table.refuse_cell(column, row,
                        "is in {}, but the column is in {}. Convert it, or give --units ignore if both mean the same",
                        own, printable(unit));
    } else if (percent && table.hints.units.empty()) {
      table.refuse_cell(
          column, row,
          "mixes percentages with plain numbers. Give --units ignore if 22% is 22, or --units fraction if it is 0.22");
    }
  }
  return numbers;
}

}  // namespace example
