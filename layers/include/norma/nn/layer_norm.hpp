// LayerNorm as a layer.
#pragma once

#include <norma/nn/row_norm.hpp>

namespace norma::nn {

/// The options of LayerNorm.
struct LayerNormConfig {
  double eps = 1e-5;              ///< A constant that is added to the variance.
  bool affine = true;             ///< Whether the layer has parameters.
  bool bias = true;               ///< Whether those include a bias.
  double weight_offset = 0;       ///< Makes the scale weight + weight_offset.
  bool memory_efficient = false;  ///< Saves the result instead of x, as RowNormOptions describes.
  /// The dtype of the result, by default x's. Before a product under `Autocast`, that product's dtype saves a pass.
  std::optional<DType> out_dtype = {};
  bool gate_first = false;                   ///< Makes a gate come before the norm.
  Activation activation = Activation::none;  ///< The function that is applied to the result.
  bool round_before_weight = false;          ///< Rounds the normalised value to x's dtype, as Llama does.
  std::optional<int> dim = {};               ///< The one axis to normalise over, if not the last ones.
};

/// Applies `layer_norm` with a learned weight and bias.
class NORMA_API LayerNorm : public RowNorm {
 public:
  /// Normalises over the last axis, whose size is `width`.
  explicit LayerNorm(std::int64_t width, const LayerNormConfig& config = {}) : LayerNorm(Shape(width), config) {}
  /// Normalises over the last axes, whose sizes are `normalized_shape`.
  explicit LayerNorm(const Shape& normalized_shape, const LayerNormConfig& config = {});
  /// Visits `weight` and `bias`.
  void visit(Visitor& visitor) override;

  /// It has the normalised shape, and starts at 0. It is undefined if the options leave it out.
  Tensor bias;

 private:
  AddNormResult apply(const Tensor& x, const Tensor* residual, const RowNormOptions& options) const override;
};

}  // namespace norma::nn
