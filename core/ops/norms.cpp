// Checks each norm's arguments, and states it as a case of backend::Norm.
#include <cmath>
#include <limits>

#include "core/ops/norm_call.hpp"

namespace norma {

using namespace detail;
using backend::Divisor;

namespace {

double checked_eps(std::string_view op, double eps) {
  if (!(eps >= 0) || std::isinf(eps)) fail("{}: eps is {}, but needs to be finite and 0 or more", op, eps);
  return eps;
}

DType checked_out_dtype(std::string_view op, std::optional<DType> out_dtype, const Tensor& x) {
  const DType dtype = out_dtype.value_or(x.dtype());
  if (!is_floating(dtype)) fail("{}: out_dtype is {}, but needs f64, f32, f16 or bf16", op, dtype);
  return dtype;
}

/// An optional floating-point argument on x's device, whose shape is fixed by `rule`.
void check_beside(std::string_view op, std::string_view name, const Tensor& tensor, const Tensor& x,
                  std::string_view rule, const Shape& shape) {
  if (!tensor.defined()) return;
  require_floating(op, name, tensor);
  require_same_device(op, name, tensor, x);
  if (tensor.shape() != shape) fail("{}: {} has shape {}, but {} is {}", op, name, tensor.shape(), rule, shape);
}

AddNormResult row_norm(std::string_view op, bool centred, const Tensor& x, const Tensor& residual,
                       const Shape& normalized_shape, const Tensor& weight, const Tensor& bias,
                       const RowNormOptions& options) {
  require_floating(op, "x", x);
  const Shape shape = x.shape();
  const int first = shape.rank() - normalized_shape.rank();
  if (normalized_shape.rank() == 0 || first < 0 || Shape(shape.begin() + first, shape.end()) != normalized_shape) {
    fail("{}: normalized_shape is {}, but needs to be one or more last axes of x, which has shape {}", op,
         normalized_shape, shape);
  }
  check_beside(op, "weight", weight, x, "normalized_shape", normalized_shape);
  check_beside(op, "bias", bias, x, "normalized_shape", normalized_shape);
  check_beside(op, "residual", residual, x, "x's", shape);
  if (!std::isfinite(options.weight_offset)) {
    fail("{}: weight_offset is {}, but needs to be finite", op, options.weight_offset);
  }
  const bool doubles = (residual.defined() ? residual : x).dtype() == DType::f64;
  const double machine_eps = doubles ? std::numeric_limits<double>::epsilon() : std::numeric_limits<float>::epsilon();
  const backend::Norm norm{.samples = around(shape, first, shape.rank()).outer,
                           .channels = normalized_shape.numel(),
                           .centred = centred,
                           .eps = checked_eps(op, options.eps.value_or(centred ? 1e-5 : machine_eps)),
                           .weight_offset = options.weight_offset};
  return run_norm(
      {op, norm, x, checked_out_dtype(op, options.out_dtype, x), weight, bias, {}, residual, options.memory_efficient});
}

Tensor unit_length(std::string_view op, Divisor divisor, double default_eps, const Tensor& x,
                   const L2NormOptions& options) {
  require_floating(op, "x", x);
  const int axis = checked_axis(op, options.dim, x.shape());
  const backend::Around sizes = around(x.shape(), axis, axis);
  const backend::Norm norm{.samples = sizes.outer,
                           .groups = sizes.inner,
                           .positions = sizes.length,
                           .channels_last = true,
                           .divisor = divisor,
                           .eps = checked_eps(op, options.eps.value_or(default_eps))};
  return run_norm({op, norm, x, checked_out_dtype(op, options.out_dtype, x)}).out;
}

void check_padding_mask(const Tensor& x, int channel_axis, const Tensor& mask) {
  if (!mask.defined()) return;
  require_same_device("group_norm", "padding_mask", mask, x);
  Shape expected;
  for (int axis = 0; axis < x.rank(); ++axis) {
    if (axis != channel_axis) expected.push_back(x.size(axis));
  }
  if (mask.dtype() != DType::boolean || mask.shape() != expected) {
    fail("group_norm: padding_mask is {} {}, but x of shape {} needs boolean {}", mask.dtype(), mask.shape(), x.shape(),
         expected);
  }
}

}  // namespace

Tensor layer_norm(const Tensor& x, const Shape& normalized_shape, const Tensor& weight, const Tensor& bias,
                  const RowNormOptions& options) {
  return row_norm("layer_norm", true, x, {}, normalized_shape, weight, bias, options).out;
}

Tensor rms_norm(const Tensor& x, const Shape& normalized_shape, const Tensor& weight, const RowNormOptions& options) {
  return row_norm("rms_norm", false, x, {}, normalized_shape, weight, {}, options).out;
}

AddNormResult add_layer_norm(const Tensor& x, const Tensor& residual, const Shape& normalized_shape,
                             const Tensor& weight, const Tensor& bias, const RowNormOptions& options) {
  require_defined("add_layer_norm", "residual", residual);
  return row_norm("add_layer_norm", true, x, residual, normalized_shape, weight, bias, options);
}

AddNormResult add_rms_norm(const Tensor& x, const Tensor& residual, const Shape& normalized_shape, const Tensor& weight,
                           const RowNormOptions& options) {
  require_defined("add_rms_norm", "residual", residual);
  return row_norm("add_rms_norm", false, x, residual, normalized_shape, weight, {}, options);
}

Tensor l2_norm(const Tensor& x, const L2NormOptions& options) {
  return unit_length("l2_norm", Divisor::length, 1e-6, x, options);
}

Tensor normalize(const Tensor& x, const L2NormOptions& options) {
  return unit_length("normalize", Divisor::clamped_length, 1e-12, x, options);
}

Tensor weight_norm(const Tensor& v, const Tensor& g, const WeightNormOptions& options) {
  require_floating("weight_norm", "v", v);
  require_floating("weight_norm", "g", g);
  require_same_device("weight_norm", "g", g, v);
  const int axis = options.dim ? checked_axis("weight_norm", *options.dim, v.shape()) : -1;
  const backend::Around sizes = around(v.shape(), axis, axis);
  Shape full_rank;
  for (int other = 0; other < v.rank(); ++other) full_rank.push_back(other == axis ? sizes.length : 1);
  if (g.shape() != full_rank && (g.rank() > 1 || g.numel() != sizes.length)) {
    fail("weight_norm: g has shape {}, but v of shape {} needs {} or [{}]", g.shape(), v.shape(), full_rank,
         sizes.length);
  }
  const backend::Norm norm{.groups = sizes.length,
                           .channels = sizes.inner,
                           .positions = sizes.outer,
                           .channels_last = true,
                           .divisor = Divisor::length,
                           .weight_per_group = true};
  return run_norm({"weight_norm", norm, v, v.dtype(), g}).out;
}

Tensor group_norm(const Tensor& x, int64_t groups, const Tensor& weight, const Tensor& bias,
                  const GroupNormOptions& options) {
  require_floating("group_norm", "x", x);
  if (x.rank() < 2) fail("group_norm: x has shape {}, but needs a batch axis and a channel axis", x.shape());
  const int channel_axis = options.channels_last ? x.rank() - 1 : 1;
  const int64_t channels = x.size(channel_axis);
  if (groups < 1 || channels % groups != 0) {
    fail("group_norm: got {} groups, but needs a count that divides the {} channels of x, which has shape {}", groups,
         channels, x.shape());
  }
  check_beside("group_norm", "weight", weight, x, "the channel count", channels);
  check_beside("group_norm", "bias", bias, x, "the channel count", channels);
  check_padding_mask(x, channel_axis, options.padding_mask);
  const backend::Norm norm{.samples = x.size(0),
                           .groups = groups,
                           .channels = channels / groups,
                           .positions = x.shape().with(0, 1).with(channel_axis, 1).numel(),
                           .channels_last = options.channels_last,
                           .centred = true,
                           .eps = checked_eps("group_norm", options.eps),
                           .zero_padding = options.zero_padding,
                           .silu = options.activation == Activation::silu};
  return run_norm({"group_norm", norm, x, x.dtype(), weight, bias, options.padding_mask}).out;
}

}  // namespace norma
