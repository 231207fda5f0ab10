#pragma once

#include <norma/export.hpp>
#include <norma/nn/module.hpp>
#include <norma/ops.hpp>

namespace norma::nn {

struct NORMA_API ReLU : Module {
  void visit(Visitor& /*visitor*/) override {}
  [[nodiscard]] Tensor operator()(const Tensor& x) const { return relu(x); }
};

struct NORMA_API GELU : Module {
  void visit(Visitor& /*visitor*/) override {}
  [[nodiscard]] Tensor operator()(const Tensor& x) const { return gelu(x); }
};

struct NORMA_API SiLU : Module {
  void visit(Visitor& /*visitor*/) override {}
  [[nodiscard]] Tensor operator()(const Tensor& x) const { return silu(x); }
};

}  // namespace norma::nn
