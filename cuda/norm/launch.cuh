// What the norm kernels are given, and where they are found.
#pragma once

#include "cuda/norm/plan.hpp"
#include "cuda/runtime/launch.cuh"

namespace norma::gpu {

enum class Phase { both, reduce, apply };

template <class Job, class ThePlan>
struct NormLaunch {
  Job job;
  ThePlan plan;
  Phase phase = Phase::both;
  std::uint64_t* mailbox = nullptr;
  // Between the two passes: [row, slice] parts, and what the backward pass makes of each row's.
  void *parts = nullptr, *projections = nullptr;
  const std::uint8_t* padding_bits = nullptr;  // for rows; see pack_padding
  Array dweight = {}, dbias = {};              // the partial gradients
  Fault* fault = nullptr;

  /// The second pass goes backwards, because the end of the first is what the L2 cache still holds.
  NORMA_DEVICE int64_t item(int64_t turn) const { return phase == Phase::apply ? plan.items - 1 - turn : turn; }
};

template <class Job, class ThePlan>
using NormKernel = void (*)(NormLaunch<Job, ThePlan>);

// Each dtype's kernels are compiled in a file of their own.
template <class X>
struct NormKernels {
  static NormKernel<NormForward, RowPlan> find(const NormForward& job, const RowPlan& plan);
  static NormKernel<NormBackward, RowPlan> find(const NormBackward& job, const RowPlan& plan);
  static NormKernel<NormForward, ColumnPlan> find(const NormForward& job, const ColumnPlan& plan);
  static NormKernel<NormBackward, ColumnPlan> find(const NormBackward& job, const ColumnPlan& plan);
};

/// A sample's mask has a bit for each element of a segment, after one spare byte and before another. So the bits
/// of any pack are in two neighbouring bytes, even if it hangs over an end.
NORMA_INLINE int64_t padding_pitch(const RowPlan& plan) { return ceil_div(plan.segment, 8) + 2; }

}  // namespace norma::gpu
