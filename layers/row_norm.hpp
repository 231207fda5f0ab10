// What LayerNorm and RMSNorm share.
#pragma once

#include <norma/nn/norm_inputs.hpp>

namespace norma::detail {

template <class Config>
RowNormOptions row_norm_options(const Config& config) {
  return {.eps = config.eps,
          .weight_offset = config.weight_offset,
          .out_dtype = config.out_dtype,
          .memory_efficient = config.memory_efficient,
          .gate_first = config.gate_first,
          .activation = config.activation,
          .round_before_weight = config.round_before_weight,
          .dim = config.dim};
}

inline RowNormOptions row_norm_options(RowNormOptions options, const nn::NormInputs& inputs) {
  options.scale = inputs.scale, options.shift = inputs.shift;
  options.gate = inputs.gate, options.branch_scale = inputs.branch_scale;
  options.cos = inputs.cos, options.sin = inputs.sin;
  return options;
}

}  // namespace norma::detail
