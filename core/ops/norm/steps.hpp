// The steps that models put before and after a norm.
#pragma once

#include "core/ops/norm/describe.hpp"

namespace norma::detail {

/// Whether the options ask for more than the kernels do.
bool has_steps(const RowNormOptions& options);
bool has_steps(const GroupNormOptions& options);

[[nodiscard]] AddNormResult row_norm_with_steps(std::string_view op, backend::Centre centre,
                                                const RowNormInputs& inputs, const Shape& normalized_shape,
                                                const RowNormOptions& options);
[[nodiscard]] Tensor group_norm_with_steps(const Tensor& x, int64_t groups, const Tensor& weight, const Tensor& bias,
                                           const GroupNormOptions& options);

/// A row norm whose steps have been checked.
struct StepsCall {
  /// Those that get gradients. The scale has had its 1 added.
  struct Inputs {
    Tensor x, residual, weight, bias, scale, shift, branch_scale, gate;
  };

  NormCall norm;
  int axis;    // the last of those that are normalised
  DType wide;  // that the steps work in
  Inputs inputs;
  Tensor cos, sin;
  bool gate_first, round_before_weight;
  Activation activation;
};

/// Nothing, if the device has no job for these steps.
[[nodiscard]] std::optional<AddNormResult> fused_steps(const StepsCall& call);
[[nodiscard]] AddNormResult composed_steps(const StepsCall& call);

/// A view with the axis `from` at `to`, and the others in their order. -1 is the last axis.
[[nodiscard]] Tensor with_axis_moved(const Tensor& x, int from, int to);
[[nodiscard]] Tensor activated(const Tensor& y, Activation activation);

}  // namespace norma::detail
