// What LayerNorm and RMSNorm share.
#pragma once

#include <norma/export.hpp>
#include <norma/nn/module.hpp>
#include <norma/norms.hpp>

namespace norma::nn {

/// What `RowNorm::with_inputs` takes beside x. RowNormOptions describes each.
struct NormInputs {
  Tensor scale = {}, shift = {};  ///< The modulation of each sample or token.
  Tensor gate = {};               ///< The input of a SiLU gate.
  Tensor branch_scale = {};       ///< The factor of x in its sum with a residual.
  Tensor cos = {}, sin = {};      ///< The angles of a rotary embedding.
};

/// The base of LayerNorm and RMSNorm.
class NORMA_API RowNorm : public Module {
 public:
  /// Visits `weight`.
  void visit(Visitor& visitor) override;
  /// Returns the norm of x, in x's shape.
  [[nodiscard]] Tensor operator()(const Tensor& x) const { return apply(x, nullptr, options_).out; }
  /// Returns x + residual and its norm, as `add_layer_norm` and `add_rms_norm` do.
  [[nodiscard]] AddNormResult operator()(const Tensor& x, const Tensor& residual) const {
    return apply(x, &residual, options_);
  }
  /// The same two calls with a scale and a shift, a gate or a rotation, as in `with_inputs(x, {.gate = z})`.
  [[nodiscard]] Tensor with_inputs(const Tensor& x, const NormInputs& inputs) const;
  [[nodiscard]] AddNormResult with_inputs(const Tensor& x, const Tensor& residual, const NormInputs& inputs) const;

  /// It has the normalised shape, and starts at 1 − weight_offset. It is undefined without `affine`.
  Tensor weight;

 protected:
  template <class Config>
  RowNorm(const Shape& normalized_shape, const Config& config);

  Shape shape_;

 private:
  virtual AddNormResult apply(const Tensor& x, const Tensor* residual, const RowNormOptions& options) const = 0;

  RowNormOptions options_;
};

}  // namespace norma::nn
