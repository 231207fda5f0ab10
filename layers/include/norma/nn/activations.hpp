#pragma once

#include <norma/nn/module.hpp>
#include <norma/ops.hpp>

namespace norma::nn {

struct ReLU : Module {
  void visit(Visitor& /*visitor*/) override {}
  [[nodiscard]] Tensor operator()(const Tensor& x) const { return relu(x); }
};

struct GELU : Module {
  void visit(Visitor& /*visitor*/) override {}
  [[nodiscard]] Tensor operator()(const Tensor& x) const { return gelu(x); }
};

struct SiLU : Module {
  void visit(Visitor& /*visitor*/) override {}
  [[nodiscard]] Tensor operator()(const Tensor& x) const { return silu(x); }
};

}  // namespace norma::nn
