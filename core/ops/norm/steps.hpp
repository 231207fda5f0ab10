// The steps that models put before and after a norm.
#pragma once

#include "core/backend/steps.hpp"
#include "core/ops/norm/describe.hpp"
#include "core/tensor/layout.hpp"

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
  /// Those that get gradients.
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
  double scale_offset = 1;  // is added to the scale
};

/// Nothing, if the device has no job for these steps.
[[nodiscard]] std::optional<AddNormResult> fused_steps(const StepsCall& call);
[[nodiscard]] AddNormResult composed_steps(const StepsCall& call);

/// The same steps with the scale, the shift and the branch's scale in the wide dtype, and the scale's offset added.
[[nodiscard]] StepsCall with_wide_factors(StepsCall call);
using TensorsByRole = std::vector<std::pair<backend::RowSteps::Role, Tensor>>;
/// Points the job to tensors that broadcast to x's shape, and joins the axes of rows that all of them walk as one.
void point_to_rows(backend::RowSteps& job, const Shape& shape, int norm_axis, const TensorsByRole& tensors);
/// Runs and records the device's job, for factors of which `run` rows share each row, and results in the layout.
[[nodiscard]] std::optional<AddNormResult> run_steps_job(const StepsCall& call, int64_t run, Layout layout);

[[nodiscard]] std::optional<AddNormResult> fused_steps_on_gpu(StepsCall call, int64_t run);
/// Whether a GPU's job can read or write this view.
bool has_rows_of_packs(const Tensor& tensor);
/// Whether x is strided, and a GPU's job reads it with no copy.
bool is_read_as_view(const RowNormInputs& inputs, const Shape& normalized_shape, const RowNormOptions& options);
/// As `aligned`, but it is enough that each row is so.
[[nodiscard]] Tensor rows_for_gpu(const Tensor& tensor, DType dtype);

/// A view with the axis `from` at `to`, and the others in their order. -1 is the last axis.
[[nodiscard]] Tensor with_axis_moved(const Tensor& x, int from, int to);
[[nodiscard]] Tensor activated(const Tensor& y, Activation activation);

}  // namespace norma::detail
