// RMSNorm as a layer.
#pragma once

#include <norma/nn/row_norm.hpp>

namespace norma::nn {

/// The options of RMSNorm.
struct RMSNormConfig {
  /// A constant that is added to the mean square. The default is 2^-23, or 2^-52 for f64.
  std::optional<double> eps = {};
  bool affine = true;             ///< Whether the layer has a weight.
  double weight_offset = 0;       ///< Makes the scale weight + weight_offset.
  bool memory_efficient = false;  ///< Saves the result instead of x, as RowNormOptions describes.
  /// The dtype of the result, by default x's. Before a product under `Autocast`, that product's dtype saves a pass.
  std::optional<DType> out_dtype = {};
  bool gate_first = false;                   ///< Makes a gate come before the norm.
  Activation activation = Activation::none;  ///< The function that is applied to the result.
  bool round_before_weight = false;          ///< Rounds the normalised value to x's dtype, as Llama does.
  std::optional<int> dim = {};               ///< The one axis to normalise over, if not the last ones.
};

/// Applies `rms_norm` with a learned weight.
class NORMA_API RMSNorm : public RowNorm {
 public:
  /// Normalises over the last axis, whose size is `width`.
  explicit RMSNorm(std::int64_t width, const RMSNormConfig& config = {}) : RMSNorm(Shape(width), config) {}
  /// Normalises over the last axes, whose sizes are `normalized_shape`.
  explicit RMSNorm(const Shape& normalized_shape, const RMSNormConfig& config = {});

 private:
  AddNormResult apply(const Tensor& x, const Tensor* residual, const RowNormOptions& options) const override;
};

}  // namespace norma::nn
