// How data becomes samples. Checkpoints keep it as JSON, so a change in its meaning needs a new version.
#pragma once

#include <cstdint>
#include <string>
#include <variant>
#include <vector>

namespace example {

struct ImageRecipe {
  std::int64_t channels = 1, height = 0, width = 0;
};

/// A column of numbers gives one feature, (x - mean) / deviation. One of text gives a 0 or 1 for each of `values`.
struct ColumnRecipe {
  std::string name;
  double mean = 0, deviation = 1;
  std::vector<std::string> values;

  bool is_text() const { return !values.empty(); }
  std::int64_t features() const { return is_text() ? std::ssize(values) : 1; }
};

using TableRecipe = std::vector<ColumnRecipe>;
using Recipe = std::variant<ImageRecipe, TableRecipe>;

std::string write_recipe(const Recipe& recipe);
/// Checks each field, since a checkpoint can come from anywhere.
Recipe parse_recipe(const std::string& text);

}  // namespace example
