// Dropout as a layer.
#pragma once

#include <norma/export.hpp>
#include <norma/nn/module.hpp>
#include <norma/ops.hpp>

namespace norma::nn {

/// Applies `dropout` in training, and passes its input through after `train(false)`.
class NORMA_API Dropout : public Module {
 public:
  /// p is the probability that an element is zeroed.
  explicit Dropout(double p = 0.5) : p_(p) {}
  /// Visits nothing, since there are no parameters.
  void visit(Visitor& /*visitor*/) override {}
  /// Returns `dropout(x, p, training())`.
  [[nodiscard]] Tensor operator()(const Tensor& x) const { return dropout(x, p_, training()); }

 private:
  double p_;
};

}  // namespace norma::nn
