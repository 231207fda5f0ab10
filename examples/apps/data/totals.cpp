#include <algorithm>
#include <cmath>
#include <set>

#include "examples/apps/data/table.hpp"

namespace example {
namespace {

using Terms = std::span<const std::size_t>;

/// Whether the cell is one of `words`, or like "North Total" below "North", as Excel names the summary of a group.
bool says(const Column& column, std::size_t row, std::string_view ending, Words words) {
  std::string_view cell = column[row];
  if (cell.ends_with(':')) cell.remove_suffix(1);
  return is_one_of(cell, words) ||
         (row > 0 && cell.ends_with(ending) && cell.substr(0, cell.size() - ending.size()) == column[row - 1]);
}

bool says_total(const Column& column, std::size_t row) {
  return says(column, row, " Total", {"total", "totals", "grand total", "subtotal", "sum"});
}

bool says_statistic(const Column& column, std::size_t row) {
  return says(column, row, " Average",
              {"average", "averages", "grand average", "avg", "mean", "median", "min", "max", "minimum", "maximum",
               "std", "stdev", "sd", "count"});
}

bool is_unique(const Column& column, std::size_t row) { return column.count(column[row]) == 1; }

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

/// Within a twentieth of a standard deviation, which allows for rounding and leaves little to chance.
bool is_mean(const Column& column, std::size_t row, Terms terms) {
  return std::ranges::any_of(std::string_view(".,"), [&](char decimal) {
    const double mean = parse_number(column[row], decimal).value_or(NAN);
    double count = 0, sum = 0, squares = 0;
    for (const std::size_t term : std::isnan(mean) ? Terms() : terms) {
      const double step = parse_number(column[term], decimal).value_or(NAN) - mean;
      if (!std::isnan(step)) ++count, sum += step, squares += step * step;
    }
    return 20 * std::abs(sum) < std::sqrt(count * squares);
  });
}

template <class Test>
bool most_numbers(const Table& table, std::size_t row, const Test& test) {
  return 2 * std::ranges::count_if(table.columns, test) >
         std::ranges::count_if(table.columns, [&](const Column& cells) { return is_number(cells[row]); });
}

bool holds_sum(const Table& table, std::size_t row, Terms terms) {
  return std::ranges::any_of(table.columns, [&](const Column& cells) { return is_sum(cells, row, terms, false); });
}

bool holds_means(const Table& table, std::size_t row, Terms terms) {
  return most_numbers(table, row, [&](const Column& cells) { return is_mean(cells, row, terms); });
}

/// Whether each of the `named` rows sums up the group above it or the whole table. If one does not, the word is a
/// value.
bool are_summaries(const Table& table, const Rows& named, bool (*sums_up)(const Table&, std::size_t, Terms)) {
  const Rows samples = table.rows_without(named);
  std::size_t begin = 0;
  for (std::size_t i = 0; i < named.size(); ++i) {
    const std::size_t row = named[i], end = row - i;
    const bool outer = row == 0 || row == named.back();
    if (!sums_up(table, row, Terms(samples).subspan(begin, end - begin)) && !(outer && sums_up(table, row, samples))) {
      return false;
    }
    begin = end;
  }
  return begin == 0 || 2 * begin > samples.size();  // a few rows at the top add up by chance
}

/// The last rows, if each has the only "Mean", "Max" or the like of a column, and one would be a class by itself.
Rows closing_statistics(const Table& table, const Column& label) {
  constexpr std::size_t kLongestFooter = 20;
  Rows rows;
  for (std::size_t row = label.size() - 1; row > 0 && row + kLongestFooter >= label.size(); --row) {
    const auto has = [&](const auto& word) {
      return std::ranges::any_of(table.columns, [&](auto& cells) { return word(cells, row) && is_unique(cells, row); });
    };
    if (has(says_statistic)) rows.insert(rows.begin(), row);
    if (!has(says_statistic) && !has(says_total) && !label[row].empty()) break;
  }
  return std::ranges::any_of(rows, [&](std::size_t row) { return is_unique(label, row); }) ? rows : Rows();
}

}  // namespace

void drop_totals(Table& table, const Column& label, Notes& notes) {
  const auto drop = [&](const Rows& rows) {
    if (rows.empty()) return;
    notes.push_back(fmt::format("passed over {} of totals or statistics; the first is line {}",
                                counted(std::ssize(rows), "row"), table.lines[rows[0]]));
    table.drop_rows(rows);
  };
  if (table.version > 1) {
    std::set<std::int64_t> tried;  // Each line is tried once, though "Average" may answer every question of a survey.
    for (const Column& column : table.columns) {
      const Rows averages = table.rows_where([&](std::size_t row) { return says_statistic(column, row); });
      if (averages.empty() || !tried.insert(table.lines[averages[0]]).second) continue;
      if (are_summaries(table, averages, holds_means)) drop(averages);
    }
    drop(closing_statistics(table, label));
  }
  for (const Column& column : table.columns) {
    const Rows totals = table.rows_where([&](std::size_t row) { return says_total(column, row); });
    if (totals.empty() || totals.size() == column.size()) continue;
    const std::size_t last = totals.back();
    if (are_summaries(table, totals, holds_sum)) {
      drop(totals);
    } else if (is_unique(column, last) && &column == &label && last + 1 == column.size()) {
      drop({last});  // no class has its only sample in the last row under such a name
    } else if (is_unique(column, last) && !is_missing(label[last])) {
      notes.push_back(fmt::format("line {} has {} but no sums, so it is a sample. Delete it if it is a row of totals",
                                  table.lines[last], quote(column[last])));
    }
  }
  for (const std::size_t row : {std::size_t{0}, label.size() - 1}) {
    if (is_missing(label[row])) continue;
    const Rows others = table.rows_without({row});
    const bool sums = most_numbers(table, row, [&](const Column& cells) { return is_sum(cells, row, others, true); });
    if (!sums && (table.version == 1 || !is_unique(label, row) || !holds_means(table, row, others))) continue;
    refuse(table.path,
           "line {} holds the {} of the other rows. Delete it if it is a summary, or move it between the other rows if "
           "it is a sample",
           table.lines[row], sums ? "sums" : "means");
  }
}

}  // namespace example
