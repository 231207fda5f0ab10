// A norm's call, which is checked once and then restated, run and recorded. docs/internals/architecture.md has its
// path.
#pragma once

#include <array>
#include <functional>
#include <norma/norms.hpp>
#include <span>

#include "core/backend/norm.hpp"

namespace norma::detail {

// The package for PyTorch includes this file. It cannot include layout.hpp, whose fmt PyTorch hides with its own.
enum class Layout;

/// What a tensor is to a norm. Those before `padding_mask` get gradients, and no backward pass of a job reads those
/// from `running_mean` on.
struct Role {
  enum : int { x, residual, weight, bias, scale, shift, branch_scale, gate, padding_mask, cos, sin };
  enum : int { running_mean = sin + 1, running_var, counter };
  static constexpr int kDifferentiable = padding_mask, kSaved = running_mean, kCount = counter + 1;
};

/// The steps before and after a norm of rows.
struct Steps {
  int axis;    // the last of those that are normalised
  DType wide;  // that the steps work in
  bool gate_first = false, round_before_weight = false;
  Activation activation = Activation::none;
  double scale_offset = 1;   // is added to the scale
  int64_t run = 1;           // of rows that share each row of the scale, the shift and the branch's scale
  bool is_composed = false;  // it has a step that no kernel has
};

/// A call without its tensors.
struct NormForm {
  std::string_view name;  // a literal
  backend::Norm norm;     // its sizes and options; `restate` sets the dtypes, and `run_norm` the pointers
  DType out_dtype;
  bool memory_efficient = false;
  /// One of the five norms with no step, no ReLU and no scale or shift. On users' buffers, these allocate nothing.
  bool is_plain = true;
  /// Whether its backward job can add a gradient that x has got from elsewhere.
  bool takes_dsum = false;
  /// Whether its jobs may write 16-bit by-products, as those of f32 rows on a GPU do.
  bool may_round = false;
  /// A plain norm has them too, all off, if a GPU reads its strided rows with no copy.
  std::optional<Steps> steps;
  Layout layout = {};      // of the results, by default row-major
  Layout job_layout = {};  // in which x has the sizes of `norm`
  // BatchNorm's.
  bool uses_running_statistics = false;  // in the place of the batch's
  bool adds_last = false;                // its residual joins after the bias, and there is no sum
  double momentum = 0;
};

struct NormCall : NormForm {
  std::array<Tensor, Role::kCount> in;  // by Role; all but x may be undefined
};

/// The tensors of one pass, beside the call's own. They may have any strides.
struct NormPass {
  Tensor y, sum;  // the forward pass allocates those that are undefined
  Tensor stats;   // likewise, unless x is empty or no backward pass can follow
  bool may_have_backward = true;
  /// With dy, it is a backward pass. Its source is what was normalised, x or the sum, or y under memory_efficient. Of
  /// the call, it needs no residual, and x only beside a branch_scale.
  Tensor source, dy, dsum;
  std::array<Tensor, Role::kDifferentiable> grads;  // those that are defined are written
  /// The by-products of y, or of the gradient of x, as JobRole has them. Those that no kernel writes become undefined.
  Tensor rounded, branch_sums;
  /// BatchNorm's residual and ReLU, which a GPU's forward job applies last. They are not a part of what is recorded.
  Tensor addend;
  bool then_relu = false;
  bool through_gelu = false;  // see NormJob
  /// Gives the job so many bytes of scratch, before anything is written. Without it, they come from the allocator.
  std::function<std::span<std::byte>(int64_t bytes)> workspace;
};

/// The call's sizes and dtypes as the kernels take them, for an input of dtype `in`.
NORMA_INTERNAL_API backend::Norm plan_norm(const NormCall& call, DType in);
/// Makes the call one job of its device, or leaves it and returns false. It may fold the parameters into new ones, by
/// recorded operations, but leaves x, the residual and the gate alone.
[[nodiscard]] bool restate(NormCall& call);
/// Runs one pass of a restated call, and records nothing. False, with nothing written, if the device does not fuse the
/// steps or the GELU, or cannot write a result over dy.
[[nodiscard]] bool run_norm(const NormCall& call, NormPass& pass);
/// The forward pass of any call, with its gradient. It returns the pass's y and sum, or new ones if the call is
/// composed.
[[nodiscard]] AddNormResult record_norm(NormCall&& call, NormPass&& pass = {});
/// Either pass of any call, into the tensors that `pass` has. A backward pass reads the call's x only beside a
/// branch_scale, and its residual only in a BatchNorm. Otherwise, any tensors of their shape and dtypes will do.
NORMA_INTERNAL_API void run_unrecorded(NormCall&& call, NormPass&& pass);
NORMA_INTERNAL_API int64_t stats_bytes(const NormCall& call);

/// A call that no job takes, as differentiable operations around a plain norm, which writes `stats` if it is defined.
/// `known_sum` gives the sum its values, for a caller that has lost x and the residual and wants their gradients.
[[nodiscard]] AddNormResult composed_norm(const NormCall& call, const Tensor& stats = {}, const Tensor& known_sum = {});
/// What the kernels compute for a restated call with no steps, whose tensors are all f32 or all f64 and not empty.
/// `dy` is the gradient that the result will get. Where it is zero, padding changes no gradient, whatever it holds.
[[nodiscard]] AddNormResult norm_formula(const NormCall& call, const Tensor& dy);
/// An input for which plain rows have the result y and these statistics. Its rows have no mean, if they were centred.
[[nodiscard]] Tensor rebuilt_norm_input(const NormCall& call, const Tensor& y, const Tensor& stats);

/// Whether the forward pass updates this state of a BatchNorm. The kernel that does so also adds 1 to the call's
/// `counter`, which is one i64 on x's device.
bool updates_state(const NormCall& call, const Tensor& state);
/// A vector along the normalised axis, as a view with x's rank. Any other tensor stays as it is.
[[nodiscard]] Tensor as_factor(const NormCall& call, Tensor given);
/// Brings the scale, the shift and the branch's scale to the steps' dtype, and adds the scale's offset.
void widen_factors(NormCall& call);
/// A view with the axis `from` at `to`, and the others in their order. -1 is the last axis. Undefined stays so.
[[nodiscard]] Tensor with_axis_moved(const Tensor& x, int from, int to);
/// The kernels move 16 bytes at a time, from the start of a tensor or of a row.
inline constexpr int kNormAlignment = 16;
bool is_aligned(const Tensor& tensor);
/// Whether a GPU's job for steps can read or write this view.
bool has_rows_of_packs(const Tensor& tensor);

}  // namespace norma::detail
