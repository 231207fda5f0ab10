#include <norma/create.hpp>
#include <norma/nn/group_norm.hpp>

#include "core/tensor/tensor_impl.hpp"

namespace norma::nn {

GroupNorm::GroupNorm(std::int64_t groups, std::int64_t channels, const GroupNormConfig& config)
    : groups_(groups), channels_(channels), config_(config) {
  if (groups < 1 || channels < 0 || channels % groups != 0) {
    fail("GroupNorm: got {} groups, but needs a count that divides the {} channels", groups, channels);
  }
  if (!config.affine) return;
  weight = ones(channels).set_requires_grad();
  bias = zeros(channels).set_requires_grad();
}

void GroupNorm::visit(Visitor& visitor) {
  if (weight.defined()) visitor.parameter("weight", weight);
  if (bias.defined()) visitor.parameter("bias", bias);
}

Tensor GroupNorm::operator()(const Tensor& x, const Tensor& padding_mask) const {
  return with_inputs(x, {.padding_mask = padding_mask});
}

Tensor GroupNorm::with_inputs(const Tensor& x, const GroupNormInputs& inputs) const {
  const auto& [scale, shift, padding_mask] = inputs;
  const int axis = config_.channels_last ? -1 : 1;
  if (x.defined() && x.rank() >= 2 && x.size(axis) != channels_) {
    fail("GroupNorm: x has shape {}, but needs {} channels on axis {}", x.shape(), channels_, axis);
  }
  return group_norm(
      x, groups_, weight, bias,
      {config_.eps, padding_mask, config_.zero_padding, config_.channels_last, config_.activation, scale, shift});
}

}  // namespace norma::nn
