// GroupNorm with a scale and a shift for each sample.
#include "core/composed/common.hpp"
#include "core/ops/norm/steps.hpp"

namespace norma::detail {
namespace {

Tensor modulated(Tensor y, const Tensor& scale, const Tensor& shift) {
  const DType dtype = y.dtype();
  if (scale.defined()) y = y * (1 + scale.to(dtype));
  return shift.defined() ? y + shift.to(dtype) : y;
}

}  // namespace

bool has_steps(const GroupNormOptions& o) {
  return o.scale.defined() || o.shift.defined() || o.activation == Activation::relu;
}

Tensor group_norm_with_steps(const Tensor& x, int64_t groups, const Tensor& weight, const Tensor& bias,
                             const GroupNormOptions& options) {
  constexpr std::string_view kName = "group_norm";
  GroupNormOptions plain = {options.eps, options.padding_mask, options.zero_padding, options.channels_last};
  if (!options.scale.defined() && !options.shift.defined()) return relu(group_norm(x, groups, weight, bias, plain));

  const backend::Norm norm = describe_group_norm(kName, x, groups, weight, bias, plain).norm;
  const Shape each = {norm.samples, norm.all_channels()};
  check_beside(kName, "scale", options.scale, x, "[samples, channels]", each);
  check_beside(kName, "shift", options.shift, x, "[samples, channels]", each);
  const TensorOptions wide = {backend::wide_dtype(x.dtype()), x.device()};
  const bool is_masked = options.padding_mask.defined();

  // The scale and the shift go into a weight and a bias for each sample, unless small samples would take many launches.
  constexpr int64_t kLargeSample = 1 << 18;
  const bool is_one_sample = !options.channels_last && layout_of(x) == Layout::row_major && !is_masked;
  if (x.numel() > 0 && (is_one_sample || x.numel() / each[0] >= kLargeSample)) {
    const auto folded = [&](const Tensor& parameter, double absent, const Tensor& shift) {
      const Tensor given = parameter.defined() ? parameter.to(wide.dtype) : full({}, absent, wide);
      return modulated(given, options.scale, shift).expand(each);
    };
    const Tensor weights = folded(weight, 1, {}), biases = folded(bias, 0, options.shift);
    plain.activation = options.activation;
    if (is_one_sample) {  // which has the groups of all
      return group_norm(x.reshape({1, each.numel(), norm.positions}), norm.rows(), weights.reshape(-1),
                        biases.reshape(-1), plain)
          .reshape(x.shape());
    }
    std::vector<Tensor> samples = ops::split(x, 1);
    for (int64_t i = 0; i < each[0]; ++i) {
      if (is_masked) plain.padding_mask = options.padding_mask.slice(0, i, i + 1);
      samples[i] = group_norm(samples[i], groups, ops::select(weights, 0, i), ops::select(biases, 0, i), plain);
    }
    return cat(samples, 0);
  }

  const int channel_axis = options.channels_last ? -1 : 1;
  const Shape spread = Shape(std::vector<int64_t>(x.rank(), 1)).with(0, each[0]).with(channel_axis, each[1]);
  const auto along_x = [&](const Tensor& factor) { return factor.defined() ? factor.reshape(spread) : factor; };
  Tensor y = group_norm(x.to(wide.dtype), groups, weight, bias, plain);
  y = activated(modulated(y, along_x(options.scale), along_x(options.shift)), options.activation);
  if (is_masked && options.zero_padding) y = ops::masked_fill(y, ops::unsqueeze(options.padding_mask, channel_axis), 0);
  return y.to(x.dtype());
}

}  // namespace norma::detail
