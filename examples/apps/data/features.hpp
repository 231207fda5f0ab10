// From the columns of a table to the features of its samples.
#pragma once

#include <norma/tensor.hpp>
#include <span>

#include "examples/apps/data/number_columns.hpp"
#include "examples/apps/data/recipe.hpp"

namespace example {

using Rows = std::span<const std::size_t>;

/// Chooses the columns that can teach something, and takes their means, deviations and values from `train` alone.
TableRecipe fit_features(const NumberColumns& numbers, const Column& label, Rows train, Notes& notes);

/// f32 [rows, features]. Training and prediction both come through here.
norma::Tensor encode_features(const NumberColumns& numbers, const TableRecipe& recipe, Rows rows, Notes& notes);

}  // namespace example
