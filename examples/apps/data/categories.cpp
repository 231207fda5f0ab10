#include <algorithm>
#include <unordered_map>

#include "examples/apps/data/table.hpp"

namespace example {
namespace {

/// pandas writes whole numbers with ".0" once their column has an empty cell.
std::string_view without_zero_fraction(std::string_view cell) {
  const std::size_t mark = std::min(cell.find_first_not_of("-0123456789"), cell.size());
  return mark > 0 && (cell.substr(mark) == ".0" || cell.substr(mark) == ",0") ? cell.substr(0, mark) : cell;
}

std::string exact_key(std::string_view cell) { return cased_key(without_zero_fraction(cell)); }

}  // namespace

std::string loose_key(const Table& table, std::string_view cell) {
  if (table.version > 1 && cell.size() > 1 && cell.ends_with('.')) cell.remove_suffix(1);
  return value_key(without_zero_fraction(cell));
}

std::vector<Category> find_categories(const Table& table, const Column& column, std::span<const std::size_t> rows) {
  std::unordered_map<std::string_view, Category> by_cell;
  for (const std::size_t row : rows) ++by_cell.try_emplace(column[row], Category{row}).first->second.count;
  std::unordered_map<std::string, Category> spellings;
  for (const auto& [cell, found] : by_cell) {
    Category& spelling = spellings.try_emplace(exact_key(cell), Category{found.row}).first->second;
    spelling = {std::min(spelling.row, found.row), spelling.count + found.count};
  }
  std::unordered_map<std::string, std::vector<Category>> groups;
  for (const auto& [key, spelling] : spellings) groups[loose_key(table, column[spelling.row])].push_back(spelling);

  const std::string letter_case = table.version == 1 ? "ignore" : table.hints.letter_case;
  std::vector<Category> categories;
  for (auto& [key, group] : groups) {
    std::ranges::sort(group,
                      [](Category a, Category b) { return std::tie(b.count, a.row) < std::tie(a.count, b.row); });
    if (letter_case.empty() ? group.size() > 1 && is_rare(group[1].count, group[0].count) : letter_case == "ignore") {
      for (; group.size() > 1; group.pop_back()) group[0].count += group.back().count;
    }
    categories.insert(categories.end(), group.begin(), group.end());
  }
  std::ranges::sort(categories, {}, &Category::row);
  return categories;
}

std::vector<int> match_values(const Table& table, const Column& column, const std::vector<std::string>& values) {
  std::unordered_map<std::string, int> exact, loose;
  for (int i = 0; i < std::ssize(values); ++i) {
    exact.emplace(exact_key(values[i]), i);
    if (const auto [entry, is_new] = loose.emplace(loose_key(table, values[i]), i); !is_new) entry->second = -1;
  }
  if (table.hints.letter_case == "keep") loose.clear();
  std::unordered_map<std::string_view, int> by_cell;
  std::vector<int> matches(column.size());
  for (std::size_t row = 0; row < column.size(); ++row) {
    const auto [cell, is_new] = by_cell.try_emplace(column[row]);
    if (is_new) {
      const int loosely = loose.try_emplace(loose_key(table, column[row]), -1).first->second;
      cell->second = exact.try_emplace(exact_key(column[row]), loosely).first->second;
    }
    matches[row] = cell->second;
  }
  return matches;
}

}  // namespace example
