// Weight normalisation around another layer.
#pragma once

#include <norma/autograd.hpp>
#include <norma/export.hpp>
#include <norma/nn/module.hpp>
#include <norma/norms.hpp>
#include <utility>

namespace norma {

namespace detail {
/// The g for which weight_norm(v, g) is v.
[[nodiscard]] NORMA_API Tensor lengths_of(const Tensor& v, const WeightNormOptions& options);
}  // namespace detail

namespace nn {

/// Trains a layer's weight as weight_g · weight_v / ‖weight_v‖. `Layer` is any module that has `weight` and
/// `with_weight`, such as Linear, Conv2d or Embedding.
template <class Layer>
class NORMA_API WeightNorm : public Module {
 public:
  /// Takes ownership of `layer`. The normalised weight starts equal to the layer's own.
  explicit WeightNorm(Layer layer, const WeightNormOptions& options = {})
      : weight_g(detail::lengths_of(layer.weight, options)),
        weight_v(std::exchange(layer.weight, Tensor())),
        layer_(std::move(layer)),
        options_(options) {}

  /// Visits `weight_g`, `weight_v` and the layer's other tensors, with no prefix. The first two also load from
  /// PyTorch's `parametrizations.weight.original0` and `original1`.
  void visit(Visitor& visitor) override {
    visitor.parameter("weight_g", weight_g);
    visitor.parameter("weight_v", weight_v);
    visitor.alias("weight_g", "parametrizations.weight.original0");
    visitor.alias("weight_v", "parametrizations.weight.original1");
    visitor.module("", layer_);
  }

  /// Computes the weight and applies the layer with it.
  [[nodiscard]] Tensor operator()(const Tensor& x) const {
    return layer_.with_weight(x, weight_norm(weight_v, weight_g, options_));
  }

  /// Returns the plain layer with the current weight, for inference. Call it as `std::move(wrapped).fold()`.
  [[nodiscard]] Layer fold() && {
    const NoGrad paused;
    layer_.weight = weight_norm(weight_v, weight_g, options_).set_requires_grad(weight_v.requires_grad());
    return std::move(layer_);
  }

  /// The wrapped layer, whose own `weight` is undefined.
  Layer& layer() { return layer_; }

  Tensor weight_g;  ///< The lengths, one for each norm.
  Tensor weight_v;  ///< The directions, in the shape of the layer's weight.

 private:
  Layer layer_;
  WeightNormOptions options_;
};

}  // namespace nn
}  // namespace norma
