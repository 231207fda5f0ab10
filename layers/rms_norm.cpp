#include <norma/create.hpp>
#include <norma/nn/rms_norm.hpp>

#include "layers/row_norm.hpp"

namespace norma::nn {

RMSNorm::RMSNorm(std::int64_t width, const RMSNormConfig& config) : RMSNorm(Shape(width), config) {}

RMSNorm::RMSNorm(const Shape& normalized_shape, const RMSNormConfig& config)
    : shape_(normalized_shape), options_(detail::row_norm_options(config)) {
  if (config.affine) weight = full(shape_, 1 - config.weight_offset).set_requires_grad();
}

void RMSNorm::visit(Visitor& visitor) {
  if (weight.defined()) visitor.parameter("weight", weight);
}

Tensor RMSNorm::operator()(const Tensor& x) const { return rms_norm(x, shape_, weight, options_); }

AddNormResult RMSNorm::operator()(const Tensor& x, const Tensor& residual) const {
  return add_rms_norm(x, residual, shape_, weight, options_);
}

Tensor RMSNorm::with_inputs(const Tensor& x, const NormInputs& inputs) const {
  return rms_norm(x, shape_, weight, detail::row_norm_options(options_, inputs));
}

AddNormResult RMSNorm::with_inputs(const Tensor& x, const Tensor& residual, const NormInputs& inputs) const {
  return add_rms_norm(x, residual, shape_, weight, detail::row_norm_options(options_, inputs));
}

}  // namespace norma::nn
