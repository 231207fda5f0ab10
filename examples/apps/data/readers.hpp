// The kinds of data that dataset.cpp chooses among.
#pragma once

#include "examples/apps/data/dataset.hpp"
#include "examples/apps/data/recipe.hpp"

namespace example {

/// Whether the folder has any of the four files of MNIST.
bool has_idx_files(const std::filesystem::path& folder);
/// Whether it is a file that starts as an IDX file does.
bool is_idx_file(const std::filesystem::path& file);
Dataset read_idx_folder(const DataOptions& options);
Inputs read_idx_inputs(const std::filesystem::path& file, const ImageRecipe& recipe);

Dataset read_table(const DataOptions& options);
Inputs read_table_inputs(const std::filesystem::path& file, const TableRecipe& recipe);

Dataset read_image_folder(const DataOptions& options);
Inputs read_image_inputs(const std::filesystem::path& file_or_folder, const ImageRecipe& recipe);

}  // namespace example
