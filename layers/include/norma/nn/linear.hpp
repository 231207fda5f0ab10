#pragma once

#include <norma/export.hpp>
#include <norma/nn/module.hpp>

namespace norma::nn {

struct LinearConfig {
  bool bias = true;
};

/// y = x·weightᵀ + bias. Both start uniform in ±1/sqrt(in), as in PyTorch.
class NORMA_API Linear : public Module {
 public:
  Linear(std::int64_t in, std::int64_t out, const LinearConfig& config = {});
  void visit(Visitor& visitor) override;
  [[nodiscard]] Tensor operator()(const Tensor& x) const;
  [[nodiscard]] Tensor with_weight(const Tensor& x, const Tensor& weight) const;

  Tensor weight, bias;
};

}  // namespace norma::nn
