#include <norma/nn/embedding.hpp>
#include <norma/ops.hpp>

#include "core/base/fail.hpp"

namespace norma::nn {

Embedding::Embedding(std::int64_t count, std::int64_t width) {
  if (count < 0 || width < 0) fail("Embedding: got {} rows of width {}, but needs 0 or more of each", count, width);
  weight = normal_parameter({count, width});
}

void Embedding::visit(Visitor& visitor) {
  if (weight.defined()) visitor.parameter("weight", weight);
}

Tensor Embedding::operator()(const Tensor& indices) const { return with_weight(indices, weight); }
Tensor Embedding::with_weight(const Tensor& indices, const Tensor& weight) const { return embedding(weight, indices); }

}  // namespace norma::nn
