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

void note_respelled(const Table& table, const Column& column, const Classes& classes,
                    const std::vector<std::size_t>& rows, Notes& notes) {
  std::vector<std::string> respelled;
  respelled.reserve(rows.size());
  for (const std::size_t row : rows) {
    respelled.push_back(fmt::format("{} on line {} as {}", quote(column[row]), table.lines[row],
                                    quote(classes.names[classes.of_row[row]])));
  }
  if (!respelled.empty()) notes.push_back("read the label " + listed(respelled));
}

Classes text_classes(const Table& table, const Column& column, Notes& notes) {
  const Categories categories(column);
  std::vector<std::string> keys;
  keys.reserve(categories.first_rows.size());
  for (const std::size_t row : categories.first_rows) keys.push_back(category_key(column[row]));
  const Classes sorted =
      sort_classes(keys, [&](std::size_t i) { return std::string(column[categories.first_rows[i]]); });
  Classes classes{sorted.names};
  for (const int category : categories.of_row) classes.of_row.push_back(sorted.of_row[category]);
  note_respelled(table, column, classes, categories.respelled, notes);
  return classes;
}

/// The zeros that end a fraction. They tell version or section 3.10 from 3.1.
std::size_t final_zeros(std::string_view cell, double value) {
  if (value == std::floor(value) || cell.find_first_not_of("0123456789.,") != std::string_view::npos) return 0;
  return cell.size() - 1 - cell.find_last_not_of('0');
}

/// "1.0" and "1e0" are both "1", but "007", "10%" and "3.10" stay as they are.
std::string number_name(std::string_view cell, double value) {
  const bool padded = cell.size() > 1 && cell[0] == '0' && std::isdigit(cell[1] & 0xff) != 0;
  const bool plain = cell.find_first_not_of("0123456789.,+-eE") == std::string_view::npos && !cell.ends_with('-');
  if (!plain || padded || final_zeros(cell, value) > 0) return std::string(cell);
  return fmt::format("{}", value + 0.0);  // adding 0 makes -0 into 0
}

Classes number_classes(const Table& table, const Column& column, const std::vector<double>& values, Notes& notes) {
  std::vector<std::pair<double, std::size_t>> keys(values.size());
  for (std::size_t row = 0; row < keys.size(); ++row) keys[row] = {values[row], final_zeros(column[row], values[row])};
  Classes classes = sort_classes(keys, [&](std::size_t row) { return number_name(column[row], values[row]); });

  std::vector<std::size_t> respelled;
  std::vector<double> class_values(classes.names.size(), NAN);
  for (const std::size_t row : Categories(column).first_rows) {
    double& value = class_values[classes.of_row[row]];
    if (!std::isnan(value)) respelled.push_back(row);
    value = values[row];
  }
  note_respelled(table, column, classes, respelled, notes);
  std::vector<std::string> twins;
  for (std::size_t i = 1; i < class_values.size(); ++i) {
    if (class_values[i] != class_values[i - 1]) continue;
    twins.push_back(fmt::format("{} and {}", quote(classes.names[i - 1]), quote(classes.names[i])));
  }
  if (!twins.empty()) {
    notes.push_back(fmt::format("the labels {} are different classes. To merge them, write them alike", listed(twins)));
  }
  return classes;
}

}  // namespace

void drop_unlabelled_rows(Table& table, const Column& column, Notes& notes) {
  std::vector<std::size_t> kept;
  std::string first;
  for (std::size_t row = 0; row < column.size(); ++row) {
    if (!is_missing(column[row])) {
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
  Classes classes =
      numeric ? number_classes(table, column, values, dataset.notes) : text_classes(table, column, dataset.notes);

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
