// Brings a checked call into the terms of one job of its device.
#include <norma/create.hpp>
#include <norma/ops.hpp>
#include <utility>

#include "core/norm/call.hpp"
#include "core/ops/broadcast.hpp"
#include "core/tensor/layout.hpp"

namespace norma::detail {
namespace {

bool is_modulated(const NormCall& call) { return call.in[Role::scale].defined() || call.in[Role::shift].defined(); }

/// Restates the problem in the simplest sizes that mean the same, so that the kernels see fewer cases.
void simplify(backend::Norm& norm, const NormCall& call) {
  const bool has_parameters = call.in[Role::weight].defined() || call.in[Role::bias].defined() || is_modulated(call);
  const bool one_scale_per_group = norm.weight_per_group || !has_parameters;
  const bool masked = call.in[Role::padding_mask].defined();
  if (masked && is_modulated(call)) return;  // only the kernels for columns take both
  if (norm.positions == 1 || norm.all_channels() == 1) norm.channels_last = false;
  if (norm.groups == 1 && one_scale_per_group && !masked) norm.channels_last = false;
  if (!norm.channels_last && one_scale_per_group && !masked) {
    norm.positions *= std::exchange(norm.channels, 1);
    norm.weight_per_group = false;
  }
}

/// The kernels for rows have no scale or shift for each sample. But their rows are the groups of one large sample,
/// which has a weight and a bias for each of its channels.
void fold_into_one_sample(NormCall& call) {
  const Shape each = {call.norm.samples, call.norm.all_channels()};
  const TensorOptions wide = {backend::wide_dtype(call.out_dtype), call.in[Role::x].device()};
  const Tensor scale = std::exchange(call.in[Role::scale], {}), shift = std::exchange(call.in[Role::shift], {});
  const auto fold = [&](Tensor& parameter, double absent, const Tensor& added) {
    Tensor value = parameter.defined() ? parameter.to(wide.dtype) : full({}, absent, wide);
    if (scale.defined()) value = value * (1 + scale.to(wide.dtype));
    if (added.defined()) value = value + added.to(wide.dtype);
    parameter = value.expand(each).reshape(each.numel());
  };
  fold(call.in[Role::weight], 1, {});
  fold(call.in[Role::bias], 0, shift);
  call.norm.groups *= std::exchange(call.norm.samples, 1);
  call.norm.channels_last = false;
}

/// A GPU takes LayerNorm over an axis that is strided in memory, such as the channels of [N, C, H, W], as columns and
/// with no transposed copy, if `dim` is its only step.
void try_columns(NormCall& call) {
  const Tensor& x = call.in[Role::x];
  const Steps& steps = *call.steps;
  if (!x.device().is_cuda() || !call.norm.centred || steps.is_composed || call.layout != Layout::row_major) return;
  const backend::Around sizes = around(x.shape(), steps.axis, steps.axis);
  if (sizes.inner <= 1 || sizes.length <= 1 || x.stride(steps.axis) == 1) return;
  if (steps.round_before_weight || steps.activation != Activation::none) return;
  for (int role = Role::residual; role < Role::kCount; ++role) {
    if (role != Role::weight && role != Role::bias && call.in[role].defined()) return;
  }
  backend::Norm& norm = call.norm;
  norm.samples = sizes.outer, norm.groups = sizes.inner, norm.channels = 1, norm.positions = sizes.length;
  norm.channels_last = norm.weight_per_position = true;
  call.steps.reset();
}

/// The count of consecutive rows that share each row of `factor`, or 0 if they share it in another way.
int64_t run_of(const Shape& factor, const Shape& x, int norm_axis) {
  int64_t run = 1;
  bool is_shared = true;
  for (int axis = x.rank() - 1; axis >= 0; --axis) {
    if (axis == norm_axis || x[axis] == 1) continue;
    if (factor[axis] == 1 && !is_shared) return 0;
    is_shared = factor[axis] == 1;
    if (is_shared) run *= x[axis];
  }
  return factor[norm_axis] == x[norm_axis] ? run : 0;
}

/// The run that all the factors have, or 0 if there is none.
int64_t common_run(const NormCall& call) {
  std::optional<int64_t> common;
  for (const int role : {Role::scale, Role::shift, Role::branch_scale}) {
    if (!call.in[role].defined()) continue;
    const int64_t run = run_of(call.in[role].shape(), call.in[Role::x].shape(), call.steps->axis);
    if (common.value_or(run) != run) return 0;
    common = run;
  }
  return common.value_or(1);
}

/// A GPU's kernels take one weight and one bias for each run of rows. norm(x)·weight + bias, then ·scale + shift, is
/// norm(x)·(weight·scale) + (bias·scale + shift).
void fold_into_factors(NormCall& call) {
  Tensor &weight = call.in[Role::weight], &bias = call.in[Role::bias];
  Tensor &scale = call.in[Role::scale], &shift = call.in[Role::shift];
  const Tensor factor = scale.defined() ? scale : (shift.defined() ? shift : call.in[Role::branch_scale]);
  if (!factor.defined() || (!weight.defined() && !bias.defined())) return;
  widen_factors(call);
  const auto along_axis = [&](const Tensor& parameter) {
    Shape shape = parameter.shape();
    for (int axis = call.steps->axis + 1; axis < factor.rank(); ++axis) shape.push_back(1);
    return (shape == parameter.shape() ? parameter : parameter.reshape(shape)).to(call.steps->wide);
  };
  if (!scale.defined()) scale = ones(factor.shape(), {call.steps->wide, factor.device()});
  if (bias.defined()) shift = shift.defined() ? along_axis(bias) * scale + shift : along_axis(bias) * scale;
  if (weight.defined()) scale = (along_axis(weight) + call.norm.weight_offset) * scale;
  weight = bias = {};
}

bool restate_steps(NormCall& call) {
  Steps& steps = *call.steps;
  const Tensor& x = call.in[Role::x];
  steps.run = steps.is_composed || x.numel() == 0 ? 0 : common_run(call);
  if (steps.run == 0) return false;
  call.norm.x_dtype = call.norm.y_dtype = steps.wide;
  x.device().is_cuda() ? fold_into_factors(call) : widen_factors(call);
  for (Tensor* table : {&call.in[Role::cos], &call.in[Role::sin]}) {
    if (x.device().is_cuda()) *table = packed(*table, DType::f32);  // once for both passes
  }
  return true;
}

}  // namespace

backend::Norm plan_norm(const NormCall& call, DType in) {
  backend::Norm norm = call.norm;
  simplify(norm, call);
  // The kernels take one dtype, or f32 rows with a 16-bit result. Other mixes run in a dtype that holds both, so that
  // each result is still rounded once.
  norm.x_dtype = promote(in, call.out_dtype);
  norm.y_dtype = norm.x_dtype == DType::f32 && !norm.channels_last ? call.out_dtype : norm.x_dtype;
  return norm;
}

bool restate(NormCall& call) {
  if (call.uses_running_statistics || call.adds_last) return false;
  if (call.steps) try_columns(call);
  if (call.steps) return restate_steps(call);
  const Tensor &x = call.in[Role::x], &residual = call.in[Role::residual];
  const DType in = residual.defined() ? promote(x.dtype(), residual.dtype()) : x.dtype();
  if ((call.norm.relu || is_modulated(call)) && !plan_norm(call, in).channels_last) {
    if (call.norm.relu) return false;  // which the kernels for rows lack
    fold_into_one_sample(call);
  }
  call.norm = plan_norm(call, in);
  return true;
}

void widen_factors(NormCall& call) {
  for (const int role : {Role::scale, Role::shift, Role::branch_scale}) {
    if (call.in[role].defined()) call.in[role] = call.in[role].to(call.steps->wide);
  }
  const double offset = std::exchange(call.steps->scale_offset, 0);
  if (call.in[Role::scale].defined() && offset != 0) call.in[Role::scale] = offset + call.in[Role::scale];
}

Tensor with_axis_moved(const Tensor& x, int from, int to) {
  if (!x.defined()) return x;
  from = (from + x.rank()) % x.rank(), to = (to + x.rank()) % x.rank();
  if (from == to) return x;
  std::vector<int> order;
  for (int axis = 0; axis < x.rank(); ++axis) {
    if (axis != from) order.push_back(axis);
  }
  order.insert(order.begin() + to, from);
  return x.permute(order);
}

}  // namespace norma::detail
