// The norm writes the statistics' dtype and the steps work in it, so that the result is rounded once.
#include "core/composed/common.hpp"
#include "core/ops/norm/steps.hpp"

namespace norma::detail {
namespace {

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
    if (is_recorded(table)) fail("{}: {} needs a gradient, but gets none here; use ops::rotary", op, name);
  }
}

void check_row_steps(std::string_view op, const RowNormInputs& inputs, const RowNormOptions& options) {
  const Tensor& x = inputs.x;
  check_shared(op, "scale", options.scale, x);
  check_shared(op, "shift", options.shift, x);
  check_shared(op, "branch_scale", options.branch_scale, x);
  check_beside(op, "gate", options.gate, x, "x's", x.shape());
  check_beside(op, "residual", inputs.residual, x, "x's", x.shape());
  check_rotation(op, x, options.cos, options.sin);
  if (options.gate_first && !options.gate.defined()) fail("{}: got gate_first, but that needs a gate", op);
  if (options.branch_scale.defined() && !inputs.residual.defined()) {
    fail("{}: got branch_scale, but that needs a residual, as add_{} has", op, op);
  }
}

/// The call's result in the dtype `wide`. With `rounded`, the normalised value has that dtype before it meets the
/// weight.
Tensor run_wide(NormCall call, DType wide, std::optional<DType> rounded) {
  call.out_dtype = rounded.value_or(wide);
  if (!rounded) return run_norm(call).out;
  const Tensor weight = std::exchange(call.weight, {}), bias = std::exchange(call.bias, {});
  Tensor y = run_norm(call).out.to(wide);
  if (weight.defined()) y = y * (weight.to(wide) + call.norm.weight_offset);
  return bias.defined() ? y + bias.to(wide) : y;
}

}  // namespace

bool has_steps(const RowNormOptions& o) {
  return o.scale.defined() || o.shift.defined() || o.gate.defined() || o.gate_first ||
         o.activation != Activation::none || o.branch_scale.defined() || o.round_before_weight || o.dim ||
         o.cos.defined() || o.sin.defined();
}

Tensor with_axis_moved(const Tensor& x, int from, int to) {
  from = (from + x.rank()) % x.rank(), to = (to + x.rank()) % x.rank();
  if (from == to) return x;
  std::vector<int> order;
  for (int axis = 0; axis < x.rank(); ++axis) {
    if (axis != from) order.push_back(axis);
  }
  order.insert(order.begin() + to, from);
  return x.permute(order);
}

Tensor activated(const Tensor& y, Activation activation) {
  if (activation == Activation::none) return y;
  return activation == Activation::silu ? silu(y) : relu(y);
}

AddNormResult row_norm_with_steps(std::string_view op, backend::Centre centre, const RowNormInputs& inputs,
                                  const Shape& normalized_shape, const RowNormOptions& options) {
  const backend::Trace trace(op);
  const Tensor &x = inputs.x, &residual = inputs.residual;
  require_floating(op, "x", x);
  const int axis = checked_axis(op, options.dim.value_or(-1), x.shape());
  if (options.dim && normalized_shape != Shape(x.size(axis))) {
    fail("{}: normalized_shape is {}, but dim {} of x, which has shape {}, needs [{}]", op, normalized_shape,
         *options.dim, x.shape(), x.size(axis));
  }
  check_row_steps(op, inputs, options);
  NormCall call =
      describe_row_norm(op, centre, {with_axis_moved(x, axis, -1), inputs.weight, inputs.bias}, normalized_shape,
                        {options.eps, options.weight_offset, options.out_dtype, options.memory_efficient});

  const DType sum_dtype = residual.defined() ? residual.dtype() : x.dtype();
  const DType wide = backend::wide_dtype(promote(promote(x.dtype(), sum_dtype), call.out_dtype));
  call.norm.eps = options.eps.value_or(default_eps(centre, sum_dtype));
  const StepsCall steps = {
      call,
      axis,
      wide,
      {x, residual, inputs.weight, inputs.bias, options.scale, options.shift, options.branch_scale, options.gate},
      options.cos,
      options.sin,
      options.gate_first,
      options.round_before_weight,
      options.activation};
  const std::optional<AddNormResult> fused = fused_steps(steps);
  return fused ? *fused : composed_steps(steps);
}

StepsCall with_wide_factors(StepsCall call) {
  StepsCall::Inputs& in = call.inputs;
  for (Tensor* factor : {&in.scale, &in.shift, &in.branch_scale}) {
    if (factor->defined()) *factor = factor->to(call.wide);
  }
  const double offset = std::exchange(call.scale_offset, 0);
  if (in.scale.defined() && offset != 0) in.scale = offset + in.scale;
  return call;
}

AddNormResult composed_steps(const StepsCall& call_as_given) {
  const StepsCall steps = with_wide_factors(call_as_given);
  const auto& [x, residual, weight, bias, scale, shift, branch_scale, given_gate] = steps.inputs;
  const DType wide = steps.wide;
  NormCall call = steps.norm;
  Tensor sum, rows = x;
  if (branch_scale.defined()) {
    // The norm takes the rounded sum, but its gradient stays wide until it has met the scale.
    const Tensor exact = x * branch_scale + residual;
    rows = sum = exact.to(residual.dtype());
    if (sum.dtype() != wide) rows = record_unary(call.name, packed(sum, wide), exact, std::identity());
  } else if (residual.defined()) {
    rows = sum = (x + residual).to(residual.dtype());
  }
  const Tensor gate = given_gate.defined() ? silu(given_gate.to(wide)) : Tensor();
  call.x = with_axis_moved(steps.gate_first ? rows * gate : rows, steps.axis, -1);
  call.weight = weight, call.bias = bias;

  const auto rounded = steps.round_before_weight ? std::optional(x.dtype()) : std::nullopt;
  Tensor y = with_axis_moved(run_wide(call, wide, rounded), -1, steps.axis);
  if (layout_of(x) == Layout::channels_last) y = y.channels_last();
  if (scale.defined()) y = y * scale;
  y = activated(shift.defined() ? y + shift : y, steps.activation);
  if (gate.defined() && !steps.gate_first) y = y * gate;
  if (steps.cos.defined()) y = ops::rotary(y, steps.cos, steps.sin);
  y = y.to(call.out_dtype);
  return {layout_of(x) == Layout::channels_last ? y.channels_last() : y.contiguous(), sum};
}

}  // namespace norma::detail
