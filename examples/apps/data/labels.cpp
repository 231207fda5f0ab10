#include "examples/apps/data/labels.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <map>

#include "examples/apps/data/categories.hpp"
#include "examples/apps/data/number.hpp"
#include "examples/apps/data/split.hpp"

namespace example {
namespace {

/// Up to this many values are classes, whatever they look like.
constexpr std::size_t kFewClasses = 20;

struct Classes {
  std::vector<std::string> names;
  std::vector<int> of_row;
};

/// Numbers the classes in the order of their keys. `name` gives a name from the first row of a class.
template <class Key, class Name>
Classes sort_classes(const std::vector<Key>& keys, const Name& name) {
  std::map<Key, std::size_t> numbers;  // first the first row of each
  for (std::size_t row = 0; row < keys.size(); ++row) numbers.try_emplace(keys[row], row);
  Classes classes;
  for (auto& [key, number] : numbers) {
    classes.names.push_back(name(number));
    number = classes.names.size() - 1;
  }
  for (const Key& key : keys) classes.of_row.push_back(static_cast<int>(numbers[key]));
  return classes;
}

Classes text_classes(const Table& table, const Column& column, Notes& notes) {
  const Categories categories(column);
  std::vector<std::string> keys, respelled;
  for (const std::size_t row : categories.first_rows) keys.push_back(category_key(column[row]));
  const Classes sorted =
      sort_classes(keys, [&](std::size_t i) { return std::string(column[categories.first_rows[i]]); });
  Classes classes{sorted.names};
  for (const int category : categories.of_row) classes.of_row.push_back(sorted.of_row[category]);
  for (const std::size_t row : categories.respelled) {
    respelled.push_back(fmt::format("{} on line {} as {}", quote(column[row]), table.lines[row],
                                    quote(classes.names[classes.of_row[row]])));
  }
  if (!respelled.empty()) notes.push_back("read the label " + listed(respelled));
  return classes;
}

/// A spreadsheet's last row of sums has this word in its first column, which may be the label's.
bool ends_with_totals(const Column& column) {
  const std::string_view last = column[column.size() - 1];
  for (std::size_t row = 0; row + 1 < column.size(); ++row) {
    if (column[row] == last) return false;
  }
  const std::string key = name_key(last);
  return key == "total" || key == "totals" || key == "grand total" || key == "sum";
}

/// "1.0" and "1e0" are both "1", but "007" and "10%" stay as they are.
std::string number_name(std::string_view cell, double value) {
  const bool padded = cell.size() > 1 && cell[0] == '0' && std::isdigit(cell[1] & 0xff) != 0;
  const bool plain = cell.find_first_not_of("0123456789.,+-eE") == std::string_view::npos && !cell.ends_with('-');
  return plain && !padded ? fmt::format("{}", value + 0.0) : std::string(cell);  // adding 0 makes -0 into 0
}

}  // namespace

void drop_unlabelled_rows(Table& table, const Column& column, Notes& notes) {
  std::vector<std::size_t> kept;
  std::string first;
  const std::size_t data_rows = column.size() - (ends_with_totals(column) ? 1 : 0);
  for (std::size_t row = 0; row < column.size(); ++row) {
    if (row < data_rows && !is_missing(column[row])) {
      kept.push_back(row);
    } else if (first.empty()) {
      first = fmt::format("line {}, with {}", table.lines[row], quote(column[row]));
    }
  }
  if (kept.empty()) refuse(table.path, fmt::format("has no label in column {}", quote(column.name)));
  if (first.empty()) return;
  const std::int64_t dropped = std::ssize(table.lines) - std::ssize(kept);
  notes.push_back(fmt::format("passed over {} with no label; the first is {}", counted(dropped, "row"), first));
  table.keep_rows(kept);
}

std::vector<int> read_labels(const NumberColumns& numbers, const Column& column, Dataset& dataset) {
  const Table& table = numbers.table();
  std::vector<double> values;
  if (numbers.survey(column).numbers == std::ssize(table.lines)) values = numbers.values(column);
  // Longer codes than a double can tell apart stay text.
  const bool numeric = !values.empty() && std::ranges::all_of(values, [](double v) { return std::abs(v) < 1e15; });
  const auto name = [&](std::size_t row) { return number_name(column[row], values[row]); };
  Classes classes = numeric ? sort_classes(values, name) : text_classes(table, column, dataset.notes);

  std::vector<std::size_t> sizes(classes.names.size());
  for (const int label : classes.of_row) ++sizes[label];
  const bool mostly_single = 2 * std::ranges::count(sizes, 1) > std::ssize(sizes);
  const bool fractions = std::ranges::any_of(values, [](double v) { return v != std::floor(v); });
  if (sizes.size() > kFewClasses && (2 * sizes.size() > column.size() || fractions || (numeric && mostly_single))) {
    refuse(table.path,
           fmt::format("has {} different values in the {} rows of column {}: they look like {}, but --label "
                       "needs classes",
                       sizes.size(), column.size(), quote(column.name),
                       numeric ? "measurements or IDs" : "IDs or free text"));
  }
  require_class_count(table.path, classes.names);
  dataset.class_names = std::move(classes.names);
  return std::move(classes.of_row);
}

}  // namespace example
