#include "examples/apps/data/categories.hpp"

#include <unordered_map>

namespace example {

std::string category_key(std::string_view cell) {
  // pandas writes whole numbers with ".0" once their column has an empty cell.
  const std::size_t mark = cell.find_first_not_of("-0123456789");
  const bool whole =
      mark > 0 && mark != std::string_view::npos && (cell.substr(mark) == ".0" || cell.substr(mark) == ",0");
  return value_key(whole ? cell.substr(0, mark) : cell);
}

Categories::Categories(const Column& column) {
  std::unordered_map<std::string_view, int> by_spelling;
  std::unordered_map<std::string, int> by_key;
  for (std::size_t row = 0; row < column.size(); ++row) {
    const auto [spelling, new_spelling] = by_spelling.try_emplace(column[row]);
    if (new_spelling) {
      const auto [key, new_key] = by_key.try_emplace(category_key(column[row]), static_cast<int>(first_rows.size()));
      spelling->second = key->second;
      (new_key ? first_rows : respelled).push_back(row);
    }
    of_row.push_back(spelling->second);
  }
}

}  // namespace example
