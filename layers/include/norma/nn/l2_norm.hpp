#pragma once

#include <norma/export.hpp>
#include <norma/nn/module.hpp>
#include <norma/norms.hpp>

namespace norma::nn {

class NORMA_API L2Norm : public Module {
 public:
  explicit L2Norm(const L2NormOptions& options = {}) : options_(options) {}
  void visit(Visitor& /*visitor*/) override {}
  [[nodiscard]] Tensor operator()(const Tensor& x) const { return l2_norm(x, options_); }

 private:
  L2NormOptions options_;
};

}  // namespace norma::nn
