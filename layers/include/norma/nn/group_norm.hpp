#pragma once

#include <norma/export.hpp>
#include <norma/nn/module.hpp>
#include <norma/norms.hpp>

namespace norma::nn {

struct GroupNormConfig {
  double eps = 1e-5;
  bool affine = true;
  bool zero_padding = false;
  bool channels_last = false;
  Activation activation = Activation::none;
};

class NORMA_API GroupNorm : public Module {
 public:
  GroupNorm(std::int64_t groups, std::int64_t channels, const GroupNormConfig& config = {});
  void visit(Visitor& visitor) override;
  [[nodiscard]] Tensor operator()(const Tensor& x, const Tensor& padding_mask = {}) const;

  Tensor weight, bias;

 private:
  std::int64_t groups_, channels_;
  GroupNormConfig config_;
};

}  // namespace norma::nn
