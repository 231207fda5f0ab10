// The derivatives of the element-wise functions of one tensor. `grad_op` names the function, as MapOp::gelu_grad does.
#pragma once

#include "core/autograd/tape.hpp"
#include "core/tensor/map.hpp"

namespace norma::detail {

/// dy·f'(x) in one kernel, recorded. dy and x have one shape.
[[nodiscard]] Tensor times_slope(std::string_view name, MapOp grad_op, const Tensor& dy, const Tensor& x,
                                 double argument = 0);
/// The same for a backward function's own dy, which it writes over if nothing else can read that.
[[nodiscard]] Tensor input_gradient(std::string_view name, MapOp grad_op, const BackwardContext& context,
                                    const Tensor& x, double argument = 0);
/// Records y = f(x).
[[nodiscard]] Tensor record_function(std::string_view name, Tensor y, const Tensor& x, MapOp grad_op,
                                     double argument = 0);
/// If x is the result of a norm whose backward job can apply f' on its way, a backward function for f that does not
/// save x. Otherwise it is empty. core/norm defines this.
FullBackward backward_after_norm(std::string_view name, const Tensor& x, MapOp grad_op);
/// dy·f''(x), made of operations.
[[nodiscard]] Tensor times_curvature(MapOp grad_op, const Tensor& dy, const Tensor& x, double argument);

}  // namespace norma::detail
