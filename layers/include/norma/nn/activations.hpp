// Activation functions as layers.
#pragma once

#include <norma/export.hpp>
#include <norma/nn/module.hpp>
#include <norma/ops.hpp>

namespace norma::nn {

/// The function `relu` as a layer.
struct NORMA_API ReLU : Module {
  /// Visits nothing, since there are no parameters.
  void visit(Visitor& /*visitor*/) override {}
  /// Returns `relu(x)`.
  [[nodiscard]] Tensor operator()(const Tensor& x) const { return relu(x); }
};

/// The exact GELU as a layer.
struct NORMA_API GELU : Module {
  /// Visits nothing, since there are no parameters.
  void visit(Visitor& /*visitor*/) override {}
  /// Returns `gelu(x)`.
  [[nodiscard]] Tensor operator()(const Tensor& x) const { return gelu(x); }
};

/// The function `silu` as a layer.
struct NORMA_API SiLU : Module {
  /// Visits nothing, since there are no parameters.
  void visit(Visitor& /*visitor*/) override {}
  /// Returns `silu(x)`.
  [[nodiscard]] Tensor operator()(const Tensor& x) const { return silu(x); }
};

}  // namespace norma::nn
