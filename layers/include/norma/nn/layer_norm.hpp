#pragma once

#include <norma/export.hpp>
#include <norma/nn/module.hpp>
#include <norma/norms.hpp>

namespace norma::nn {

struct LayerNormConfig {
  double eps = 1e-5;
  bool affine = true;
  bool bias = true;
  double weight_offset = 0;  // the weight starts at 1 - weight_offset
  bool memory_efficient = false;
};

class NORMA_API LayerNorm : public Module {
 public:
  explicit LayerNorm(std::int64_t width, const LayerNormConfig& config = {});
  explicit LayerNorm(const Shape& normalized_shape, const LayerNormConfig& config = {});
  void visit(Visitor& visitor) override;
  [[nodiscard]] Tensor operator()(const Tensor& x) const;
  [[nodiscard]] AddNormResult operator()(const Tensor& x, const Tensor& residual) const;

  Tensor weight, bias;

 private:
  Shape shape_;
  RowNormOptions options_;
};

}  // namespace norma::nn
