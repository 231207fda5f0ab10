// From the columns of a table to the features of its samples.

#include <algorithm>
#include <cmath>
#include <map>
#include <set>

#include "examples/apps/data/table.hpp"

namespace example {
namespace {

constexpr std::size_t kMostValues = 256;  // of a text column that get a feature
constexpr double kMostDeviations = 1000;  // keeps the logits of a wild value finite
constexpr const char* kConstant = "passed over columns that do not vary in training";
constexpr const char* kIds = "passed over columns of IDs or free text";

/// Notes, each with the columns that it is about.
struct Remarks {
  void add(const std::string& text, const Column& column, const std::string& detail = "") {
    columns[text].push_back(quote(column.name) + (detail.empty() ? "" : " (" + detail + ")"));
  }
  void count(const std::string& text, const Column& column, std::int64_t cells) {
    if (cells > 0) add(text, column, std::to_string(cells));
  }
  void report(Notes& notes) const {
    for (const auto& [text, names] : columns) notes.push_back(fmt::format("{}: {}", text, listed(names)));
  }

  std::map<std::string, std::vector<std::string>> columns;
};

/// Words among numbers are mistakes, which NumberColumns::values refuses, unless the column looks like 0, 1, 2, 3+:
/// the words are common, and the numbers are whole and take few values.
bool holds_numbers(const NumberColumns& numbers, const Column& column, std::span<const std::size_t> train) {
  const NumberSurvey& cells = numbers.survey(column);
  const bool few_words = cells.words <= 2 || 20 * cells.words <= cells.numbers + cells.words;
  if (cells.numbers > cells.words && (few_words || 2 * cells.unmarked < cells.numbers)) return true;
  if (cells.numbers == 0) return false;
  const std::vector<Category> values = find_categories(numbers.table, column, train);
  const auto quantities = std::ranges::count_if(values, [&](Category value) { return is_number(column[value.row]); });
  return quantities > 10 && 5 * quantities >= 4 * std::ssize(values);
}

/// The name alone is not enough: "shop_id" may repeat, and "lipid" is measured.
bool is_id(const Column& column, std::vector<double> values) {
  if (!std::ranges::all_of(values, [](double value) { return value == std::floor(value); })) return false;
  const std::string& key = column.key;
  const std::string word = key.substr(key.find_last_of(" _.-") + 1);
  if (word != "id" && !key.starts_with("unnamed: ") && key != "index" && !key.ends_with("id")) return false;
  std::ranges::sort(values);
  if (std::ranges::adjacent_find(values) != values.end()) return false;
  const bool counts_rows = values.back() - values.front() < 2 * static_cast<double>(values.size());
  return word == "id" || !key.ends_with("id") || counts_rows;
}

struct Fitter {
  void add_numbers(const Column& column) {
    const std::string unit(numbers.survey(column).unit);
    const std::vector<double> values = numbers.values_in(column, unit);
    if (is_id(column, values)) return remarks.add(kIds, column);
    // Welford's sums, which are exactly 0 for a constant.
    double count = 0, mean = 0, squares = 0;
    for (const std::size_t row : train) {
      if (std::isnan(values[row])) continue;
      const double step = values[row] - mean;
      mean += step / ++count;
      squares += step * (values[row] - mean);
    }
    const double deviation = count > 0 ? std::sqrt(squares / count) : 0;
    if (deviation > 0) return recipe.push_back({column.name, mean, deviation, unit});
    // One number and empty cells are a yes and a no.
    count > 0 && count < static_cast<double>(train.size()) ? add_text(column) : remarks.add(kConstant, column);
  }

  void add_text(const Column& column) {
    const NumberSurvey& cells = numbers.survey(column);
    if (cells.numbers > 0 && cells.word) {
      remarks.add("read as text, though they have some numbers", column,
                  fmt::format("line {} has {}", numbers.table.lines[*cells.word], quote(column[*cells.word])));
    }
    std::vector<Category> seen = find_categories(numbers.table, column, train);
    const std::size_t filled = std::ranges::count_if(train, [&](std::size_t row) { return !column[row].empty(); });
    if (seen.size() < 2) return remarks.add(kConstant, column);
    if (seen.size() == train.size() || seen.size() > std::max(kFewValues, filled / 2)) return remarks.add(kIds, column);

    std::ranges::stable_sort(seen, std::greater(), &Category::count);
    seen.resize(std::min(seen.size(), kMostValues));
    recipe.push_back({column.name});
    for (const Category& category : seen) recipe.back().values.emplace_back(column[category.row]);
    remarks.count("text columns get a feature for each value", column, std::ssize(seen));
  }

  const NumberColumns& numbers;
  std::span<const std::size_t> train;
  std::vector<ColumnRecipe> recipe;
  Remarks remarks;
};

}  // namespace

std::vector<ColumnRecipe> fit_features(const NumberColumns& numbers, const Column& label,
                                       std::span<const std::size_t> train, Notes& notes) {
  std::set<const Column*> text;
  for (const std::string& name : numbers.table.hints.text) text.insert(&numbers.table.at(name));
  Fitter fitter{numbers, train};
  for (const Column& column : numbers.table.columns) {
    if (&column == &label) continue;
    const bool is_text = text.contains(&column) || !holds_numbers(numbers, column, train);
    is_text ? fitter.add_text(column) : fitter.add_numbers(column);
  }
  fitter.remarks.report(notes);
  if (!fitter.recipe.empty()) return std::move(fitter.recipe);
  refuse(numbers.table.path, "has no column to learn from besides the label; {}", fmt::join(notes, "; "));
}

norma::Tensor encode_features(const NumberColumns& numbers, const Recipe& recipe, const Rows& rows, Notes& notes) {
  std::int64_t width = 0;
  for (const ColumnRecipe& column : recipe.columns) width += column.features();
  norma::Tensor x = allocate_samples(numbers.table.path, {rows.size(), width}, norma::DType::f32);
  x.fill(0);
  auto* features = static_cast<float*>(x.data_ptr());

  Remarks remarks;
  for (const ColumnRecipe& rule : recipe.columns) {
    const Column& column = numbers.table.at(rule.name);
    if (rule.is_text()) {
      const std::vector<int> matches = match_values(numbers.table, column, rule.values);
      for (std::size_t i = 0; i < rows.size(); ++i) {
        if (matches[rows[i]] >= 0) features[i * width + matches[rows[i]]] = 1;
      }
      remarks.count("read empty cells of text as a value of their own", column,
                    std::ranges::count_if(rows, [&](std::size_t row) { return column[row].empty(); }));
      remarks.count(
          "found text that was rare or unseen in training, and so sets no feature", column,
          std::ranges::count_if(rows, [&](std::size_t row) { return matches[row] < 0 && !column[row].empty(); }));
    } else {
      std::vector<double> scores = numbers.values_in(column, rule.unit);
      for (double& value : scores) value = (value - rule.mean) / rule.deviation;
      for (std::size_t i = 0; i < rows.size(); ++i) {
        const double score = std::clamp(scores[rows[i]], -kMostDeviations, kMostDeviations);
        features[i * width] = std::isnan(score) ? 0 : static_cast<float>(score);
      }
      remarks.count("filled in missing numbers with the mean of the training rows", column,
                    std::ranges::count_if(scores, [](double score) { return std::isnan(score); }));
      remarks.count(fmt::format("limited numbers to {} deviations from the training mean", kMostDeviations), column,
                    std::ranges::count_if(scores, [](double score) { return std::abs(score) > kMostDeviations; }));
    }
    features += rule.features();
  }
  remarks.report(notes);
  return x;
}

}  // namespace example
