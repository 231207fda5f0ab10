#pragma once

#include <cmath>
#include <norma/create.hpp>
#include <norma/nn/module.hpp>
#include <norma/ops.hpp>

namespace norma::detail {

/// A parameter that is uniform in ±gain / sqrt(fan). PyTorch's layers start so.
inline Tensor initial_uniform(const Shape& shape, std::int64_t fan, double gain = 1) {
  return uniform_parameter(shape, fan > 0 ? gain / std::sqrt(static_cast<double>(fan)) : 0);
}

}  // namespace norma::detail
