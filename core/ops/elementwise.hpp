// The derivatives of the element-wise functions of one tensor. `grad_op` names the function, as MapOp::gelu_grad does.
#pragma once

#include "core/tensor/map.hpp"

namespace norma::detail {

/// dy·f'(x) in one kernel, recorded. dy and x have one shape.
[[nodiscard]] Tensor times_slope(std::string_view name, MapOp grad_op, const Tensor& dy, const Tensor& x,
                                 double argument = 0);
/// dy·f''(x), made of operations.
[[nodiscard]] Tensor times_curvature(MapOp grad_op, const Tensor& dy, const Tensor& x, double argument);

}  // namespace norma::detail
