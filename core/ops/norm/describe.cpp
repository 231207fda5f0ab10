#include "core/ops/norm/describe.hpp"

#include <cmath>
#include <limits>

#include "core/ops/norm/steps.hpp"

namespace norma::detail {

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

void check_padding_mask(std::string_view op, const Tensor& x, int channel_axis, const Tensor& mask) {
  if (!mask.defined()) return;
  require_same_device(op, "padding_mask", mask, x);
  Shape expected;
  for (int axis = 0; axis < x.rank(); ++axis) {
    if (axis != channel_axis) expected.push_back(x.size(axis));
  }
  if (mask.dtype() != DType::boolean || mask.shape() != expected) {
    fail("{}: padding_mask is {} {}, but x of shape {} needs boolean {}", op, mask.dtype(), mask.shape(), x.shape(),
         expected);
  }
}

template <class Options>
void refuse_steps(std::string_view op, const Options& options) {
  if (has_steps(options)) fail("{}: got an option that adds a step, but that needs the function in norms.hpp", op);
}

}  // namespace

void check_beside(std::string_view op, std::string_view name, const Tensor& tensor, const Tensor& x,
                  std::string_view rule, const Shape& shape) {
  if (!tensor.defined()) return;
  require_floating(op, name, tensor);
  require_same_device(op, name, tensor, x);
  if (tensor.shape() != shape) fail("{}: {} has shape {}, but {} is {}", op, name, tensor.shape(), rule, shape);
}

double default_eps(backend::Centre centre, DType dtype) {
  if (centre == backend::Centre::mean) return 1e-5;
  return dtype == DType::f64 ? std::numeric_limits<double>::epsilon() : std::numeric_limits<float>::epsilon();
}

NormCall describe_row_norm(std::string_view op, backend::Centre centre, const RowNormInputs& inputs,
                           const Shape& normalized_shape, const RowNormOptions& options) {
  const auto& [x, weight, bias, residual] = inputs;
  const bool centred = centre == backend::Centre::mean;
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
  refuse_steps(op, options);
  const DType normalised = (residual.defined() ? residual : x).dtype();
  const backend::Norm norm{.samples = around(shape, first, shape.rank()).outer,
                           .channels = normalized_shape.numel(),
                           .centred = centred,
                           .eps = checked_eps(op, options.eps.value_or(default_eps(centre, normalised))),
                           .weight_offset = options.weight_offset};
  return {
      op, norm, x, checked_out_dtype(op, options.out_dtype, x), weight, bias, {}, residual, options.memory_efficient};
}

NormCall describe_l2_norm(std::string_view op, Divisor divisor, const Tensor& x, const L2NormOptions& options) {
  require_floating(op, "x", x);
  const int axis = checked_axis(op, options.dim, x.shape());
  const backend::Around sizes = around(x.shape(), axis, axis);
  const backend::Norm norm{.samples = sizes.outer,
                           .groups = sizes.inner,
                           .positions = sizes.length,
                           .channels_last = true,
                           .divisor = divisor,
                           .eps = checked_eps(op, options.eps.value_or(divisor == Divisor::length ? 1e-6 : 1e-12))};
  return {op, norm, x, checked_out_dtype(op, options.out_dtype, x)};
}

NormCall describe_weight_norm(std::string_view op, const Tensor& v, const Tensor& g, const WeightNormOptions& options) {
  require_floating(op, "v", v);
  if (g.defined()) {
    require_floating(op, "g", g);
    require_same_device(op, "g", g, v);
  }
  const int axis = options.dim ? checked_axis(op, *options.dim, v.shape()) : -1;
  const backend::Around sizes = around(v.shape(), axis, axis);
  Shape full_rank;
  for (int other = 0; other < v.rank(); ++other) full_rank.push_back(other == axis ? sizes.length : 1);
  if (g.defined() && g.shape() != full_rank && (g.rank() > 1 || g.numel() != sizes.length)) {
    fail("{}: g has shape {}, but v of shape {} needs {} or [{}]", op, g.shape(), v.shape(), full_rank, sizes.length);
  }
  const backend::Norm norm{.groups = sizes.length,
                           .channels = sizes.inner,
                           .positions = sizes.outer,
                           .channels_last = true,
                           .divisor = Divisor::length,
                           .weight_per_group = true};
  return {op, norm, v, v.dtype(), g};
}

NormCall describe_group_norm(std::string_view op, const Tensor& x, int64_t groups, const Tensor& weight,
                             const Tensor& bias, const GroupNormOptions& options) {
  require_floating(op, "x", x);
  if (x.rank() < 2) fail("{}: x has shape {}, but needs a batch axis and a channel axis", op, x.shape());
  const int channel_axis = options.channels_last ? x.rank() - 1 : 1;
  const int64_t channels = x.size(channel_axis);
  if (groups < 1 || channels % groups != 0) {
    fail("{}: got {} groups, but needs a count that divides the {} channels of x, which has shape {}", op, groups,
         channels, x.shape());
  }
  check_beside(op, "weight", weight, x, "the channel count", channels);
  check_beside(op, "bias", bias, x, "the channel count", channels);
  check_padding_mask(op, x, channel_axis, options.padding_mask);
  refuse_steps(op, options);
  const int64_t positions = x.shape().with(0, 1).with(channel_axis, 1).numel();
  const backend::Norm norm{.samples = x.size(0),
                           .groups = groups,
                           .channels = channels / groups,
                           .positions = positions,
                           .channels_last = options.channels_last && positions > 1,  // else the layouts are one
                           .centred = true,
                           .eps = checked_eps(op, options.eps),
                           .zero_padding = options.zero_padding,
                           .silu = options.activation == Activation::silu};
  return {op, norm, x, x.dtype(), weight, bias, options.padding_mask};
}

}  // namespace norma::detail
