// BatchNorm as a layer.
#pragma once

#include <norma/export.hpp>
#include <norma/nn/module.hpp>
#include <norma/norms.hpp>

namespace norma::nn {

/// The options of BatchNorm.
struct BatchNormConfig {
  double eps = 1e-5;                         ///< A constant that is added to the variance.
  double momentum = 0.1;                     ///< The share of each batch in the running statistics.
  bool affine = true;                        ///< Whether the layer has a weight and a bias.
  bool track_running_stats = true;           ///< If false, the layer always uses the batch's statistics.
  Activation activation = Activation::none;  ///< The function that is applied last.
};

/// What `BatchNorm::with_inputs` takes beside x.
struct BatchNormInputs {
  Tensor residual = {};  ///< Is added before the activation. It has x's shape.
};

/// Applies `batch_norm` to [N, C, ...] of any rank, with PyTorch's parameters and buffers. In training mode, each
/// call updates the buffers.
class NORMA_API BatchNorm : public Module {
 public:
  /// Starts with a running mean of 0 and a running variance of 1.
  explicit BatchNorm(std::int64_t channels, const BatchNormConfig& config = {});
  /// Visits `weight` and `bias`, and the three buffers.
  void visit(Visitor& visitor) override;
  /// Normalises x, with the batch's statistics in training mode, and else with the running ones.
  [[nodiscard]] Tensor operator()(const Tensor& x) const { return with_inputs(x, {}); }
  /// The same with a residual, as in `with_inputs(x, {.residual = r})`.
  [[nodiscard]] Tensor with_inputs(const Tensor& x, const BatchNormInputs& inputs) const;

  /// Both are [channels], and start at 1 and 0. They are undefined without `affine`.
  Tensor weight, bias;
  /// Two vectors of [channels], which stay f32 in a 16-bit layer, and an i64 scalar. They are undefined without
  /// `track_running_stats`.
  Tensor running_mean, running_var, num_batches_tracked;

 private:
  std::int64_t channels_;
  BatchNormConfig config_;
};

}  // namespace norma::nn
