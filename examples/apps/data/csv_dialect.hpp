// Every guess about how a CSV file was saved: its encoding, separator, header and decimal mark.
// docs/apps/data.md states the rules.
#pragma once

#include "examples/apps/data/text.hpp"

namespace example {

/// What the cells of a column look like. Each optional is the row of the first such cell.
struct NumberSurvey {
  std::int64_t numbers = 0, words = 0;  // a missing number is neither
  std::int64_t unmarked = 0;            // numbers like "950"
  std::optional<std::size_t> word;
  std::optional<std::size_t> point, comma;            // a number only with this decimal mark: "1.5", "1,5"
  std::optional<std::size_t> open_point, open_comma;  // a number with either: "1.234", "1,234"
};

/// How to read the numbers of one column.
struct DecimalMark {
  char mark = '.';
  /// All cells are like "1,234", or all like "1.234", and nothing tells what the mark is. It is taken for a decimal
  /// mark, since the two readings differ by a factor that standardising removes. New data is standardised as the
  /// training data was, so encode_features checks the assumption.
  bool assumed = false;
  /// The row of a cell that could be either of two numbers, if no guess is safe.
  std::optional<std::size_t> ambiguous_row = {};
};

struct Dialect {
  char separator = ',';
  std::int64_t header_line = 0;               // 0 if no row can be the header
  bool has_point = false, has_comma = false;  // as the decimal mark of any column of numbers

  /// Converts `text` from the bytes of `file` to UTF-8, and then looks for a header with the `needed` names.
  static Dialect guess(const std::filesystem::path& file, std::string& text, const std::vector<std::string>& needed,
                       Notes& notes);

  /// Takes note of a column's decimal mark, which decides for the columns whose own cells do not.
  void observe(const NumberSurvey& column);
  /// The mark of a column whose cells do not contradict each other. All columns need to be observed first.
  DecimalMark decimal_mark(const NumberSurvey& column) const;
};

}  // namespace example
