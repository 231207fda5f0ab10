// The second derivatives of the element-wise functions.
#include <norma/create.hpp>
#include <norma/ops.hpp>
#include <numbers>

#include "core/ops/elementwise.hpp"

namespace norma::detail {

Tensor times_curvature(MapOp grad_op, const Tensor& dy, const Tensor& x, double argument) {
  constexpr double kPdfAtZero = std::numbers::inv_sqrtpi / std::numbers::sqrt2;
  // σ''(u) is −σ'(u)·tanh(u / 2).
  const auto times_sigmoid_slope = [&](const Tensor& u) { return times_slope("sigmoid", MapOp::sigmoid_grad, dy, u); };
  switch (grad_op) {
    case MapOp::exp_grad:
      return dy * exp(x);
    case MapOp::log_grad:
      return -(dy / x) / x;
    case MapOp::sqrt_grad:
      return dy * pow(x, -1.5) * -0.25;
    case MapOp::sin_grad:
      return -dy * sin(x);
    case MapOp::cos_grad:
      return -dy * cos(x);
    case MapOp::tanh_grad:
      return times_slope("tanh", grad_op, dy, x) * tanh(x) * -2;
    case MapOp::sigmoid_grad:
      return -times_sigmoid_slope(x) * tanh(x / 2);
    case MapOp::silu_grad:
      return times_sigmoid_slope(x) * (2 - x * tanh(x / 2));
    case MapOp::gelu_grad:
      return dy * exp(x * x * -0.5) * (2 - x * x) * kPdfAtZero;
    case MapOp::gelu_tanh_grad: {  // x·σ(u)
      constexpr double kLinear = 4 * kPdfAtZero, kCubic = 0.044715 * kLinear;
      const Tensor square = x * x;
      const Tensor u = x * (kLinear + kCubic * square), slope = kLinear + 3 * kCubic * square;
      return times_sigmoid_slope(u) * (2 * slope + 6 * kCubic * square - x * slope * slope * tanh(u / 2));
    }
    case MapOp::pow_grad:
      if (argument != 0 && argument != 1) return dy * pow(x, argument - 2) * (argument * (argument - 1));
      [[fallthrough]];
    case MapOp::abs_grad:
    case MapOp::relu_grad:
      return zeros({}, x.options()).expand(x.shape());
    default:
      fail("a gradient of its gradient is needed, but it has no second derivative");
  }
}

}  // namespace norma::detail
