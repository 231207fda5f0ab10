// A GPU's kernels take rows that lie along the last axis in whole packs, and one weight and bias for each run of rows.
#include <norma/create.hpp>
#include <norma/ops.hpp>

#include "core/ops/norm/steps.hpp"
#include "core/tensor/layout.hpp"

namespace norma::detail {
namespace {

constexpr int kPackBytes = 16, kMostStridedAxes = 4;

bool starts_at_pack(const Tensor& tensor) {
  return reinterpret_cast<std::uintptr_t>(array_of(tensor).data) % kPackBytes == 0;
}

/// norm(x)·weight + bias, then ·scale + shift, is norm(x)·(weight·scale) + (bias·scale + shift).
void fold_parameters(StepsCall& call) {
  auto& [x, residual, weight, bias, scale, shift, branch_scale, gate] = call.inputs;
  const Tensor factor = scale.defined() ? scale : (shift.defined() ? shift : branch_scale);
  if (!factor.defined() || (!weight.defined() && !bias.defined())) return;
  call = with_wide_factors(call);
  if (!scale.defined()) scale = ones(factor.shape(), {call.wide, x.device()});
  if (bias.defined()) shift = shift.defined() ? bias.to(call.wide) * scale + shift : bias.to(call.wide) * scale;
  if (weight.defined()) scale = (weight.to(call.wide) + call.norm.norm.weight_offset) * scale;
  weight = bias = {};
}

}  // namespace

bool has_rows_of_packs(const Tensor& tensor) {
  const int rank = tensor.rank(), in_pack = kPackBytes / size_of(tensor.dtype());
  const Strides& strides = tensor.impl().strides;
  if (rank < 2 || rank > kMostStridedAxes || strides[rank - 1] != 1 || tensor.size(-1) % in_pack != 0) return false;
  for (int axis = 0; axis < rank - 1; ++axis) {
    if (tensor.size(axis) > 1 && strides[axis] % in_pack != 0) return false;
  }
  return starts_at_pack(tensor) && tensor.numel() / tensor.size(-1) <= std::numeric_limits<int>::max();
}

Tensor rows_for_gpu(const Tensor& tensor, DType dtype) {
  return tensor.defined() && tensor.dtype() == dtype && has_rows_of_packs(tensor) ? tensor : aligned(tensor, dtype);
}

bool is_read_as_view(const RowNormInputs& inputs, const Shape& normalized_shape, const RowNormOptions& options) {
  const Tensor& x = inputs.x;
  return x.defined() && x.device().is_cuda() && !x.is_contiguous() && is_floating(x.dtype()) && x.numel() > 0 &&
         has_rows_of_packs(x) && layout_of(x) == Layout::row_major && normalized_shape == Shape(x.size(-1)) &&
         !inputs.residual.defined() && !options.memory_efficient && options.out_dtype.value_or(x.dtype()) == x.dtype();
}

std::optional<AddNormResult> fused_steps_on_gpu(StepsCall call, int64_t run) {
  auto& [x, residual, weight, bias, scale, shift, branch_scale, gate] = call.inputs;
  const Layout layout = layout_of(x);
  const int axis = std::exchange(call.axis, x.rank() - 1);
  for (Tensor* tensor : {&x, &residual, &scale, &shift, &branch_scale, &gate}) {
    if (tensor->defined()) *tensor = with_axis_moved(*tensor, axis, -1);
  }
  fold_parameters(call);
  call.cos = aligned(call.cos, DType::f32);
  call.sin = aligned(call.sin, DType::f32);
  std::optional<AddNormResult> result = run_steps_job(call, run, Layout::row_major);
  if (!result) return {};
  for (Tensor* tensor : {&result->out, &result->sum}) {
    if (!tensor->defined()) continue;
    const Tensor moved = with_axis_moved(*tensor, -1, axis);
    *tensor = layout == Layout::channels_last ? moved.channels_last() : moved.contiguous();
  }
  return result;
}

}  // namespace norma::detail
