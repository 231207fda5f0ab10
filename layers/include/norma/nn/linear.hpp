// The fully connected layer.
#pragma once

#include <norma/export.hpp>
#include <norma/nn/module.hpp>

namespace norma::nn {

/// The options of Linear.
struct LinearConfig {
  bool bias = true;  ///< Whether the layer has a bias.
};

/// Computes x·weightᵀ + bias. Both parameters start uniform in ±1/sqrt(in), as in PyTorch.
class NORMA_API Linear : public Module {
 public:
  /// Maps `in` features to `out` features.
  Linear(std::int64_t in, std::int64_t out, const LinearConfig& config = {});
  /// Visits `weight` and `bias`.
  void visit(Visitor& visitor) override;
  /// Maps x of shape [..., in] to [..., out].
  [[nodiscard]] Tensor operator()(const Tensor& x) const;
  /// Applies the layer with another weight in the place of its own, as WeightNorm does.
  [[nodiscard]] Tensor with_weight(const Tensor& x, const Tensor& weight) const;

  Tensor weight;  ///< Its shape is [out, in].
  Tensor bias;    ///< Its shape is [out]. It is undefined in a layer without a bias.
};

}  // namespace norma::nn
