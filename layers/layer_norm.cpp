#include <norma/create.hpp>
#include <norma/nn/layer_norm.hpp>

#include "layers/row_norm.hpp"

namespace norma::nn {

LayerNorm::LayerNorm(std::int64_t width, const LayerNormConfig& config) : LayerNorm(Shape(width), config) {}

LayerNorm::LayerNorm(const Shape& normalized_shape, const LayerNormConfig& config)
    : shape_(normalized_shape), options_(detail::row_norm_options(config)) {
  if (config.affine) weight = full(shape_, 1 - config.weight_offset).set_requires_grad();
  if (config.affine && config.bias) bias = zeros(shape_).set_requires_grad();
}

void LayerNorm::visit(Visitor& visitor) {
  if (weight.defined()) visitor.parameter("weight", weight);
  if (bias.defined()) visitor.parameter("bias", bias);
}

Tensor LayerNorm::operator()(const Tensor& x) const { return layer_norm(x, shape_, weight, bias, options_); }

AddNormResult LayerNorm::operator()(const Tensor& x, const Tensor& residual) const {
  return add_layer_norm(x, residual, shape_, weight, bias, options_);
}

Tensor LayerNorm::with_inputs(const Tensor& x, const NormInputs& inputs) const {
  return layer_norm(x, shape_, weight, bias, detail::row_norm_options(options_, inputs));
}

AddNormResult LayerNorm::with_inputs(const Tensor& x, const Tensor& residual, const NormInputs& inputs) const {
  return add_layer_norm(x, residual, shape_, weight, bias, detail::row_norm_options(options_, inputs));
}

}  // namespace norma::nn
