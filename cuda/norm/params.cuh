// What the norm kernels are given, and where they are found.
#pragma once

#include "cuda/norm/plan/plan.hpp"
#include "cuda/primitives/launch.cuh"

namespace norma::gpu {

enum class Phase { both, reduce, apply };

/// One block's piece of work.
struct Item {
  unsigned bundle, slice;
};

template <class Job, class ThePlan>
struct NormLaunch {
  Job job;
  ThePlan plan;
  Phase phase = Phase::both;
  /// The kernel before this one belongs to the same call, and has already waited for whatever wrote x and dy.
  bool inputs_ready = false;
  void* parts = nullptr;                        // [group, slice]
  void* projections = nullptr;                  // between two backward passes: what each group's parts came to
  const std::uint16_t* padding_bits = nullptr;  // for rows; see padding_pitch
  Array dweight = {}, dbias = {};               // the partial gradients
  Fault* fault = nullptr;

  /// The slices of an exchange are neighbours, to be resident together. In two passes, the blocks that read the same
  /// parameters are; and the second goes backwards, because the end of the first is what the L2 cache still holds.
  template <class K>
  NORMA_DEVICE Item item(unsigned turn) const {
    const auto bundles = static_cast<unsigned>(plan.bundles);
    const auto slices = static_cast<unsigned>(plan.slices);
    if (!is_sliced<K>()) return {turn, 0};
    if (plan.strategy == Strategy::exchange) return {turn / slices, turn % slices};
    if (phase == Phase::apply) turn = bundles * slices - 1 - turn;
    return {turn % bundles, turn / bundles};
  }

  /// Starts the copies of x and dy as early as they can be.
  template <class Fetch>
  NORMA_DEVICE void start(Fetch fetch) const {
    if (!inputs_ready) wait_for_earlier_kernels();
    fetch();
    if (inputs_ready) wait_for_earlier_kernels();
  }

  // Constants in a kernel for whole rows.
  template <class K>
  NORMA_DEVICE bool is(Phase other) const {
    return (K::kWhole ? Phase::both : phase) == other;
  }
  template <class K>
  NORMA_DEVICE bool is_sliced() const {
    return !K::kWhole && plan.slices > 1;
  }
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

/// Word i of a sample's mask has the bits of positions 8·(i - 1) to 8·(i + 1). The words overlap, so one of them
/// has all the bits of a pack, even of one that hangs over an end.
NORMA_INLINE int64_t padding_pitch(const Norm& norm) { return ceil_div(norm.positions, 8) + 1; }

}  // namespace norma::gpu
