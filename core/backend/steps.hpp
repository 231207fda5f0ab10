// A norm of rows, with the element-wise steps that models put before and after it.
#pragma once

#include <norma/norms.hpp>

#include "core/backend/map.hpp"
#include "core/backend/norm.hpp"

namespace norma::backend {

/// sum = residual + branch_scale·x
/// z   = norm(sum, times silu(gate) if that comes first)·weight + bias
/// y   = rotated(activation(z·(scale + scale_offset) + shift), times silu(gate) otherwise)
///
/// The Norm has plain rows, and the dtype that the steps work in. The backward pass finds z again from `sum`.
/// A GPU needs more of the job, as restate.cpp and run.cpp in core/norm prepare it.
struct RowSteps : Norm {
  /// Each has any dtype and strides, and may be absent. With no residual, `sum` is the input and there is no x.
  enum Role { x, residual, branch_scale, sum, gate, scale, shift, cos, sin, y, dy, dsum, dx, dresidual, dgate, roles };
  std::array<Operand, roles> tensors = {};
  int rank = 2;
  std::array<int64_t, kMaxRank> sizes = {};  // innermost first, so the width comes first; cos and sin have half of it

  void* stats = nullptr;    // which the forward pass writes for the backward pass
  double scale_offset = 0;  // on a GPU alone
  bool gate_first = false;
  Activation activation = Activation::none;

  /// So many rows in a run share one row of the scale, of the shift and of the branch's scale.
  int64_t run = 1;
  // Contiguous, and each may be null.
  Array dweight = {}, dbias = {}, dscale = {}, dshift = {}, dbranch_scale = {};

  bool has(Role role) const { return static_cast<bool>(tensors[role].array); }
};

}  // namespace norma::backend
