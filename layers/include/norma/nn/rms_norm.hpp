// RMSNorm as a layer.
#pragma once

#include <norma/export.hpp>
#include <norma/nn/module.hpp>
#include <norma/norms.hpp>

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
};

/// Applies `rms_norm` with a learned weight.
class NORMA_API RMSNorm : public Module {
 public:
  /// Normalises over the last axis, whose size is `width`.
  explicit RMSNorm(std::int64_t width, const RMSNormConfig& config = {});
  /// Normalises over the last axes, whose sizes are `normalized_shape`.
  explicit RMSNorm(const Shape& normalized_shape, const RMSNormConfig& config = {});
  /// Visits `weight`.
  void visit(Visitor& visitor) override;
  /// Returns the norm of x, in x's shape.
  [[nodiscard]] Tensor operator()(const Tensor& x) const;
  /// Returns x + residual and its norm, as `add_rms_norm` does.
  [[nodiscard]] AddNormResult operator()(const Tensor& x, const Tensor& residual) const;

  /// It has the normalised shape, and starts at 1 − weight_offset. It is undefined without `affine`.
  Tensor weight;

 private:
  Shape shape_;
  RowNormOptions options_;
};

}  // namespace norma::nn
