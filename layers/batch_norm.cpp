#include "core/composed/batch_norm.hpp"

#include <norma/create.hpp>
#include <norma/nn/batch_norm.hpp>
#include <norma/ops.hpp>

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
}

Tensor BatchNorm::operator()(const Tensor& x) const {
  if (x.defined() && x.rank() >= 2 && x.size(1) != channels_) {
    fail("BatchNorm: x has shape {}, but needs {} channels on axis 1", x.shape(), channels_);
  }
  return detail::counting_batch_norm(
      x, running_mean, running_var, training() ? num_batches_tracked : Tensor(), weight, bias,
      {training() || !config_.track_running_stats, config_.momentum, config_.eps, config_.activation});
}

}  // namespace norma::nn
