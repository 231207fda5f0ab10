// Splits text into rows of cells, as RFC 4180 does, but with any line end and with spaces around cells.
#pragma once

#include <algorithm>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace example {

struct CsvRow {
  std::vector<std::string> cells;  // without their quotes, and the spaces around them
  std::int64_t line = 0;           // on which it starts
  std::string fault;               // what is wrong with it, starting with the column; empty if nothing is

  std::int64_t filled() const { return std::ssize(cells) - std::ranges::count(cells, std::string_view()); }
};

class CsvRows {
 public:
  CsvRows(std::string_view text, char separator) : text_(text), separator_(separator) {}

  /// Reads the next row that is not empty. False at the end.
  bool next(CsvRow& row);

 private:
  std::string_view take_until_cell_end();
  std::string take_cell(CsvRow& row);

  std::string_view text_;
  char separator_;
  std::int64_t line_ = 1;
};

/// The number of the line on which the text ends.
std::int64_t last_line(std::string_view text);

}  // namespace example
