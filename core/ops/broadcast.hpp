#pragma once

#include "core/tensor/tensor_impl.hpp"

namespace norma::detail {

Shape broadcast_shapes(std::string_view op, const Shape& a, const Shape& b);
/// Whether a tensor of shape `from` can be expanded to `to`.
bool broadcasts_to(const Shape& from, const Shape& to);

/// The shape without its last `dropped` axes.
inline Shape leading_axes(const Shape& shape, int dropped) { return {shape.begin(), shape.end() - dropped}; }

/// The dtype that holds both: a float over an integer, the wider of two, and f32 for f16 with bf16.
DType promote(DType a, DType b);

/// The gradient of a broadcast: `grad` summed down to `shape`.
[[nodiscard]] Tensor sum_to(const Tensor& grad, const Shape& shape);

}  // namespace norma::detail
