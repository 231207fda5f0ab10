#include <numeric>

#include "examples/apps/data/features.hpp"
#include "examples/apps/data/labels.hpp"
#include "examples/apps/data/readers.hpp"
#include "examples/apps/data/split.hpp"
#include "examples/apps/data/totals.hpp"

namespace example {

Dataset read_table(const DataOptions& options) {
  Dataset dataset;
  std::vector<std::string> needed;
  if (!options.label.empty()) needed.push_back(options.label);
  Table table = read_csv(options.path, needed, dataset.notes);
  const Column& label = *table.find(options.label);
  drop_totals(table, label, dataset.notes);
  drop_unlabelled_rows(table, label, dataset.notes);

  const NumberColumns numbers(table);
  const std::vector<int> labels = read_labels(numbers, label, dataset);
  const Split split = split_by_class(options.path, labels, options.seed, dataset);
  const TableRecipe recipe = fit_features(numbers, label, split.train(), dataset.notes);
  assign_parts(split, encode_features(numbers, recipe, split.order, dataset.notes), labels, dataset);
  dataset.recipe = write_recipe(recipe);
  return dataset;
}

Inputs read_table_inputs(const std::filesystem::path& file, const TableRecipe& recipe) {
  Inputs inputs{.source = "line"};
  std::vector<std::string> needed;
  for (const ColumnRecipe& column : recipe) needed.push_back(column.name);
  const Table table = read_csv(file, needed, inputs.notes);
  std::vector<std::size_t> rows(table.lines.size());
  std::iota(rows.begin(), rows.end(), 0);
  inputs.samples.x = encode_features(NumberColumns(table), recipe, rows, inputs.notes);
  for (const std::int64_t line : table.lines) inputs.names.push_back(std::to_string(line));
  return inputs;
}

}  // namespace example
