// GroupNorm and InstanceNorm as layers.
#pragma once

#include <norma/export.hpp>
#include <norma/nn/module.hpp>
#include <norma/norms.hpp>

namespace norma::nn {

/// The options of GroupNorm.
struct GroupNormConfig {
  double eps = 1e-5;                         ///< A constant that is added to the variance.
  bool affine = true;                        ///< Whether the layer has a weight and a bias.
  bool zero_padding = false;                 ///< Makes the result 0 at padding.
  bool channels_last = false;                ///< Takes x as [N, ..., C] instead of [N, C, ...].
  Activation activation = Activation::none;  ///< The function that is applied after the weight and the bias.
};

/// What `GroupNorm::with_inputs` takes beside x. GroupNormOptions describes each.
struct GroupNormInputs {
  Tensor scale = {}, shift = {};  ///< The modulation of each sample, of shape [N, C].
  Tensor padding_mask = {};       ///< True marks padding.
};

/// Applies `group_norm` with a learned weight and bias for each channel.
class NORMA_API GroupNorm : public Module {
 public:
  /// Throws Error unless `groups` divides `channels`.
  GroupNorm(std::int64_t groups, std::int64_t channels, const GroupNormConfig& config = {});
  /// Visits `weight` and `bias`.
  void visit(Visitor& visitor) override;
  /// Normalises x. The optional mask is boolean and has x's shape without the channel axis. True marks padding, which
  /// is left out of the statistics.
  [[nodiscard]] Tensor operator()(const Tensor& x, const Tensor& padding_mask = {}) const;
  /// The same with a scale and a shift, as in `with_inputs(x, {.scale = s})`.
  [[nodiscard]] Tensor with_inputs(const Tensor& x, const GroupNormInputs& inputs) const;

  /// Both are [channels], and start at 1 and 0. They are undefined without `affine`.
  Tensor weight, bias;

 private:
  std::int64_t groups_, channels_;
  GroupNormConfig config_;
};

/// The options of InstanceNorm.
struct InstanceNormConfig {
  double eps = 1e-5;                         ///< A constant that is added to the variance.
  bool affine = false;                       ///< Whether the layer has a weight and a bias.
  Activation activation = Activation::none;  ///< The function that is applied after the weight and the bias.
};

/// A GroupNorm with one channel in each group, for [N, C, ...] of any rank. It has no running statistics.
class InstanceNorm : public GroupNorm {
 public:
  /// Throws Error unless there is a channel.
  explicit InstanceNorm(std::int64_t channels, const InstanceNormConfig& config = {})
      : GroupNorm(channels, channels, {.eps = config.eps, .affine = config.affine, .activation = config.activation}) {}
};

}  // namespace norma::nn
