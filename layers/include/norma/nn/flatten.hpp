// A layer that makes one row of each sample.
#pragma once

#include <norma/export.hpp>
#include <norma/nn/module.hpp>

namespace norma::nn {

/// Joins all axes but the first.
struct NORMA_API Flatten : Module {
  /// Visits nothing, since there are no parameters.
  void visit(Visitor& /*visitor*/) override {}
  /// Reshapes [batch, ...] to [batch, the product of the other sizes].
  [[nodiscard]] Tensor operator()(const Tensor& x) const {
    return x.reshape({x.size(0), x.shape().with(0, 1).numel()});
  }
};

}  // namespace norma::nn
