// The norms as differentiable operations: for calls that no job takes, and for a recorded backward pass.
#include <cmath>
#include <limits>

#include "core/norm/call.hpp"
#include "core/ops/compose.hpp"
#include "core/ops/elementwise.hpp"
#include "core/ops/views.hpp"

namespace norma::detail {
namespace {

/// A shape of four axes, in the order in which x has them.
Shape in_order_of(const backend::Norm& norm, int64_t samples, int64_t groups, int64_t channels, int64_t positions) {
  return norm.channels_last ? Shape(samples, positions, groups, channels) : Shape(samples, groups, channels, positions);
}

Tensor per_channel(const backend::Norm& norm, const Tensor& parameter, int64_t samples = 1) {
  if (norm.weight_per_position) return parameter.reshape(in_order_of(norm, 1, 1, 1, norm.positions));
  return parameter.reshape(in_order_of(norm, samples, norm.groups, norm.weight_per_group ? 1 : norm.channels, 1));
}

/// x and dy have the order of axes that the call's sizes have.
Tensor normalised_groups(const NormCall& call, const Tensor& x, const Tensor& dy) {
  const backend::Norm& norm = call.norm;
  const Tensor &weight = call.in[Role::weight], &bias = call.in[Role::bias],
               &padding_mask = call.in[Role::padding_mask];
  const Tensor &scale = call.in[Role::scale], &shift = call.in[Role::shift];
  const Axes group = {norm.channels_last ? 1 : 2, 3};
  Tensor d = x.reshape(in_order_of(norm, norm.samples, norm.groups, norm.channels, norm.positions));
  Tensor valid, count;
  if (padding_mask.defined()) {
    valid = eq(padding_mask, 0).reshape(in_order_of(norm, norm.samples, 1, 1, norm.positions));
    count = (sum(valid, group, true) * static_cast<double>(norm.channels)).to(x.dtype());
    d = where(norm.zero_padding ? valid : count > 0, d, 0);
    count = where(count > 0, count, 1);
  }
  const auto counted = [&](const Tensor& values) { return valid.defined() ? where(valid, values, 0) : values; };
  const auto average = [&](const Tensor& values) {
    return valid.defined() ? sum(counted(values), group, true) / count : mean(values, group, true);
  };
  if (norm.centred) {
    // The second mean removes the rounding error of the first, and brings the gradient.
    d = d - average(d.detach());
    d = d - average(d);
  }

  // In units of a constant of the group's own size, no power of r overflows.
  const bool clamps = norm.divisor == backend::Divisor::clamped_length;
  const double least_divisor = clamps ? norm.eps : std::sqrt(norm.eps);
  Tensor unit = max(abs(counted(d.detach())), group, true) + least_divisor;
  unit = where(ne(unit, 0), unit, 1);
  d = d / unit;
  if (valid.defined()) {
    // A dy of zero must not meet a value that is not finite, or overflows later. Padding of a usual size stays, since
    // the gradients' derivative for its dy needs it.
    constexpr double kUsualSize = 0x1p20;
    d = where(valid + ne(dy.detach().reshape(d.shape()), 0) + (abs(d.detach()) < kUsualSize), d, 0);
  }
  const Tensor eps = pow(least_divisor / unit, 2), squares = pow(counted(d), 2);
  Tensor square = norm.divisor == backend::Divisor::root_mean_square ? average(squares) : sum(squares, group, true);
  square = clamps ? where(square < eps, eps, square) : square + eps;
  const Tensor has_spread = ne(square, 0);
  Tensor y = d * where(has_spread, pow(where(has_spread, square, 1), -0.5), 0);

  if (weight.defined()) y = y * (per_channel(norm, weight) + norm.weight_offset);
  if (bias.defined()) y = y + per_channel(norm, bias);
  if (scale.defined()) y = y * (1 + per_channel(norm, scale, norm.samples));
  if (shift.defined()) y = y + per_channel(norm, shift, norm.samples);
  if (norm.silu) y = silu(y);
  if (norm.relu) y = relu(y);
  return (norm.zero_padding ? counted(y) : y).reshape(x.shape());
}

Tensor activated(const Tensor& y, Activation activation) {
  if (activation == Activation::none) return y;
  return activation == Activation::silu ? silu(y) : relu(y);
}

Tensor in_layout(Layout layout, const Tensor& y) {
  return layout == Layout::channels_last ? y.channels_last() : y.contiguous();
}

Tensor with_running_statistics(const NormCall& call) {
  const Tensor &x = call.in[Role::x], &weight = call.in[Role::weight], &bias = call.in[Role::bias];
  const auto along_x = [&](const Tensor& vector) {
    return lying_along(vector.to(backend::wide_dtype(x.dtype())), 1, x.rank());
  };
  const Tensor square = along_x(call.in[Role::running_var]) + call.norm.eps;
  Tensor scale = where(ne(square, 0), pow(square, -0.5), 0);
  if (weight.defined()) scale = scale * along_x(weight);
  Tensor y = (x - along_x(call.in[Role::running_mean])) * scale;
  return bias.defined() ? y + along_x(bias) : y;
}

/// The norm of `rows` along their last axes, with the call's weight and bias, in the steps' dtype.
Tensor wide_norm(const NormCall& call, const Tensor& rows, const Tensor& stats) {
  const DType wide = call.steps->wide;
  const Tensor &weight = call.in[Role::weight], &bias = call.in[Role::bias];
  NormCall plain{{call.name, call.norm, wide, call.memory_efficient}, {rows, Tensor(), weight, bias}};
  if (!call.steps->round_before_weight) return record_norm(std::move(plain), {.stats = stats}).out;
  plain.in = {rows};
  plain.out_dtype = call.in[Role::x].dtype();
  Tensor y = record_norm(std::move(plain), {.stats = stats}).out.to(wide);
  if (weight.defined()) y = y * (weight.to(wide) + call.norm.weight_offset);
  return bias.defined() ? y + bias.to(wide) : y;
}

/// The norm writes the statistics' dtype and the steps work in it, so that the result is rounded once.
AddNormResult with_steps(NormCall call, const Tensor& stats, const Tensor& known_sum) {
  widen_factors(call);
  const Steps& steps = *call.steps;
  const auto& in = call.in;
  const Tensor &x = in[Role::x], &residual = in[Role::residual], &branch_scale = in[Role::branch_scale];
  Tensor sum, rows = x;
  if (residual.defined()) {
    const Tensor exact = (branch_scale.defined() ? x * branch_scale : x) + residual;
    const auto as_exact = [&](const Tensor& values) { return record_unary(call.name, values, exact, std::identity()); };
    rows = sum = known_sum.defined() ? as_exact(known_sum.detach()) : exact.to(residual.dtype());
    // The norm takes the rounded sum, but its gradient stays wide until it has met the scale.
    if (branch_scale.defined() && sum.dtype() != steps.wide) rows = as_exact(packed(sum, steps.wide));
  }
  const Tensor gate = in[Role::gate].defined() ? silu(in[Role::gate].to(steps.wide)) : Tensor();
  rows = with_axis_moved(steps.gate_first ? rows * gate : rows, steps.axis, -1);
  Tensor y = with_axis_moved(wide_norm(call, rows, stats), -1, steps.axis);
  if (call.layout == Layout::channels_last) y = y.channels_last();
  if (in[Role::scale].defined()) y = y * in[Role::scale];
  y = activated(in[Role::shift].defined() ? y + in[Role::shift] : y, steps.activation);
  if (gate.defined() && !steps.gate_first) y = y * gate;
  if (in[Role::cos].defined()) y = ops::rotary(y, in[Role::cos], in[Role::sin]);
  return {in_layout(call.layout, y.to(call.out_dtype)), sum};
}

/// Whether a GPU's job for columns can add BatchNorm's residual and apply its activation.
bool can_add_in_job(const NormCall& call) {
  const Tensor& x = call.in[Role::x];
  return call.adds_last && x.device().is_cuda() && !call.uses_running_statistics && !call.norm.silu &&
         call.in[Role::residual].dtype() == x.dtype() && x.numel() * size_of(x.dtype()) % kNormAlignment == 0 &&
         plan_norm(call, x.dtype()).channels_last;
}

/// The plain norm's node has the final values too, which its backward pass does not read.
Tensor added_in_job(NormCall bare, const Tensor& residual, bool has_relu, const Tensor& stats) {
  const std::string_view name = bare.name;
  Tensor y = record_norm(std::move(bare), {.stats = stats, .addend = residual, .then_relu = has_relu}).out;
  if (!is_recorded(y, residual)) return y;
  const auto backward = [name, has_relu, at = save(has_relu ? y.detach() : Tensor())](const BackwardContext& context) {
    return std::vector(2, has_relu ? input_gradient(name, MapOp::relu_grad, context, at.get()) : context.grads[0]);
  };
  return record_one(name, y.detach(), {y, residual}, backward, kTwiceDifferentiable);
}

}  // namespace

AddNormResult composed_norm(const NormCall& call, const Tensor& stats, const Tensor& known_sum) {
  if (call.steps) return with_steps(call, stats, known_sum);
  NormCall bare = call;
  bare.norm.silu = bare.norm.relu = bare.adds_last = false;
  const Tensor residual = std::exchange(bare.in[Role::residual], {});
  if (can_add_in_job(call)) return {added_in_job(std::move(bare), residual, call.norm.relu, stats), {}};
  Tensor y =
      call.uses_running_statistics ? with_running_statistics(call) : record_norm(std::move(bare), {.stats = stats}).out;
  if (residual.defined()) y = y + residual;
  y = (call.norm.silu ? silu(y) : (call.norm.relu ? relu(y) : y)).to(call.out_dtype);
  return {residual.defined() ? in_layout(call.layout, y) : y, {}};
}

AddNormResult norm_formula(const NormCall& call, const Tensor& dy) {
  const Tensor &x = call.in[Role::x], &residual = call.in[Role::residual];
  const Tensor sum = residual.defined() ? x + residual : x;
  if (call.job_layout == Layout::row_major) return {normalised_groups(call, sum, dy), sum};
  return {recorded_channels_to_front(normalised_groups(call, recorded_channels_to_back(sum), channels_to_back(dy))),
          sum};
}

Tensor rebuilt_norm_input(const NormCall& call, const Tensor& y, const Tensor& stats) {
  const backend::Norm& norm = call.norm;
  const Tensor &weight = call.in[Role::weight], &bias = call.in[Role::bias];
  Tensor normalised = y.reshape(in_order_of(norm, norm.samples, 1, norm.channels, norm.positions));
  if (bias.defined()) normalised = normalised - per_channel(norm, bias);
  if (weight.defined()) normalised = normalised / (per_channel(norm, weight) + norm.weight_offset);
  // The first field is r. It is negative for a row that the kernel has rescaled, whose r² is out of range anyway.
  Tensor r = stats.slice(1, 0, 1).reshape({norm.samples, 1, 1, 1});
  r = where(r >= 0, r, std::numeric_limits<double>::quiet_NaN());
  return where(ne(r, 0), normalised / r, 0).reshape(y.shape());
}

}  // namespace norma::detail
