#pragma once

#include "examples/apps/data/csv.hpp"

namespace example {

/// The cells of a column, grouped by what they mean: "Red" and "red", "1" and "1.0".
struct Categories {
  explicit Categories(const Column& column);

  std::vector<int> of_row;              // numbered in the order in which they first come
  std::vector<std::size_t> first_rows;  // of each
  std::vector<std::size_t> respelled;   // the first row of each further spelling
};

/// The same for cells of one category.
std::string category_key(std::string_view cell);

}  // namespace example
