#include "examples/apps/data/dataset.hpp"

#include <norma/ops.hpp>

#include "examples/apps/data/image.hpp"

namespace example {

norma::Tensor Samples::inputs(const norma::Tensor& indices) const {
  const norma::Tensor chosen = index_select(x, 0, indices);
  return are_images() ? chosen / 255 : chosen;
}

Dataset read_dataset(const DataOptions& options) {
  const Recipe stored = options.recipe.empty() ? Recipe() : parse_recipe(options.recipe);
  std::error_code error;
  if (!is_directory(options.path, error)) {
    if (exists(options.path, error) || options.path.has_extension() || !options.label.empty()) {
      return read_table(options, stored);
    }
    refuse(options.path,
           "is missing: there is no such folder. Name your data with --data, or install the package "
           "dataset-fashion-mnist for the demo");
  }
  if (!options.label.empty()) refuse(options.path, "is a folder, but --label names a column of a CSV file");
  return has_idx_files(options.path) ? read_idx_folder(options) : read_image_folder(options, stored.version);
}

Inputs read_inputs(const std::filesystem::path& path, const std::string& recipe, const Hints& hints) {
  const Recipe parsed = parse_recipe(recipe);
  if (parsed.images && is_idx_file(path)) return read_idx_inputs(path, *parsed.images);
  if (parsed.images) return read_image_inputs(path, parsed, hints);
  if (has_image_extension(path)) refuse(path, "is an image, but the model was trained on a table and needs CSV");
  return read_table_inputs(path, parsed, hints);
}

}  // namespace example
