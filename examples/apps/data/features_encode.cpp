#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <unordered_map>

#include "examples/apps/data/categories.hpp"
#include "examples/apps/data/features.hpp"
#include "examples/apps/data/split.hpp"

namespace example {
namespace {

constexpr double kMostDeviations = 1000;  // keeps the logits of a wild value finite

/// Cells of one kind, counted for each column.
class Tally {
 public:
  void add(const Column& column, std::int64_t count) {
    total_ += count;
    if (count > 0) columns_.push_back(fmt::format("{} ({})", quote(column.name), count));
  }
  void report(std::string_view before, std::string_view noun, std::string_view after, Notes& notes) const {
    if (total_ > 0)
      notes.push_back(fmt::format("{} {} {}: {}", before, counted(total_, noun), after, listed(columns_)));
  }

 private:
  std::int64_t total_ = 0;
  std::vector<std::string> columns_;
};

/// For each row, the index of its value among `values`, or -1.
std::vector<int> match_values(const Column& column, const std::vector<std::string>& values) {
  std::unordered_map<std::string, int> indices;
  for (int i = 0; i < std::ssize(values); ++i) indices.emplace(category_key(values[i]), i);
  Categories categories(column);
  std::vector<int> matches;
  for (const std::size_t row : categories.first_rows) {
    const auto found = indices.find(category_key(column[row]));
    matches.push_back(found == indices.end() ? -1 : found->second);
  }
  for (int& category : categories.of_row) category = matches[category];
  return std::move(categories.of_row);
}

/// Cells like "1.234" are ambiguous if, read as thousands, they could be numbers like those of training. The training
/// file itself passes: numbers from 1 to 1000 then lie over 60 of their deviations away, on average.
void require_no_thousands(const NumberColumns& numbers, const Column& column, const ColumnRecipe& rule) {
  constexpr double kPlausibleDeviations = 30;
  double count = 0, as_decimals = 0, as_thousands = 0;
  for (const double value : numbers.values(column)) {
    if (std::isnan(value)) continue;
    ++count;
    as_decimals += std::abs(value - rule.mean);
    as_thousands += std::abs(1000 * value - rule.mean);
  }
  if (as_thousands > std::max(as_decimals, count * kPlausibleDeviations * rule.deviation)) return;
  const NumberSurvey& cells = numbers.survey(column);
  numbers.refuse_ambiguous(column, cells.open_point.value_or(cells.open_comma.value_or(0)));
}

}  // namespace

norma::Tensor encode_features(const NumberColumns& numbers, const TableRecipe& recipe, Rows rows, Notes& notes) {
  std::int64_t width = 0;
  for (const ColumnRecipe& column : recipe) width += column.features();
  norma::Tensor x = allocate_samples(numbers.table().path, {rows.size(), width}, norma::DType::f32);
  x.fill(0);
  auto* features = static_cast<float*>(x.data_ptr());

  Tally filled, blank, unknown, wild, assumed;
  for (const ColumnRecipe& rule : recipe) {
    const Column& column = *numbers.table().find(rule.name);
    if (rule.is_text()) {
      const std::vector<int> matches = match_values(column, rule.values);
      for (std::size_t i = 0; i < rows.size(); ++i) {
        if (matches[rows[i]] >= 0) features[i * width + matches[rows[i]]] = 1;
      }
      const auto is_empty = [&](std::size_t row) { return column[row].empty(); };
      blank.add(column, std::ranges::count_if(rows, is_empty));
      unknown.add(column, std::ranges::count_if(rows, [&](auto row) { return matches[row] < 0 && !is_empty(row); }));
    } else {
      std::vector<double> scores = numbers.values(column);
      for (double& value : scores) value = (value - rule.mean) / rule.deviation;
      for (std::size_t i = 0; i < rows.size(); ++i) {
        const double score = std::clamp(scores[rows[i]], -kMostDeviations, kMostDeviations);
        features[i * width] = std::isnan(score) ? 0 : static_cast<float>(score);
      }
      filled.add(column, std::ranges::count_if(scores, [](double score) { return std::isnan(score); }));
      wild.add(column, std::ranges::count_if(scores, [](double score) { return std::abs(score) > kMostDeviations; }));
      if (numbers.assumes_decimals(column)) {
        require_no_thousands(numbers, column, rule);
        assumed.add(column, numbers.survey(column).numbers);
      }
    }
    features += rule.features();
  }
  filled.report("filled in", "empty cell", "with the mean of the training rows", notes);
  blank.report("read", "empty cell", "of text as a value of its own", notes);
  unknown.report("found", "cell", "of text that was rare or unseen in training, and so sets no feature", notes);
  wild.report("limited", "number", fmt::format("to {} deviations from the training mean", kMostDeviations), notes);
  assumed.report("read", "number",
                 "like 1.234 or 1,234 with a decimal mark, and not as thousands (remove any thousands separators)",
                 notes);
  return x;
}

}  // namespace example
