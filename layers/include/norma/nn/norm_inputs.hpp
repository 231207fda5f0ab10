// The tensors of a norm's steps, which change from call to call.
#pragma once

#include <norma/norms.hpp>

namespace norma::nn {

/// What the method `with_inputs` of LayerNorm and RMSNorm takes beside x. RowNormOptions describes each.
struct NormInputs {
  Tensor scale = {}, shift = {};  ///< The modulation of each sample or token.
  Tensor gate = {};               ///< The input of a SiLU gate.
  Tensor branch_scale = {};       ///< The factor of x in its sum with a residual.
  Tensor cos = {}, sin = {};      ///< The angles of a rotary embedding.
};

}  // namespace norma::nn
