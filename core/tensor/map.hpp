// Element-wise work on tensors. Nothing here is recorded.
#pragma once

#include <initializer_list>

#include "core/tensor/tensor_impl.hpp"

namespace norma::detail {

using backend::MapOp;

/// A tensor or a number, for the length of one call.
struct MapInput {
  MapInput(const Tensor& tensor) : tensor(&tensor) {}
  MapInput(double value) : value(value) {}
  const Tensor* tensor = nullptr;
  double value = 0;
};

/// The inputs are on out's device and broadcast to its shape. Arithmetic runs in the wide form of `compute`.
NORMA_INTERNAL_API void map_into(const View& out, MapOp op, DType compute, std::initializer_list<MapInput> inputs);

/// A new tensor with the shape, layout, dtype and device of `like`.
[[nodiscard]] Tensor map_like(const Tensor& like, MapOp op, std::initializer_list<MapInput> inputs);

}  // namespace norma::detail
