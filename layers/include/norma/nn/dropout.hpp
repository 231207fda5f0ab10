#pragma once

#include <norma/export.hpp>
#include <norma/nn/module.hpp>
#include <norma/ops.hpp>

namespace norma::nn {

/// Does nothing after train(false).
class NORMA_API Dropout : public Module {
 public:
  explicit Dropout(double p = 0.5) : p_(p) {}
  void visit(Visitor& /*visitor*/) override {}
  [[nodiscard]] Tensor operator()(const Tensor& x) const { return dropout(x, p_, training()); }

 private:
  double p_;
};

}  // namespace norma::nn
