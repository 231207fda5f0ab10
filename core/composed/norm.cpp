#include <cmath>
#include <limits>
#include <norma/ops.hpp>

#include "core/ops/norm/composed.hpp"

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

}  // namespace

Tensor composed_norm(const backend::Norm& norm, const Tensor& x, const NormParameters& parameters, const Tensor& dy) {
  const auto& [weight, bias, padding_mask, scale, shift] = parameters;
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

Tensor rebuilt_norm_input(const backend::Norm& norm, const Tensor& y, const Tensor& stats,
                          const NormParameters& parameters) {
  Tensor normalised = y.reshape(in_order_of(norm, norm.samples, 1, norm.channels, norm.positions));
  if (parameters.bias.defined()) normalised = normalised - per_channel(norm, parameters.bias);
  if (parameters.weight.defined()) {
    normalised = normalised / (per_channel(norm, parameters.weight) + norm.weight_offset);
  }
  // The first field is r. It is negative for a row that the kernel has rescaled, whose r² is out of range anyway.
  Tensor r = stats.slice(1, 0, 1).reshape({norm.samples, 1, 1, 1});
  r = where(r >= 0, r, std::numeric_limits<double>::quiet_NaN());
  return where(ne(r, 0), normalised / r, 0).reshape(y.shape());
}

}  // namespace norma::detail
