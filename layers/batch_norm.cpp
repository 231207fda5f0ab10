#include <norma/create.hpp>
#include <norma/nn/batch_norm.hpp>
#include <norma/ops.hpp>

#include "core/norm/describe.hpp"
#include "core/tensor/tensor_impl.hpp"

namespace norma::nn {

BatchNorm::BatchNorm(std::int64_t channels, const BatchNormConfig& config) : channels_(channels), config_(config) {
  if (channels < 0) fail("BatchNorm: got {} channels, but needs 0 or more", channels);
  if (config.affine) {
    weight = ones(channels).set_requires_grad();
    bias = zeros(channels).set_requires_grad();
  }
  if (!config.track_running_stats) return;
  running_mean = zeros(channels);
  running_var = ones(channels);
  num_batches_tracked = zeros({}, {DType::i64});
}

void BatchNorm::visit(Visitor& visitor) {
  if (weight.defined()) visitor.parameter("weight", weight);
  if (bias.defined()) visitor.parameter("bias", bias);
  if (!config_.track_running_stats) return;
  visitor.statistic("running_mean", running_mean);
  visitor.statistic("running_var", running_var);
  visitor.buffer("num_batches_tracked", num_batches_tracked);
  visitor.optional("num_batches_tracked");
}

Tensor BatchNorm::with_inputs(const Tensor& x, const BatchNormInputs& inputs) const {
  if (x.defined() && x.rank() >= 2 && x.size(1) != channels_) {
    fail("BatchNorm: x has shape {}, but needs {} channels on axis 1", x.shape(), channels_);
  }
  detail::NormCall call = detail::describe_batch_norm(
      "batch_norm", {x, weight, bias}, running_mean, running_var,
      {training() || !config_.track_running_stats, config_.momentum, config_.eps, config_.activation, inputs.residual});
  Tensor count = training() ? num_batches_tracked : Tensor();
  const bool kernel_counts = updates_state(call, running_mean) && updates_state(call, count) &&
                             count.dtype() == DType::i64 && count.numel() == 1 && count.device() == x.device();
  if (kernel_counts) call.in[detail::Role::counter] = count;
  Tensor y = record_norm(std::move(call)).out;
  if (count.defined() && !kernel_counts) count.copy_from(count + 1);
  return y;
}

}  // namespace norma::nn
