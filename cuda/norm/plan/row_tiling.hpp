// The steps that the planners of rows share: segments, chunks, threads, and shared memory.
#pragma once

#include <optional>

#include "cuda/norm/plan/rules.hpp"

namespace norma::gpu {

/// A problem with the choices that come before its planner's.
struct Rows : Problem {
  ParameterPlan parameters;
  RowTiling segments;             // with only the fields of the row and its segments
  int64_t packs_per_segment = 0;  // those that it touches, if it is unaligned

  /// The forward pass of LayerNorm, RMSNorm and L2Norm. The order of its sums must not depend on the count of rows, nor
  /// on where a row starts.
  bool is_batch_invariant() const {
    return !pass.backward && (parameters.per_element || (!pass.has_parameters && !norm.has_mask_or_silu()));
  }
  int64_t packs_per_row() const { return segments.segments * packs_per_segment; }
  bool is_persistent() const { return pass.backward && parameters.per_element; }
  int resident_threads() const {
    return resident_row_threads(element_bytes(norm), norm.has_mask_or_silu() || parameters.per_element);
  }
  bool is_small() const { return bytes() < kRowPolicy.small_bytes; }
  int64_t bytes() const { return segments.elements * element_bytes(norm); }
  /// The packs of each thread, if `threads` threads on each SM shared the tensor.
  int64_t packs_to_fill(int threads) const {
    return norm.rows() * packs_per_row() / (int64_t{device.sm_count} * threads);
  }
};

/// The same rows with a weight for each element, for the kernel that takes any width.
Rows as_unaligned(Rows rows);

/// The segments, with enough lanes for each to have at most about `packs` packs.
RowTiling choose_lanes(const Rows& rows, int packs);
/// Cuts a segment into about `chunks` chunks, of at most `most_packs` for each lane.
RowTiling with_chunks(const Rows& rows, RowTiling tiling, int64_t chunks, int most_packs);
/// Fills a block of about `threads` with rows.
RowTiling with_threads(RowTiling tiling, int threads_per_row, int threads);

/// The threads that hold a whole row with so many packs each: a power of two of a warp's lanes, or whole warps.
int threads_to_hold(const Rows& rows, int packs);
/// The plan of a kernel that has no chunks. A thread's packs are `threads_per_row` packs apart.
RowPlan plan_without_chunks(const Rows& rows, int packs, int threads_per_row, int threads);

int packs_per_thread(const Rows& rows, const RowTiling& tiling);
/// The lanes of all of a row's chunks.
inline int64_t lanes_per_row(const RowTiling& tiling) {
  return tiling.segments * tiling.chunks_per_segment * tiling.lanes_per_chunk;
}
/// The size of the ThreadGroup that has a whole row.
int threads_for_whole_row(const RowTiling& tiling);

/// `wanted` threads in a block, within the tuning and the kernel's limit.
int block_threads(const Rows& rows, int wanted);
/// The packs for each thread that fit `blocks` blocks of `threads` on an SM, if a block holds so many tensors.
int packs_that_fit(const Rows& rows, int tensors, int threads, int blocks);

/// For the count of the parameters, of which each run has its own.
Problem with_runs_as_groups(Problem problem);
bool can_exchange(const Rows& rows, const RowPlan& plan);

/// Nothing, if the rows do not fit.
std::optional<RowPlan> plan_rows_in_registers(const Rows& rows);
RowPlan plan_short_lived_rows(const Rows& rows);
RowPlan plan_persistent_rows(const Rows& rows);

}  // namespace norma::gpu
