#include <algorithm>
#include <cmath>
#include <map>
#include <unordered_set>

#include "examples/apps/data/table.hpp"

namespace example {
namespace {

/// Labels with equal keys are one class, and the classes are numbered in the order of their keys.
struct ClassKey {
  double value = 0;
  std::size_t zeros = 0;  // that end a fraction. They tell version or section 3.10 from 3.1.
  std::string text;       // the loose key of a word, or the unit of a number
  std::string spelling;   // of a word
  auto operator<=>(const ClassKey&) const = default;  // NOLINT(modernize-use-nullptr): it sees a 0 in the expansion
};

ClassKey number_key(const Table& table, std::string_view cell, double value) {
  const bool fraction = value != std::floor(value) && cell.find_first_not_of("0123456789.,") == cell.npos;
  return {value, fraction ? cell.size() - 1 - cell.find_last_not_of('0') : 0,
          std::string(table.version > 1 ? unit_of(cell) : "")};
}

/// "1.0" and "1e0" are both "1", but "007", "10%" and "3.10" stay as they are.
std::string number_name(std::string_view cell, const ClassKey& key) {
  const bool padded = cell.size() > 1 && cell[0] == '0' && std::isdigit(cell[1] & 0xff) != 0;
  const bool plain = cell.find_first_not_of("0123456789.,+-eE") == cell.npos && !cell.ends_with('-');
  return !plain || padded || key.zeros > 0 ? std::string(cell) : fmt::format("{}", key.value + 0.0);  // -0 + 0 is 0
}

/// "NA" is what R writes for no value, and it is also North America. Among numbers, or as a rare label, it is no class.
void refuse_class_named_na(const Table& table, const Column& column, const Rows& unlabelled) {
  const std::vector<Category> classes = find_categories(table, column, table.rows_without(unlabelled));
  if (std::ranges::all_of(classes, [&](Category label) { return is_number(column[label.row]); })) return;
  for (const auto [row, count] : find_categories(table, column, unlabelled)) {
    if (column[row].empty() || is_rare(count, (column.size() - unlabelled.size()) / classes.size())) continue;
    table.refuse_cell(
        column, row,
        "is the label of {} rows, and may be a class or stand for no label. Give --na-labels class or --na-labels skip",
        count);
  }
}

void note_respelled(const Table& table, const Column& column, const std::vector<int>& labels, Dataset& dataset) {
  std::unordered_set<std::string_view> seen;
  std::vector<std::string> respelled;
  for (std::size_t row = 0; row < column.size(); ++row) {
    const std::string& name = dataset.class_names[labels[row]];
    if (column[row] == name || !seen.insert(column[row]).second) continue;
    respelled.push_back(fmt::format("{} on line {} as {}", quote(column[row]), table.lines[row], quote(name)));
  }
  if (!respelled.empty()) dataset.notes.push_back("read the label " + listed(respelled));
}

}  // namespace

void drop_unlabelled_rows(Table& table, const Column& column, Notes& notes) {
  const bool na_is_class = table.hints.na_labels == "class";
  const Rows unlabelled =
      table.rows_where([&](auto row) { return na_is_class ? column[row].empty() : is_missing(column[row]); });
  if (unlabelled.size() == column.size()) refuse(table.path, "has no label in column {}", quote(column.name));
  if (unlabelled.empty()) return;
  if (table.version > 1 && table.hints.na_labels.empty()) refuse_class_named_na(table, column, unlabelled);
  notes.push_back(fmt::format("passed over {} with no label; the first is line {}, with {}",
                              counted(std::ssize(unlabelled), "row"), table.lines[unlabelled[0]],
                              quote(column[unlabelled[0]])));
  table.drop_rows(unlabelled);
}

std::vector<int> read_labels(const NumberColumns& numbers, const Column& column, Dataset& dataset) {
  const Table& table = numbers.table;
  std::vector<double> values;
  if (numbers.survey(column).numbers == std::ssize(table.lines)) values = numbers.values(column);
  // Longer codes than a double can tell apart stay text.
  const bool numeric = !values.empty() && std::ranges::all_of(values, [](double v) { return std::abs(v) < 1e15; });

  std::vector<std::string> spellings;
  std::multimap<ClassKey, std::size_t> order;  // with an index into `spellings`
  for (const auto [row, count] : find_categories(table, column, table.rows_without({}))) {
    const std::string& cell = spellings.emplace_back(column[row]);
    order.emplace(numeric ? number_key(table, cell, values[row]) : ClassKey{0, 0, loose_key(table, cell), cell},
                  spellings.size() - 1);
  }
  std::vector<std::string>& names = dataset.class_names;
  std::vector<std::string> twins;
  std::vector<int> class_of(spellings.size());
  const ClassKey* before = nullptr;
  for (const auto& [key, index] : order) {
    if (before == nullptr || *before < key) {
      const std::string name = numeric ? number_name(spellings[index], key) : spellings[index];
      if (before != nullptr && (numeric ? before->value == key.value : before->text == key.text)) {
        twins.push_back(fmt::format("{} and {}", quote(names.back()), quote(name)));
      }
      names.push_back(name);
    }
    class_of[index] = static_cast<int>(names.size()) - 1;
    before = &key;
  }
  std::vector<int> labels = match_values(table, column, spellings);
  std::vector<std::size_t> sizes(names.size());
  for (int& label : labels) ++sizes[label = class_of[label]];

  const bool mostly_single = 2 * std::ranges::count(sizes, 1) > std::ssize(sizes);
  const bool fractions = std::ranges::any_of(values, [](double v) { return v != std::floor(v); });
  if (sizes.size() > kFewValues && (2 * sizes.size() > column.size() || fractions || (numeric && mostly_single))) {
    refuse(table.path,
           "has {} different values in the {} rows of column {}: they look like {}, but --label needs classes",
           sizes.size(), column.size(), quote(column.name), numeric ? "measurements or IDs" : "IDs or free text");
  }
  require_class_count(table.path, names);
  if (!twins.empty() && numeric) {
    dataset.notes.push_back(
        fmt::format("the labels {} are different classes. To merge them, write them alike", listed(twins)));
  } else if (!twins.empty() && table.hints.letter_case.empty()) {
    refuse(table.path,
           "has the labels {}, which are spelt almost alike. Give --case keep if they are different classes, or --case "
           "ignore to merge them",
           listed(twins));
  }
  note_respelled(table, column, labels, dataset);
  return labels;
}

}  // namespace example
