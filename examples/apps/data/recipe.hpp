// How data becomes samples. Checkpoints keep it as JSON, so a change in its meaning needs a new version.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace example {

inline constexpr std::int64_t kRecipeVersion = 2;

struct ImageRecipe {
  std::int64_t channels = 1, height = 0, width = 0;
  std::int64_t bits = 16;  // that 16-bit images use. The highest 8 of them are kept.
};

/// A column of numbers gives one feature, (x - mean) / deviation. One of text gives a 0 or 1 for each of `values`.
struct ColumnRecipe {
  std::string name;
  double mean = 0, deviation = 1;
  std::string unit;  // as unit_of gives it
  std::vector<std::string> values;

  bool is_text() const { return !values.empty(); }
  std::int64_t features() const { return is_text() ? std::ssize(values) : 1; }
};

struct Recipe {
  /// A model needs its data to be read as it was in training, so the readers skip the rules that its version lacks.
  std::int64_t version = kRecipeVersion;
  std::optional<ImageRecipe> images;
  std::vector<ColumnRecipe> columns;
  std::int64_t cells = 0, label_cell = 0;  // of a table with no header: the cells in a row, and the label's number
};

std::string write_recipe(const Recipe& recipe);
/// Checks each field, since a checkpoint can come from anywhere.
Recipe parse_recipe(const std::string& text);

}  // namespace example
