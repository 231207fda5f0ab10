// What the norm kernels are given, and where they are found.
#pragma once

#include <variant>

#include "core/backend/fault.hpp"
#include "cuda/norm/plan/plan.hpp"
#include "cuda/norm/rows/tensors.cuh"

namespace norma::gpu {

/// A kernel reduces its slice and applies the result, or does one of the two in each launch of Strategy::two_pass.
enum class Phase { both, reduce, apply };

/// One block's piece of work.
struct BlockTask {
  unsigned group_batch, slice;
};

template <class Job>
inline constexpr bool kIsBackward = std::is_same_v<Job, NormBackward>;

/// The one argument of a norm kernel.
template <class Job, class AnyPlan>
struct NormParams {
  Job job;
  AnyPlan plan;
  Phase phase = Phase::both;
  /// The kernel before this one belongs to the same call, and has already waited for whatever wrote x and dy.
  bool inputs_ready = false;
  void* partials = nullptr;                     // [group, slice]
  void* dx_terms = nullptr;                     // for each group, between two backward passes
  const std::uint16_t* padding_bits = nullptr;  // for rows; see padding_pitch
  Array dweight = {}, dbias = {};               // the partial gradients
  Fault* fault = nullptr;
  std::conditional_t<std::is_same_v<AnyPlan, RowPlan>, RowTensors, std::monostate> tensors = {};

  /// The slices of an exchange are neighbours, to be resident together. In two passes, the blocks that read the same
  /// parameters are; and the second goes backwards, because the end of the first is what the L2 cache still holds.
  template <class Config>
  NORMA_DEVICE BlockTask task(unsigned index) const {
    const auto batches = static_cast<unsigned>(plan.group_batches);
    const auto slices = static_cast<unsigned>(plan.slices);
    if (!is_sliced<Config>()) return {index, 0};
    if (phase == Phase::apply) index = batches * slices - 1 - index;
    const unsigned outer = plan.by_neighbours.quotient_of(index);
    if (plan.strategy == Strategy::multi_block) return {outer, index - outer * slices};
    return {index - outer * batches, outer};
  }

  /// Starts the copies of x and dy as early as they can be.
  template <class StartLoads>
  NORMA_DEVICE void start(StartLoads start_loads) const {
    if (!inputs_ready) wait_for_earlier_kernels();
    start_loads();
    if (inputs_ready) wait_for_earlier_kernels();
  }

  // These two are constants in a kernel whose rows fit one block.
  template <class Config>
  NORMA_DEVICE bool is(Phase other) const {
    return (Config::kSingleBlock ? Phase::both : phase) == other;
  }
  template <class Config>
  NORMA_DEVICE bool is_sliced() const {
    return !Config::kSingleBlock && plan.slices > 1;
  }
};

template <class Job, class AnyPlan>
using NormKernel = void (*)(NormParams<Job, AnyPlan>);

/// These find the row kernel for a plan. cuda/CMakeLists.txt compiles them in a unit for each dtype.
template <class Job, class In, class Out = In>
struct RowKernels {
  static NormKernel<Job, RowPlan> find(const Job& job, const RowPlan& plan);
};
template <class In, class Out = In>
struct PersistentKernels {
  static NormKernel<NormBackward, RowPlan> find(const NormBackward& job, const RowPlan& plan);
};

/// Word i of a sample's mask has the bits of positions 8·(i - 1) to 8·(i + 1). The words overlap, so one of them
/// has all the bits of a pack, even of one that hangs over an end.
NORMA_INLINE int64_t padding_pitch(const Norm& norm) { return ceil_div(norm.positions, 8) + 1; }

}  // namespace norma::gpu
