#include <norma/nn/linear.hpp>
#include <norma/ops.hpp>

#include "core/base/fail.hpp"
#include "layers/initial.hpp"

namespace norma::nn {

Linear::Linear(std::int64_t in, std::int64_t out, const LinearConfig& config) {
  if (in < 0 || out < 0) fail("Linear: got {} inputs and {} outputs, but needs 0 or more of each", in, out);
  weight = detail::initial_uniform({out, in}, in);
  if (config.bias) bias = detail::initial_uniform(out, in);
}

void Linear::visit(Visitor& visitor) {
  if (weight.defined()) visitor.parameter("weight", weight);
  if (bias.defined()) visitor.parameter("bias", bias);
}

Tensor Linear::operator()(const Tensor& x) const { return with_weight(x, weight); }
Tensor Linear::with_weight(const Tensor& x, const Tensor& weight) const { return linear(x, weight, bias); }

}  // namespace norma::nn
