// Runs and records a norm whose arguments have been checked.
#pragma once

#include <norma/norms.hpp>

#include "core/tensor/fingerprint.hpp"

namespace norma::detail {

struct NormCall {
  std::string_view name;  // a literal
  backend::Norm norm;     // its sizes and options; the pointers and dtypes are filled in from the tensors
  Tensor x;
  DType out_dtype;
  Tensor weight = {}, bias = {}, padding_mask = {}, residual = {};
  bool memory_efficient = false;
  Tensor sample_scale = {}, sample_shift = {};  // only if the planned norm has channels_last
};

/// The kernels move 16 bytes at a time, from the start of a tensor. This is `tensor` itself if it has the dtype, is
/// contiguous and starts at a multiple of 16 bytes, and else such a copy.
[[nodiscard]] Tensor aligned(const Tensor& tensor, DType dtype);

/// The call's sizes and dtypes as the kernels take them, for an input of dtype `in`.
NORMA_INTERNAL_API backend::Norm plan_norm(const NormCall& call, DType in);
/// Completes a planned norm with its contiguous parameters and mask.
void point_to(backend::Norm& norm, const Tensor& weight, const Tensor& bias, const Tensor& mask);

/// `note_work` for a result of this call.
template <class... More>
void note_norm(const Tensor& result, const NormCall& call, const More&... more) {
  const backend::Norm& n = call.norm;
  note_work(result.impl(), call.x, call.weight, call.bias, call.padding_mask, call.residual, call.sample_scale,
            call.sample_shift, n.samples, n.groups, n.channels, n.channels_last, n.centred, n.divisor, n.eps,
            n.weight_offset, n.zero_padding, n.silu, n.relu, more...);
}

/// `sum` is defined if there is a residual. A centred norm also writes `moments`, unless x is empty.
[[nodiscard]] AddNormResult run_norm(const NormCall& call, const backend::MomentTargets& moments = {});

}  // namespace norma::detail
