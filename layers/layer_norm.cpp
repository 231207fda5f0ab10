#include <norma/create.hpp>
#include <norma/nn/layer_norm.hpp>

namespace norma::nn {

LayerNorm::LayerNorm(std::int64_t width, const LayerNormConfig& config) : LayerNorm(Shape(width), config) {}

LayerNorm::LayerNorm(const Shape& normalized_shape, const LayerNormConfig& config)
    : shape_(normalized_shape), options_{config.eps, config.weight_offset, config.out_dtype, config.memory_efficient} {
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

}  // namespace norma::nn
