#pragma once

#include <norma/export.hpp>
#include <norma/nn/module.hpp>

namespace norma::nn {

/// From [batch, ...] to [batch, the rest].
struct NORMA_API Flatten : Module {
  void visit(Visitor& /*visitor*/) override {}
  [[nodiscard]] Tensor operator()(const Tensor& x) const {
    return x.reshape({x.size(0), x.shape().with(0, 1).numel()});
  }
};

}  // namespace norma::nn
