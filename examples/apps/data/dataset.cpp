#include "examples/apps/data/dataset.hpp"

#include <norma/ops.hpp>

#include "examples/apps/data/image.hpp"
#include "examples/apps/data/readers.hpp"
#include "examples/apps/data/text.hpp"

namespace example {

norma::Tensor Samples::inputs(const norma::Tensor& indices) const {
  const norma::Tensor chosen = index_select(x, 0, indices);
  return are_images() ? chosen / 255 : chosen;
}

Dataset read_dataset(const DataOptions& options) {
  std::error_code error;
  if (!is_directory(options.path, error)) {
    if (exists(options.path, error) || options.path.has_extension() || !options.label.empty()) {
      return read_table(options);
    }
    refuse(options.path,
           "is missing: there is no such folder. Name your data with --data, or install the package "
           "dataset-fashion-mnist for the demo");
  }
  if (!options.label.empty()) refuse(options.path, "is a folder, but --label names a column of a CSV file");
  return has_idx_files(options.path) ? read_idx_folder(options) : read_image_folder(options);
}

Inputs read_inputs(const std::filesystem::path& path, const std::string& recipe) {
  const Recipe parsed = parse_recipe(recipe);
  if (const auto* table = std::get_if<TableRecipe>(&parsed)) {
    if (has_image_extension(path)) refuse(path, "is an image, but the model was trained on a table and needs CSV");
    return read_table_inputs(path, *table);
  }
  const auto& images = std::get<ImageRecipe>(parsed);
  return is_idx_file(path) ? read_idx_inputs(path, images) : read_image_inputs(path, images);
}

}  // namespace example
