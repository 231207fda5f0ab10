// GroupNorm with ReLU, or with a scale and a shift for each sample.
#include "core/composed/common.hpp"
#include "core/ops/norm/steps.hpp"
#include "core/ops/views.hpp"

namespace norma::detail {
namespace {

constexpr std::string_view kGroupNorm = "group_norm";

/// Rows without a mask are the groups of one large sample, which has a weight and a bias for each of its channels.
Tensor as_one_sample(NormCall call) {
  const Shape each = {call.norm.samples, call.norm.all_channels()};
  const TensorOptions wide = {backend::wide_dtype(call.x.dtype()), call.x.device()};
  const Tensor scale = std::exchange(call.sample_scale, {}), shift = std::exchange(call.sample_shift, {});
  const auto folded = [&](const Tensor& parameter, double absent, const Tensor& added) {
    Tensor value = parameter.defined() ? parameter.to(wide.dtype) : full({}, absent, wide);
    if (scale.defined()) value = value * (1 + scale.to(wide.dtype));
    if (added.defined()) value = value + added.to(wide.dtype);
    return value.expand(each).reshape(each.numel());
  };
  call.weight = folded(call.weight, 1, {});
  call.bias = folded(call.bias, 0, shift);
  call.norm.groups *= std::exchange(call.norm.samples, 1);
  return run_norm(call).out;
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
  const bool is_modulated = options.scale.defined() || options.shift.defined();
  // Only the kernels for columns take a mask beside a scale or a shift, so a row-major x is transposed for them.
  const bool needs_columns = is_modulated && options.padding_mask.defined();
  if (!options.channels_last && (layout_of(x) == Layout::channels_last || needs_columns)) {
    GroupNormOptions moved = options;
    moved.channels_last = true;
    const Tensor y =
        recorded_channels_to_front(group_norm_with_steps(recorded_channels_to_back(x), groups, weight, bias, moved));
    return layout_of(x) == Layout::channels_last ? y : y.clone();
  }
  if (needs_columns) call.norm.channels_last = true;
  call.norm.silu = options.activation == Activation::silu;
  call.norm.relu = options.activation == Activation::relu;
  call.sample_scale = options.scale;
  call.sample_shift = options.shift;
  if (!is_modulated || plan_norm(call, x.dtype()).channels_last) return run_norm(call).out;
  call.norm.channels_last = false;
  return as_one_sample(call);
}

}  // namespace norma::detail
