// In training, BatchNorm is a channels-last GroupNorm of one sample, with a group for each channel.
#include "core/composed/batch_norm.hpp"

#include "core/composed/common.hpp"
#include "core/ops/norm/steps.hpp"
#include "core/ops/views.hpp"

namespace norma::detail {
namespace {

constexpr std::string_view kBatchNorm = "batch_norm";

/// Runs the norm, whose kernels also update the running statistics, and the counter if there is one.
Tensor run_and_update(const NormCall& call, const Tensor& running_mean, const Tensor& running_var,
                      const Tensor& counter, double momentum) {
  const Tensor mean = packed(running_mean), variance = packed(running_var);
  Tensor y = run_norm(call, {array_of(mean), array_of(variance), true, momentum, array_of(counter).as<int64_t>()}).out;
  const NoGrad constant;
  for (auto [target, written] : {std::pair(running_mean, mean), {running_var, variance}, {counter, counter}}) {
    if (!target.defined()) continue;
    if (target.is_contiguous()) {
      ++target.impl().storage->version;
    } else {
      target.copy_from(written);
    }
  }
  return y;
}

Tensor with_batch_statistics(const Tensor& x, const Tensor& running_mean, const Tensor& running_var, Tensor counter,
                             const Tensor& weight, const Tensor& bias, const BatchNormOptions& options) {
  const int64_t count = x.shape().with(1, 1).numel();
  if (count == 1)
    fail("{}: x has shape {}, but training needs more than one value in a channel", kBatchNorm, x.shape());
  // In a row-major x, a channel's neighbouring positions count as the channels of its group.
  const bool is_last = layout_of(x) == Layout::channels_last;
  const backend::Norm norm{.groups = x.size(1),
                           .channels = is_last ? 1 : x.shape().with(0, 1).with(1, 1).numel(),
                           .positions = is_last ? count : x.size(0),
                           .channels_last = true,
                           .centred = true,
                           .eps = options.eps,
                           .weight_per_group = true,
                           .silu = options.activation == Activation::silu,
                           .relu = options.activation == Activation::relu};
  const NormCall call{kBatchNorm, norm, is_last ? recorded_channels_to_back(x) : x, x.dtype(), weight, bias};
  const auto may_change = [&](const Tensor& state) {
    return state.defined() && x.numel() > 0 && !is_changed_already(state.impl().storage->maker);
  };
  const bool updates = may_change(running_mean);
  const bool kernel_counts = updates && may_change(counter) && counter.dtype() == DType::i64 && counter.numel() == 1 &&
                             counter.device() == x.device();
  const Tensor y =
      updates ? run_and_update(call, running_mean, running_var, kernel_counts ? counter : Tensor(), options.momentum)
              : run_norm(call).out;
  if (counter.defined() && !kernel_counts) counter.copy_from(counter + 1);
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

Tensor counting_batch_norm(const Tensor& x, const Tensor& running_mean, const Tensor& running_var,
                           const Tensor& counter, const Tensor& weight, const Tensor& bias,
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
  for (const Tensor& running : {running_mean, running_var}) {
    if (!options.training || !running.defined() || size_of(running.dtype()) > 2) continue;
    fail("{}: a running statistic is {}, in which its small steps are lost, but training needs f32 or f64", kBatchNorm,
         running.dtype());
  }
  return options.training ? with_batch_statistics(x, running_mean, running_var, counter, weight, bias, options)
                          : with_running_statistics(x, running_mean, running_var, weight, bias, options);
}

}  // namespace norma::detail

// NOLINTBEGIN(performance-unnecessary-value-param): a handle that is not const says that its tensor changes.
norma::Tensor norma::batch_norm(const Tensor& x, Tensor running_mean, Tensor running_var, const Tensor& weight,
                                const Tensor& bias, const BatchNormOptions& options) {
  return detail::counting_batch_norm(x, running_mean, running_var, {}, weight, bias, options);
}
// NOLINTEND(performance-unnecessary-value-param)
