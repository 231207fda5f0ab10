#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>

#include "examples/apps/data/categories.hpp"
#include "examples/apps/data/features.hpp"

namespace example {
namespace {

constexpr std::size_t kMostValues = 256;  // of a text column that get a feature
constexpr std::size_t kFewValues = 20;    // are categories even if few rows share each

/// A few words among numbers are mistakes, which NumberColumns::values refuses. More among whole numbers make
/// categories: 0, 1, 2, 3+.
bool holds_numbers(const NumberSurvey& cells) {
  const bool few_words = cells.words <= 2 || 20 * cells.words <= cells.numbers + cells.words;
  return cells.numbers > cells.words && (few_words || 2 * cells.unmarked < cells.numbers);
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

class Fitter {
 public:
  Fitter(const NumberColumns& numbers, Rows train) : numbers_(numbers), train_(train) {}

  void add(const Column& column) { holds_numbers(numbers_.survey(column)) ? add_numbers(column) : add_text(column); }

  TableRecipe finish(Notes& notes) {
    Notes remarks;
    for (const auto& [remark, columns] : remarks_) remarks.push_back(fmt::format("{}: {}", remark, listed(columns)));
    if (recipe_.empty()) {
      remarks.insert(remarks.begin(), "has no column to learn from besides the label");
      refuse(numbers_.table().path, fmt::format("{}", fmt::join(remarks, "; ")));
    }
    notes.insert(notes.end(), remarks.begin(), remarks.end());
    return std::move(recipe_);
  }

 private:
  void remark(const std::string& text, const Column& column) { remarks_[text].push_back(quote(column.name)); }
  void pass_constant(const Column& column) { remark("passed over columns that do not vary in training", column); }
  void pass_id(const Column& column) { remark("passed over columns of IDs or free text", column); }

  void add_numbers(const Column& column) {
    const std::vector<double> values = numbers_.values(column);
    if (is_id(column, values)) return pass_id(column);
    // Welford's sums, which are exactly 0 for a constant.
    double count = 0, mean = 0, squares = 0;
    for (const std::size_t row : train_) {
      if (std::isnan(values[row])) continue;
      const double step = values[row] - mean;
      mean += step / ++count;
      squares += step * (values[row] - mean);
    }
    if (squares <= 0 || squares / count == 0) return pass_constant(column);
    recipe_.push_back({column.name, mean, std::sqrt(squares / count)});
  }

  void add_text(const Column& column) {
    const NumberSurvey& cells = numbers_.survey(column);
    if (cells.numbers > 0 && cells.word) {
      remarks_["read as text, though they have some numbers"].push_back(fmt::format(
          "{} (line {} has {})", quote(column.name), numbers_.table().lines[*cells.word], quote(column[*cells.word])));
    }
    const Categories categories(column);
    std::vector<std::size_t> counts(categories.first_rows.size());
    std::size_t filled = 0;
    for (const std::size_t row : train_) {
      ++counts[categories.of_row[row]];
      filled += column[row].empty() ? 0 : 1;
    }
    std::vector<std::size_t> seen(counts.size());
    std::iota(seen.begin(), seen.end(), 0);
    std::erase_if(seen, [&](std::size_t category) { return counts[category] == 0; });
    if (seen.size() < 2) return pass_constant(column);
    if (seen.size() == train_.size() || (seen.size() > kFewValues && 2 * seen.size() > filled)) return pass_id(column);

    std::ranges::stable_sort(seen, std::greater(), [&](std::size_t category) { return counts[category]; });
    seen.resize(std::min(seen.size(), kMostValues));
    ColumnRecipe& recipe = recipe_.emplace_back(ColumnRecipe{column.name});
    for (const std::size_t category : seen) recipe.values.emplace_back(column[categories.first_rows[category]]);
    remarks_["text columns get a feature for each value"].push_back(
        fmt::format("{} ({})", quote(column.name), seen.size()));
  }

  const NumberColumns& numbers_;
  Rows train_;
  TableRecipe recipe_;
  std::map<std::string, std::vector<std::string>> remarks_;  // each with the columns that it is about
};

}  // namespace

TableRecipe fit_features(const NumberColumns& numbers, const Column& label, Rows train, Notes& notes) {
  Fitter fitter(numbers, train);
  for (const Column& column : numbers.table().columns) {
    if (&column != &label) fitter.add(column);
  }
  return fitter.finish(notes);
}

}  // namespace example
