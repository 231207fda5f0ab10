// GroupNorm with ReLU, or with a scale and a shift for each sample.
#include "core/composed/common.hpp"
#include "core/ops/norm/steps.hpp"
#include "core/ops/views.hpp"

namespace norma::detail {
namespace {

constexpr std::string_view kGroupNorm = "group_norm";

Tensor modulated(Tensor y, const Tensor& scale, const Tensor& shift) {
  const DType dtype = y.dtype();
  if (scale.defined()) y = y * (1 + scale.to(dtype));
  return shift.defined() ? y + shift.to(dtype) : y;
}

/// Rows without a mask are the groups of one large sample, which has a weight and a bias for each of its channels.
Tensor as_one_sample(NormCall call) {
  const Shape each = {call.norm.samples, call.norm.all_channels()};
  const TensorOptions wide = {backend::wide_dtype(call.x.dtype()), call.x.device()};
  const Tensor scale = std::exchange(call.sample_scale, {}), shift = std::exchange(call.sample_shift, {});
  const auto folded = [&](const Tensor& parameter, double absent, const Tensor& added) {
    const Tensor given = parameter.defined() ? parameter.to(wide.dtype) : full({}, absent, wide);
    return modulated(given, scale, added).expand(each).reshape(each.numel());
  };
  call.weight = folded(call.weight, 1, {});
  call.bias = folded(call.bias, 0, shift);
  call.norm.groups *= std::exchange(call.norm.samples, 1);
  return run_norm(call).out;
}

/// The norm writes the statistics' dtype and the steps work in it, so that the result is rounded once.
Tensor composed_modulation(NormCall call, const GroupNormOptions& options) {
  const int channel_axis = options.channels_last ? -1 : 1;
  const Shape spread = Shape(std::vector<int64_t>(call.x.rank(), 1))
                           .with(0, call.norm.samples)
                           .with(channel_axis, call.norm.all_channels());
  const auto along_x = [&](const Tensor& factor) { return factor.defined() ? factor.reshape(spread) : factor; };
  call.sample_scale = call.sample_shift = {};
  call.norm.silu = call.norm.relu = false;
  call.out_dtype = backend::wide_dtype(call.x.dtype());
  Tensor y =
      activated(modulated(run_norm(call).out, along_x(options.scale), along_x(options.shift)), options.activation);
  if (options.zero_padding) y = ops::masked_fill(y, ops::unsqueeze(options.padding_mask, channel_axis), 0);
  return y.to(call.x.dtype());
}

}  // namespace

bool has_steps(const GroupNormOptions& o) {
  return o.scale.defined() || o.shift.defined() || o.activation == Activation::relu;
}

Tensor group_norm_with_steps(const Tensor& x, int64_t groups, const Tensor& weight, const Tensor& bias,
                             const GroupNormOptions& options) {
  NormCall call = describe_group_norm(kGroupNorm, x, groups, weight, bias,
                                      {options.eps, options.padding_mask, options.zero_padding, options.channels_last});
  const Shape each = {call.norm.samples, call.norm.all_channels()};
  check_beside(kGroupNorm, "scale", options.scale, x, "[samples, channels]", each);
  check_beside(kGroupNorm, "shift", options.shift, x, "[samples, channels]", each);
  if (!options.channels_last && layout_of(x) == Layout::channels_last) {
    GroupNormOptions moved = options;
    moved.channels_last = true;
    return recorded_channels_to_front(group_norm_with_steps(recorded_channels_to_back(x), groups, weight, bias, moved));
  }
  call.norm.silu = options.activation == Activation::silu;
  call.norm.relu = options.activation == Activation::relu;
  call.sample_scale = options.scale;
  call.sample_shift = options.shift;
  const bool is_modulated = options.scale.defined() || options.shift.defined();
  if (!is_modulated || plan_norm(call, x.dtype()).channels_last) return run_norm(call).out;
  call.norm.channels_last = false;
  return options.padding_mask.defined() ? composed_modulation(call, options) : as_one_sample(call);
}

}  // namespace norma::detail
