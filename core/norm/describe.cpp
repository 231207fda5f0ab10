#include "core/norm/describe.hpp"

#include <cmath>
#include <limits>
#include <norma/ops/indexing.hpp>
#include <utility>

#include "core/ops/broadcast.hpp"
#include "core/tensor/layout.hpp"

namespace norma::detail {

using backend::Divisor;

namespace {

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

/// Checks an optional floating-point argument on x's device, whose shape is fixed by `rule`.
void check_beside(std::string_view op, std::string_view name, const Tensor& tensor, const Tensor& x,
                  std::string_view rule, const Shape& shape) {
  if (!tensor.defined()) return;
  require_floating(op, name, tensor);
  require_same_device(op, name, tensor, x);
  if (tensor.shape() != shape) fail("{}: {} has shape {}, but {} is {}", op, name, tensor.shape(), rule, shape);
}

void check_shared(std::string_view op, std::string_view name, const Tensor& factor, const Tensor& x) {
  if (!factor.defined()) return;
  require_floating(op, name, factor);
  require_same_device(op, name, factor, x);
  if (factor.rank() != x.rank() || !broadcasts_to(factor.shape(), x.shape())) {
    fail("{}: {} has shape {}, but needs x's {}, with 1 on each axis that shares it", op, name, factor.shape(),
         x.shape());
  }
}

void check_rotation(std::string_view op, const Tensor& x, const Tensor& cos, const Tensor& sin) {
  if (cos.defined() != sin.defined()) fail("{}: got one of cos and sin, but needs both", op);
  if (!cos.defined()) return;
  if (x.size(-1) % 2 != 0) fail("{}: x has shape {}, but a rotation needs an even last size", op, x.shape());
  const Shape pairs = x.shape().with(-1, x.size(-1) / 2);
  for (const auto& [name, table] : {std::pair("cos", cos), std::pair("sin", sin)}) {
    require_floating(op, name, table);
    require_same_device(op, name, table, x);
    if (!broadcasts_to(table.shape(), pairs)) {
      fail("{}: {} has shape {}, but needs to broadcast to {}", op, name, table.shape(), pairs);
    }
  }
}

/// Checks the options from `scale` on, and adds them to a call that has its `steps`.
void add_steps(NormCall& call, const RowNormOptions& options) {
  const std::string_view op = call.name;
  auto& in = call.in;
  const Tensor& x = in[Role::x];
  check_shared(op, "scale", in[Role::scale] = options.scale, x);
  check_shared(op, "shift", in[Role::shift] = options.shift, x);
  in[Role::branch_scale] = as_factor(call, options.branch_scale);
  check_shared(op, "branch_scale", in[Role::branch_scale], x);
  check_beside(op, "gate", in[Role::gate] = options.gate, x, "x's", x.shape());
  check_rotation(op, x, in[Role::cos] = options.cos, in[Role::sin] = options.sin);
  if (options.gate_first && !options.gate.defined()) fail("{}: got gate_first, but that needs a gate", op);
  if (options.branch_scale.defined() && !in[Role::residual].defined()) {
    fail("{}: got branch_scale, but that needs a residual, as add_{} has", op, op);
  }
  Steps& steps = *call.steps;
  steps.gate_first = options.gate_first;
  steps.round_before_weight = options.round_before_weight && x.dtype() != steps.wide;
  steps.activation = options.activation;
  steps.is_composed = options.memory_efficient || call.norm.channels != x.size(steps.axis) ||
                      (options.cos.defined() && steps.axis != x.rank() - 1);
}

/// Whether x is strided, and a GPU's job for steps reads it with no copy.
bool is_read_as_view(const NormCall& call) {
  const Tensor& x = call.in[Role::x];
  return x.device().is_cuda() && !x.is_contiguous() && has_rows_of_packs(x) && layout_of(x) == Layout::row_major &&
         call.norm.channels == x.size(-1) && !call.in[Role::residual].defined() && !call.memory_efficient &&
         call.out_dtype == x.dtype();
}

/// Of LayerNorm or RMSNorm, for the dtype that is normalised.
double default_eps(backend::Centre centre, DType dtype) {
  if (centre == backend::Centre::mean) return 1e-5;
  return dtype == DType::f64 ? std::numeric_limits<double>::epsilon() : std::numeric_limits<float>::epsilon();
}

}  // namespace

DType checked_out_dtype(std::string_view op, std::optional<DType> out_dtype, const Tensor& x) {
  const DType dtype = out_dtype.value_or(x.dtype());
  if (!is_floating(dtype)) fail("{}: out_dtype is {}, but needs f64, f32, f16 or bf16", op, dtype);
  return dtype;
}

Tensor as_factor(const NormCall& call, Tensor given) {
  const Tensor& x = call.in[Role::x];
  if (!given.defined() || given.shape() != Shape(x.size(call.steps->axis))) return given;
  for (int axis = 0; axis < x.rank(); ++axis) given = axis == call.steps->axis ? given : ops::unsqueeze(given, axis);
  return given;
}

bool has_steps(const RowNormOptions& o) {
  return o.scale.defined() || o.shift.defined() || o.gate.defined() || o.gate_first ||
         o.activation != Activation::none || o.branch_scale.defined() || o.round_before_weight || o.dim ||
         o.cos.defined() || o.sin.defined();
}

NormCall describe_row_norm(std::string_view op, backend::Centre centre, const NormInputs& inputs,
                           const Shape& normalized_shape, const RowNormOptions& options) {
  const auto& [x, weight, bias, residual] = inputs;
  require_floating(op, "x", x);
  const Shape shape = x.shape();
  const int axis = options.dim ? checked_axis(op, *options.dim, shape) : shape.rank() - 1;
  const int first = axis + 1 - normalized_shape.rank();
  if (options.dim && normalized_shape != Shape(shape[axis])) {
    fail("{}: normalized_shape is {}, but dim {} of x, which has shape {}, needs [{}]", op, normalized_shape,
         *options.dim, shape, shape[axis]);
  }
  if (first > axis || first < 0 || Shape(shape.begin() + first, shape.begin() + axis + 1) != normalized_shape) {
    fail("{}: normalized_shape is {}, but needs to be one or more last axes of x, which has shape {}", op,
         normalized_shape, shape);
  }
  check_beside(op, "weight", weight, x, "normalized_shape", normalized_shape);
  check_beside(op, "bias", bias, x, "normalized_shape", normalized_shape);
  check_beside(op, "residual", residual, x, "x's", shape);
  if (!std::isfinite(options.weight_offset)) {
    fail("{}: weight_offset is {}, but needs to be finite", op, options.weight_offset);
  }
  const DType normalised = (residual.defined() ? residual : x).dtype();
  const backend::Around sizes = around(shape, first, axis);
  NormCall call;  // braces would clear all of it first, which a small call notices
  call.name = op;
  call.norm.samples = sizes.outer * sizes.inner;
  call.norm.channels = sizes.length;
  call.norm.centred = centre == backend::Centre::mean;
  call.norm.eps = checked_non_negative(op, "eps", options.eps.value_or(default_eps(centre, normalised)));
  call.norm.weight_offset = options.weight_offset;
  call.out_dtype = checked_out_dtype(op, options.out_dtype, x);
  call.memory_efficient = options.memory_efficient;
  call.is_plain = !has_steps(options);
  const bool has_usual_steps = x.is_contiguous() && !options.gate.defined() && !options.cos.defined() &&
                               options.activation == Activation::none && !options.round_before_weight && !options.dim;
  call.takes_dsum = has_usual_steps && !residual.defined();
  call.may_round = has_usual_steps && normalised == DType::f32 && x.device().is_cuda();
  call.in[Role::x] = x, call.in[Role::residual] = residual, call.in[Role::weight] = weight, call.in[Role::bias] = bias;
  if (call.is_plain && !is_read_as_view(call)) return call;
  call.steps = Steps{axis, backend::wide_dtype(promote(promote(x.dtype(), normalised), call.out_dtype))};
  call.layout = layout_of(x);
  add_steps(call, options);
  return call;
}

NormCall describe_l2_norm(std::string_view op, Divisor divisor, const Tensor& x, const L2NormOptions& options) {
  require_floating(op, "x", x);
  const int axis = checked_axis(op, options.dim, x.shape());
  const backend::Around sizes = around(x.shape(), axis, axis);
  const backend::Norm norm{
      .samples = sizes.outer,
      .groups = sizes.inner,
      .positions = sizes.length,
      .channels_last = true,
      .divisor = divisor,
      .eps = checked_non_negative(op, "eps", options.eps.value_or(divisor == Divisor::length ? 1e-6 : 1e-12))};
  return {{op, norm, checked_out_dtype(op, options.out_dtype, x)}, {x}};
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
  return {{op, norm, v.dtype()}, {v, Tensor(), g}};
}

NormCall describe_group_norm(std::string_view op, const NormInputs& inputs, int64_t groups,
                             const GroupNormOptions& options) {
  const Tensor& x = inputs.x;
  require_floating(op, "x", x);
  if (x.rank() < 2) fail("{}: x has shape {}, but needs a batch axis and a channel axis", op, x.shape());
  const int channel_axis = options.channels_last ? x.rank() - 1 : 1;
  const int64_t samples = x.size(0), channels = x.size(channel_axis);
  if (groups < 1 || channels % groups != 0) {
    fail("{}: got {} groups, but needs a count that divides the {} channels of x, which has shape {}", op, groups,
         channels, x.shape());
  }
  check_beside(op, "weight", inputs.weight, x, "the channel count", channels);
  check_beside(op, "bias", inputs.bias, x, "the channel count", channels);
  check_beside(op, "scale", options.scale, x, "[samples, channels]", {samples, channels});
  check_beside(op, "shift", options.shift, x, "[samples, channels]", {samples, channels});
  check_padding_mask(op, x, channel_axis, options.padding_mask);
  const backend::Norm norm{.samples = samples,
                           .groups = groups,
                           .channels = channels / groups,
                           .positions = x.shape().with(0, 1).with(channel_axis, 1).numel(),
                           .centred = true,
                           .eps = checked_non_negative(op, "eps", options.eps),
                           .zero_padding = options.zero_padding,
                           .silu = options.activation == Activation::silu,
                           .relu = options.activation == Activation::relu};
  NormCall call{{op, norm, x.dtype()}, {x, Tensor(), inputs.weight, inputs.bias, options.scale, options.shift}};
  call.in[Role::padding_mask] = options.padding_mask;
  const bool is_modulated = options.scale.defined() || options.shift.defined();
  call.is_plain = !is_modulated && !norm.relu;
  if (!options.channels_last) {
    call.layout = layout_of(x);
    // Only the kernels for columns take a mask beside a scale or a shift, so a row-major x is transposed for them.
    call.job_layout = is_modulated && options.padding_mask.defined() ? Layout::channels_last : call.layout;
  }
  call.norm.channels_last = options.channels_last || call.job_layout == Layout::channels_last;
  return call;
}

NormCall describe_batch_norm(std::string_view op, const NormInputs& inputs, const Tensor& running_mean,
                             const Tensor& running_var, const BatchNormOptions& options) {
  NormCall call = describe_group_norm(op, inputs, 1, {.eps = options.eps, .activation = options.activation});
  const Tensor& x = inputs.x;
  check_beside(op, "running_mean", call.in[Role::running_mean] = running_mean, x, "the channel count", x.size(1));
  check_beside(op, "running_var", call.in[Role::running_var] = running_var, x, "the channel count", x.size(1));
  check_beside(op, "residual", call.in[Role::residual] = options.residual, x, "x's", x.shape());
  if (running_mean.defined() != running_var.defined() || (!options.training && !running_mean.defined())) {
    fail("{}: lacks {}, but needs both running statistics, or in training neither", op,
         running_mean.defined() ? "running_var" : "running_mean");
  }
  if (!(options.momentum >= 0 && options.momentum <= 1)) {
    fail("{}: momentum is {}, but needs to be in [0, 1]", op, options.momentum);
  }
  for (const Tensor& running : {running_mean, running_var}) {
    if (!options.training || !running.defined() || size_of(running.dtype()) > 2) continue;
    fail("{}: a running statistic is {}, in which its small steps are lost, but training needs f32 or f64", op,
         running.dtype());
  }
  backend::Norm& norm = call.norm;
  if (options.training && norm.samples * norm.positions == 1) {
    fail("{}: x has shape {}, but training needs more than one value in a channel", op, x.shape());
  }
  // It is a channels-last GroupNorm of one sample, with a group for each channel. In a row-major x, a channel's
  // neighbouring positions count as the channels of its group.
  norm.groups = x.size(1);
  norm.channels = norm.channels_last ? 1 : std::exchange(norm.positions, 1);
  norm.positions *= std::exchange(norm.samples, 1);
  norm.channels_last = norm.weight_per_group = true;
  call.is_plain = false;
  call.uses_running_statistics = !options.training;
  call.adds_last = options.residual.defined();
  call.momentum = options.momentum;
  return call;
}

}  // namespace norma::detail
