#pragma once

#include <norma/export.hpp>
#include <norma/nn/module.hpp>
#include <norma/norms.hpp>

namespace norma::nn {

struct RMSNormConfig {
  std::optional<double> eps = {};
  bool affine = true;
  double weight_offset = 0;  // the weight starts at 1 - weight_offset
  bool memory_efficient = false;
};

class NORMA_API RMSNorm : public Module {
 public:
  explicit RMSNorm(std::int64_t width, const RMSNormConfig& config = {});
  explicit RMSNorm(const Shape& normalized_shape, const RMSNormConfig& config = {});
  void visit(Visitor& visitor) override;
  [[nodiscard]] Tensor operator()(const Tensor& x) const;
  [[nodiscard]] AddNormResult operator()(const Tensor& x, const Tensor& residual) const;

  Tensor weight;

 private:
  Shape shape_;
  RowNormOptions options_;
};

}  // namespace norma::nn
