#include "examples/apps/data/table.hpp"

#include <algorithm>

namespace example {
namespace {

/// A sample shows itself by cells that are numbers, or that come again in their columns.
void refuse_sample_as_header(const Table& table, const Column& label) {
  const auto has_value_as_name = [](const Column& cells) {
    return is_number(cells.name) || cells.count(cells.name) > 0;
  };
  if (table.version == 1 || !table.hints.header.empty() || !has_value_as_name(label)) return;
  if (2 * std::ranges::count_if(table.columns, has_value_as_name) <= std::ssize(table.columns)) return;
  refuse(table.path, "has a header that looks like a sample, with the label {}. {}. Otherwise give --header yes",
         quote(label.name), kNoHeaderAdvice);
}

}  // namespace

Dataset read_table(const DataOptions& options, Recipe recipe) {
  Dataset dataset;
  const std::vector<std::string> needed(options.label.empty() ? 0 : 1, options.label);
  Table table = read_csv(options.path, needed, options.hints, recipe, dataset.notes);
  const Column& label = table.at(options.label);
  refuse_sample_as_header(table, label);
  drop_totals(table, label, dataset.notes);
  drop_unlabelled_rows(table, label, dataset.notes);

  const NumberColumns numbers(table);
  const std::vector<int> labels = read_labels(numbers, label, dataset);
  const Split split = split_by_class(options.path, labels, options.seed, dataset);
  if (recipe.columns.empty()) recipe.columns = fit_features(numbers, label, split.train(), dataset.notes);
  if (table.hints.header == "no") {
    recipe.cells = std::ssize(table.columns);
    recipe.label_cell = std::stoll(label.name);
  }
  assign_parts(split, encode_features(numbers, recipe, split.order, dataset.notes), labels, dataset);
  dataset.recipe = write_recipe(recipe);
  return dataset;
}

Inputs read_table_inputs(const std::filesystem::path& file, const Recipe& recipe, const Hints& hints) {
  Inputs inputs{.source = "line"};
  std::vector<std::string> needed;
  for (const ColumnRecipe& column : recipe.columns) needed.push_back(column.name);
  const Table table = read_csv(file, needed, hints, recipe, inputs.notes);
  inputs.samples.x = encode_features(NumberColumns(table), recipe, table.rows_without({}), inputs.notes);
  for (const std::int64_t line : table.lines) inputs.names.push_back(std::to_string(line));
  return inputs;
}

}  // namespace example
