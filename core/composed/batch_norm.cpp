// In training, BatchNorm is a channels-last GroupNorm of one sample, with a group for each channel.
#include "core/composed/common.hpp"
#include "core/ops/norm/steps.hpp"
#include "core/ops/views.hpp"

namespace norma::ops {

using namespace detail;

namespace {

constexpr std::string_view kBatchNorm = "batch_norm";

Tensor with_batch_statistics(const Tensor& x, Tensor& running_mean, Tensor& running_var, const Tensor& weight,
                             const Tensor& bias, const BatchNormOptions& options) {
  const int64_t channels = x.size(1), count = x.shape().with(1, 1).numel();
  if (count == 1)
    fail("{}: x has shape {}, but training needs more than one value in a channel", kBatchNorm, x.shape());
  // In a row-major x, a channel's neighbouring positions count as the channels of its group, and share its parameters.
  const bool is_last = layout_of(x) == Layout::channels_last;
  const int64_t run = is_last ? 1 : x.shape().with(0, 1).with(1, 1).numel();
  const auto repeated = [&](const Tensor& parameter) {
    if (!parameter.defined() || run == 1) return parameter;
    return in_wide_dtype(parameter).reshape({channels, 1}).expand({channels, run}).reshape(channels * run);
  };
  const Tensor rows = is_last ? recorded_channels_to_back(x) : x;
  const bool is_relu = options.activation == Activation::relu;
  const NormCall call = describe_group_norm(
      kBatchNorm, rows.reshape({1, is_last ? count : x.size(0), channels * run}), std::max<int64_t>(channels, 1),
      repeated(weight), repeated(bias),
      {.eps = options.eps, .channels_last = true, .activation = is_relu ? Activation::none : options.activation});
  const NormResult result = run_norm(call);

  if (running_mean.defined() && x.numel() > 0) {
    const NoGrad constant;
    const Tensor mean = empty(channels, {DType::f64, x.device()}), variance = empty(channels, mean.options());
    backend::NormMoments job{plan_norm(call, x.dtype()), result.stats.data_ptr(), array_of(mean), array_of(variance)};
    job.derive();
    backend_of(x).norm_moments(job);
    const double kept = 1 - options.momentum, unbiased = static_cast<double>(count) / static_cast<double>(count - 1);
    running_mean.copy_from(running_mean.to(DType::f64) * kept + mean * options.momentum);
    running_var.copy_from(running_var.to(DType::f64) * kept + variance * (unbiased * options.momentum));
  }
  const Tensor y = (is_relu ? relu(result.out) : result.out).reshape(rows.shape());
  return is_last ? recorded_channels_to_front(y) : y;
}

Tensor with_running_statistics(const Tensor& x, const Tensor& running_mean, const Tensor& running_var,
                               const Tensor& weight, const Tensor& bias, const BatchNormOptions& options) {
  const DType wide = backend::wide_dtype(x.dtype());
  const auto along_x = [&](const Tensor& vector) { return lying_along(vector.to(wide), 1, x.rank()); };
  const Tensor square = along_x(running_var) + options.eps;
  Tensor scale = where(ne(square, 0), pow(square, -0.5), 0);
  if (weight.defined()) scale = scale * along_x(weight);
  const Tensor y = (x - along_x(running_mean)) * scale;
  return activated(bias.defined() ? y + along_x(bias) : y, options.activation).to(x.dtype());
}

}  // namespace

Tensor batch_norm(const Tensor& x, Tensor running_mean, Tensor running_var, const Tensor& weight, const Tensor& bias,
                  const BatchNormOptions& options) {
  const backend::Trace trace(kBatchNorm);
  describe_group_norm(kBatchNorm, x, 1, weight, bias, {.eps = options.eps});
  check_beside(kBatchNorm, "running_mean", running_mean, x, "the channel count", x.size(1));
  check_beside(kBatchNorm, "running_var", running_var, x, "the channel count", x.size(1));
  if (running_mean.defined() != running_var.defined() || (!options.training && !running_mean.defined())) {
    fail("{}: lacks {}, but needs both running statistics, or in training neither", kBatchNorm,
         running_mean.defined() ? "running_var" : "running_mean");
  }
  if (!(options.momentum >= 0 && options.momentum <= 1)) {
    fail("{}: momentum is {}, but needs to be in [0, 1]", kBatchNorm, options.momentum);
  }
  return options.training ? with_batch_statistics(x, running_mean, running_var, weight, bias, options)
                          : with_running_statistics(x, running_mean, running_var, weight, bias, options);
}

}  // namespace norma::ops
