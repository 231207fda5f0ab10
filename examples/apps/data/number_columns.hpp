// The numbers of a table. Whether "1,234" has a decimal mark can be told only from other cells.
#pragma once

#include "examples/apps/data/csv.hpp"

namespace example {

class NumberColumns {
 public:
  /// What the cells of a column look like. Each optional is the row of the first such cell.
  struct Survey {
    std::int64_t numbers = 0, words = 0;  // a missing number is neither
    std::int64_t unmarked = 0;            // numbers like "950"
    std::optional<std::size_t> word;
    std::optional<std::size_t> point, comma;            // a number only with this decimal mark: "1.5", "1,5"
    std::optional<std::size_t> open_point, open_comma;  // a number with either: "1.234", "1,234"
  };

  explicit NumberColumns(const Table& table);

  const Table& table() const { return table_; }
  const Survey& survey(const Column& column) const { return surveys_[&column - table_.columns.data()]; }
  /// One for each row, and NaN for a missing one. Refuses a cell that is not a number, or could be two.
  std::vector<double> values(const Column& column) const;
  /// Whether all cells are like "1,234", or all like "1.234", and nothing tells what the mark is. `values` takes it for
  /// a decimal mark, since the two readings differ by a factor that standardising removes.
  bool assumes_decimals(const Column& column) const;

 private:
  char decimal_mark(const Column& column) const;

  const Table& table_;
  std::vector<Survey> surveys_;
  bool has_point_ = false, has_comma_ = false;  // in any column of numbers
};

}  // namespace example
