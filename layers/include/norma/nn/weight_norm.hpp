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

/// Trains a layer's weight as weight_g * weight_v / |weight_v|. It starts equal to the layer's own.
/// Layer is any module with `weight` and `with_weight`. Its `weight` is undefined until fold().
template <class Layer>
class NORMA_API WeightNorm : public Module {
 public:
  explicit WeightNorm(Layer layer, const WeightNormOptions& options = {})
      : weight_g(detail::lengths_of(layer.weight, options)),
        weight_v(std::exchange(layer.weight, Tensor())),
        layer_(std::move(layer)),
        options_(options) {}

  void visit(Visitor& visitor) override {
    visitor.parameter("weight_g", weight_g);
    visitor.parameter("weight_v", weight_v);
    visitor.alias("weight_g", "parametrizations.weight.original0");
    visitor.alias("weight_v", "parametrizations.weight.original1");
    visitor.module("", layer_);
  }

  [[nodiscard]] Tensor operator()(const Tensor& x) const {
    return layer_.with_weight(x, weight_norm(weight_v, weight_g, options_));
  }

  /// The plain layer with today's weight, for inference.
  [[nodiscard]] Layer fold() && {
    const NoGrad paused;
    layer_.weight = weight_norm(weight_v, weight_g, options_).set_requires_grad(weight_v.requires_grad());
    return std::move(layer_);
  }

  Layer& layer() { return layer_; }

  Tensor weight_g, weight_v;

 private:
  Layer layer_;
  WeightNormOptions options_;
};

}  // namespace nn
}  // namespace norma
