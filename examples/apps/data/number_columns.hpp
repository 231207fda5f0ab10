// The numbers of a table. Whether "1,234" has a decimal mark can be told only from other cells.
#pragma once

#include "examples/apps/data/csv.hpp"

namespace example {

class NumberColumns {
 public:
  explicit NumberColumns(const Table& table);

  const Table& table() const { return table_; }
  const NumberSurvey& survey(const Column& column) const { return surveys_[&column - table_.columns.data()]; }
  /// One for each row, and NaN for a missing one. Refuses a cell that is not a number, or could be two.
  std::vector<double> values(const Column& column) const;
  /// Whether `values` only assumes that the column's mark is a decimal mark.
  bool assumes_decimals(const Column& column) const { return dialect_.decimal_mark(survey(column)).assumed; }
  [[noreturn]] void refuse_ambiguous(const Column& column, std::size_t row) const;

 private:
  char decimal_mark(const Column& column) const;

  const Table& table_;
  std::vector<NumberSurvey> surveys_;
  Dialect dialect_;  // the table's, after it has observed the columns
};

}  // namespace example
