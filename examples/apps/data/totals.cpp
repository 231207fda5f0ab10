#include "examples/apps/data/totals.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <span>

#include "examples/apps/data/number.hpp"

namespace example {
namespace {

using RowList = std::vector<std::size_t>;
using Terms = std::span<const std::size_t>;

bool says_total(const Column& column, std::size_t row) {
  std::string_view cell = column[row];
  if (cell.ends_with(':')) cell.remove_suffix(1);
  // Excel calls the subtotal of the group "North" "North Total".
  if (row > 0 && cell.ends_with(" Total") && cell.substr(0, cell.size() - 6) == column[row - 1]) return true;
  return is_one_of(cell, {"total", "totals", "grand total", "subtotal", "sum"});
}

/// Whether the cell in `row` is the sum of those in `terms`, as far as rounded cells can show. With `towering`, it
/// also needs to exceed each of at least five terms, which rules out chance and ends the search early.
bool is_sum(const Column& column, std::size_t row, Terms terms, bool towering) {
  for (const char decimal : {'.', ','}) {
    const double total = parse_number(column[row], decimal).value_or(0);
    double sum = 0;
    std::size_t count = 0;
    for (auto term = terms.begin(); term != terms.end() && total != 0 && std::isfinite(sum); ++term) {
      const double value = parse_number(column[*term], decimal).value_or(0);
      sum += towering && std::abs(value) >= std::abs(total) ? NAN : value;
      count += value != 0 ? 1 : 0;
    }
    const std::size_t fewest = towering ? 5 : std::min<std::size_t>(terms.size(), 2);
    if (count >= fewest && std::abs(sum - total) < 1e-3 * std::abs(total)) return true;
  }
  return false;
}

std::int64_t count_sums(const Table& table, std::size_t row, Terms terms, bool towering) {
  return std::ranges::count_if(table.columns, [&](const Column& cells) { return is_sum(cells, row, terms, towering); });
}

RowList rows_without(const Table& table, const RowList& left_out) {
  RowList rows(table.lines.size());
  std::iota(rows.begin(), rows.end(), 0);
  std::erase_if(rows, [&](std::size_t row) { return std::ranges::binary_search(left_out, row); });
  return rows;
}

/// Whether each of the `named` rows sums the group above it or the whole table. If one does not, the word is a value.
bool are_totals(const Table& table, const RowList& named) {
  const RowList samples = rows_without(table, named);
  std::size_t begin = 0;
  for (std::size_t i = 0; i < named.size(); ++i) {
    const std::size_t row = named[i], end = row - i;
    const bool outer = row == 0 || row == named.back();
    if (count_sums(table, row, Terms(samples).subspan(begin, end - begin), false) == 0 &&
        (!outer || count_sums(table, row, samples, false) == 0)) {
      return false;
    }
    begin = end;
  }
  return begin == 0 || 2 * begin > samples.size();  // a few rows at the top add up by chance
}

void refuse_unnamed_total(const Table& table, std::size_t row) {
  const auto is_number = [&](const Column& cells) {
    return parse_number(cells[row], '.') || parse_number(cells[row], ',');
  };
  const std::int64_t sums = count_sums(table, row, rows_without(table, {row}), true);
  if (2 * sums <= std::ranges::count_if(table.columns, is_number)) return;
  refuse(table.path, fmt::format("line {} holds the sums of the other rows. Delete it if it is a row of totals, or "
                                 "move it between the other rows if it is a sample",
                                 table.lines[row]));
}

}  // namespace

void drop_totals(Table& table, const Column& label, Notes& notes) {
  for (const Column& column : table.columns) {
    RowList named;
    for (std::size_t row = 0; row < column.size(); ++row) {
      if (says_total(column, row)) named.push_back(row);
    }
    if (named.empty() || named.size() == column.size()) continue;
    const std::size_t last = named.back();
    const auto count = std::ranges::count_if(named, [&](std::size_t row) { return column[row] == column[last]; });
    if (!are_totals(table, named)) {
      if (count > 1 || is_missing(label[last])) continue;
      if (&column != &label || last + 1 < column.size()) {
        notes.push_back(fmt::format("line {} has {} but no sums, so it is a sample. Delete it if it is a row of totals",
                                    table.lines[last], quote(column[last])));
        continue;
      }
      named = {last};  // no class has its only sample in the last row under such a name
    }
    notes.push_back(fmt::format("passed over {} of totals; the first is line {}, with {}",
                                counted(std::ssize(named), "row"), table.lines[named[0]], quote(column[named[0]])));
    table.keep_rows(rows_without(table, named));
  }
  for (const std::size_t row : {std::size_t{0}, label.size() - 1}) {
    if (!is_missing(label[row])) refuse_unnamed_total(table, row);
  }
}

}  // namespace example
