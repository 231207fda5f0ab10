// One pass of one norm, as a device gets it.
#pragma once

#include <array>
#include <norma/activation.hpp>
#include <norma/shape.hpp>
#include <optional>

#include "core/backend/moments.hpp"

namespace norma::backend {

/// What a tensor is to a job. With no residual, `sum` is the input and there is no x. Those before `dweight` have rows.
struct JobRole {
  enum : int { x, residual, branch_scale, sum, gate, scale, shift, cos, sin, y, dy, dsum, dx, dresidual, dgate };
  enum : int { dweight = dgate + 1, dbias, dscale, dshift, dbranch_scale };
  // On a GPU alone. For f32 rows, `rounded` gets y or the input's gradient in 16 bits too, and `branch_sums` the column
  // sums of that gradient in each run. For columns, `addend` is added to y before the activation.
  enum : int { rounded = dbranch_scale + 1, branch_sums, addend };
  static constexpr int kWithRows = dweight, kCount = addend + 1;
};

/// The element-wise steps that models put before and after a norm of rows:
///
/// sum = residual + branch_scale·x
/// z   = rounded(norm(sum, times silu(gate) if that comes first))·weight + bias
/// y   = rotated(activation(z·(scale + scale_offset) + shift), times silu(gate) otherwise)
///
/// The Norm has the dtype that the steps work in. The backward pass finds z again from `sum`, and does not round.
/// On the CPU, each tensor with rows has any dtype and strides. A GPU needs them as core/norm prepares them.
struct RowSteps {
  int rank = 2;
  std::array<int64_t, kMaxRank> sizes = {};  // innermost first, so the width comes first; cos and sin have half of it
  std::array<std::array<int64_t, kMaxRank>, JobRole::kWithRows> strides = {};

  double scale_offset = 0;  // on a GPU alone
  bool gate_first = false;
  std::optional<DType> rounded = {};  // in a forward pass alone
  Activation activation = Activation::none;
  /// So many rows in a run share one row of the scale, of the shift and of the branch's scale.
  int64_t run = 1;
};

/// With a dy, it is a backward pass. With no `sum`, it only reads the moments from the saved statistics.
struct NormJob : Norm {
  explicit NormJob(const Norm& norm) : Norm(norm) {}

  std::array<Array, JobRole::kCount> tensors = {};  // each may be null
  void* stats = nullptr;                            // which the forward pass writes for the backward pass
  bool from_output = false;                         // a backward pass of plain rows has y in the place of `sum`
  bool through_gelu = false;                        // on a GPU, a LayerNorm's dy may be the gradient of gelu(y)
  MomentTargets moments;
  const RowSteps* steps = nullptr;

  bool has(int role) const { return static_cast<bool>(tensors[role]); }
  bool is_backward() const { return has(JobRole::dy); }
  int input() const { return has(JobRole::residual) ? JobRole::x : JobRole::sum; }
  int input_grad() const {
    return has(JobRole::branch_scale) || has(JobRole::dresidual) ? JobRole::dresidual : JobRole::dx;
  }

  // A kernel's arguments are copied at each launch, so it gets only those of its own pass.
  NormForward forward() const {
    const Array &residual = tensors[JobRole::residual], &sum = tensors[JobRole::sum];
    return {*this,         tensors[input()].data,         tensors[JobRole::y].data,     stats,
            residual.data, residual ? sum.data : nullptr, tensors[JobRole::addend].data};
  }
  NormBackward backward() const {
    using R = JobRole;
    const auto& t = tensors;
    return {*this,         t[R::sum].data, from_output,  t[R::dy].data, stats, t[R::dsum].data, t[input_grad()].data,
            t[R::dweight], t[R::dbias],    t[R::dscale], t[R::dshift]};
  }
};

}  // namespace norma::backend
