#include <cmath>
#include <norma/create.hpp>
#include <norma/nn/linear.hpp>
#include <norma/ops.hpp>

#include "core/backend/fail.hpp"

namespace norma::nn {

Linear::Linear(std::int64_t in, std::int64_t out, const LinearConfig& config) {
  if (in < 0 || out < 0) fail("Linear: got {} inputs and {} outputs, but needs 0 or more of each", in, out);
  const double bound = in > 0 ? 1 / std::sqrt(static_cast<double>(in)) : 0;
  const auto uniform = [&](const Shape& shape) { return (rand(shape) * (2 * bound) - bound).set_requires_grad(); };
  weight = uniform({out, in});
  if (config.bias) bias = uniform(out);
}

void Linear::visit(Visitor& visitor) {
  if (weight.defined()) visitor.parameter("weight", weight);
  if (bias.defined()) visitor.parameter("bias", bias);
}

Tensor Linear::operator()(const Tensor& x) const { return with_weight(x, weight); }
Tensor Linear::with_weight(const Tensor& x, const Tensor& weight) const { return linear(x, weight, bias); }

}  // namespace norma::nn
