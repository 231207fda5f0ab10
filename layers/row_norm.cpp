#include <norma/create.hpp>
#include <norma/nn/layer_norm.hpp>
#include <norma/nn/rms_norm.hpp>

namespace norma::nn {
namespace {

RowNormOptions options_with(RowNormOptions options, const NormInputs& inputs) {
  options.scale = inputs.scale, options.shift = inputs.shift;
  options.gate = inputs.gate, options.branch_scale = inputs.branch_scale;
  options.cos = inputs.cos, options.sin = inputs.sin;
  return options;
}

}  // namespace

template <class Config>
RowNorm::RowNorm(const Shape& normalized_shape, const Config& config)
    : shape_(normalized_shape),
      options_{.eps = config.eps,
               .weight_offset = config.weight_offset,
               .out_dtype = config.out_dtype,
               .memory_efficient = config.memory_efficient,
               .gate_first = config.gate_first,
               .activation = config.activation,
               .round_before_weight = config.round_before_weight,
               .dim = config.dim} {
  if (config.affine) weight = full(shape_, 1 - config.weight_offset).set_requires_grad();
}

void RowNorm::visit(Visitor& visitor) {
  if (weight.defined()) visitor.parameter("weight", weight);
}

Tensor RowNorm::with_inputs(const Tensor& x, const NormInputs& inputs) const {
  return apply(x, nullptr, options_with(options_, inputs)).out;
}

AddNormResult RowNorm::with_inputs(const Tensor& x, const Tensor& residual, const NormInputs& inputs) const {
  return apply(x, &residual, options_with(options_, inputs));
}

LayerNorm::LayerNorm(const Shape& normalized_shape, const LayerNormConfig& config) : RowNorm(normalized_shape, config) {
  if (config.affine && config.bias) bias = zeros(shape_).set_requires_grad();
}

void LayerNorm::visit(Visitor& visitor) {
  RowNorm::visit(visitor);
  if (bias.defined()) visitor.parameter("bias", bias);
}

AddNormResult LayerNorm::apply(const Tensor& x, const Tensor* residual, const RowNormOptions& options) const {
  if (residual != nullptr) return add_layer_norm(x, *residual, shape_, weight, bias, options);
  return {layer_norm(x, shape_, weight, bias, options), {}};
}

RMSNorm::RMSNorm(const Shape& normalized_shape, const RMSNormConfig& config) : RowNorm(normalized_shape, config) {}

AddNormResult RMSNorm::apply(const Tensor& x, const Tensor* residual, const RowNormOptions& options) const {
  if (residual != nullptr) return add_rms_norm(x, *residual, shape_, weight, options);
  return {rms_norm(x, shape_, weight, options), {}};
}

}  // namespace norma::nn
