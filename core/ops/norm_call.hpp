// Runs and records a norm whose arguments have been checked.
#pragma once

#include <norma/norms.hpp>

#include "core/tensor/tensor_impl.hpp"

namespace norma::detail {

struct NormCall {
  std::string_view name;  // a literal
  backend::Norm norm;     // its sizes and options; the pointers and dtypes are filled in from the tensors
  Tensor x;
  DType out_dtype;
  Tensor weight = {}, bias = {}, padding_mask = {}, residual = {};
  bool memory_efficient = false;
};

/// `sum` is defined if there is a residual.
[[nodiscard]] AddNormResult run_norm(const NormCall& call);

}  // namespace norma::detail
