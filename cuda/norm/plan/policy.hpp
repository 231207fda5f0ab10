// The numbers that the launch rules read. Those of short-lived blocks were tuned on an H100 with `norma-bench --tune`,
// and other GPUs use the same ones. A change here changes the speed and the order of sums, and every plan stays valid.
#pragma once

#include <array>
#include <cstdint>

#include "cuda/runtime/device_properties.hpp"

namespace norma::gpu {

/// What rows of every kind share.
struct RowPolicy {
  /// Below this size of x, launches take longer than moving it.
  std::int64_t small_bytes = 2 << 20;
  /// A call's scratch stays under this, or under a twentieth of x.
  std::int64_t scratch_bytes = 32 << 20;
  /// The share of that which partial gradients may take.
  std::int64_t parameter_scratch_bytes = scratch_bytes * 3 / 4;

  // A weight is repeated for each element of its channel if channels are short and enough samples share the copy.
  int short_channel_packs = 2, samples_for_short_channels = 8;
  // In backward, longer channels do so too, if partial gradients for each sample would not fit the scratch.
  int medium_channel_positions = 256, samples_for_medium_channels = 64;

  /// The shared memory of a block that is set aside for reductions and exchanges before its packs are chosen.
  int reserved_shared_bytes = 4 << 10;
};

/// Rows whose blocks each take one slice and end.
struct ShortLivedPolicy {
  // Packs for each thread. A thread's start costs about as much as four, and more if its rows are unaligned. Yet a
  // short block ends sooner, which balances the SMs better, unless all blocks are resident at once.
  int packs = 4, medium_row_packs = 6, one_wave_packs = 12;
  int unaligned_packs = 8, unaligned_16bit_packs = 12;
  int max_packs = 16;
  // Lengths of a segment, in packs.
  int short_segment = 16, medium_segment = 6 * kWarpSize, long_segment = 256;
  int threads_to_fill_sm = 512;

  // Threads of a block that has whole rows, by the kind of row.
  int threads = 256, multi_warp_row_threads = 128, unaligned_row_threads = 64, max_scalar_threads = 128;
  /// The blocks on an SM that a long row is tried with, in this order.
  std::array<int, 3> blocks_per_sm = {4, 2, 1};
  /// The shared memory of a thread in the scalar form, with which three quarters of an SM's threads fit.
  int scalar_thread_bytes = 280;

  // A slice waits for the others, so it takes more packs to keep memory busy.
  int slice_threads = 256, forward_slice_packs = 12, backward_slice_packs = 8, slices_per_sm = 3;
  /// While blocks wait, L2 fetches for those that start this fraction of a wave later. More would not stay there.
  int lookahead_wave_divisor = 3;
};

/// Rows whose blocks loop over them.
struct PersistentPolicy {
  int threads_to_fill_sm = 256;
  /// A small call takes smaller blocks if its segments have at most `small_call_segment` packs.
  int small_call_threads = 256, small_call_segment = 512;
  /// The threads of a block whose rows take a warp or less, and of one that has a slice.
  int short_row_threads = 256, slice_threads = 256;
  /// The most rows whose gradients one thread adds up in f32.
  int max_steps = 512;
  /// The steps between a slice's sums and its results, if the ring has room for them.
  int lag = 2;
  /// A block may be `lead` steps ahead of the mean. With fewer steps than `min_paced_steps`, it cannot get far.
  int lead = 1, min_paced_steps = 12;

  /// Up to this many counts of waves are tried, for one that leaves at most 1 / `idle_divisor` of the GPU idle.
  int wave_counts = 3, idle_divisor = 8;
  /// A small call with at most this many rows sums the parameters' gradients by column, which saves a launch.
  int max_rows_for_column_sums = 1024;
};

/// The sums of the parameters' gradients.
struct ParameterSumPolicy {
  int threads = 128;
  /// With more rows than this and fewer than `threads_per_sm` parameters for each SM, a block reads one sector of each
  /// row and not a cache line, so that there are more blocks.
  int many_rows = 64, threads_per_sm = 64;
  int narrow_threads_across = 8;
};

/// Blocks that trade their slices' sums.
struct ExchangePolicy {
  /// Past this many, collecting the other blocks' partial sums costs a block more than reading its slice again.
  std::int64_t max_partials = 1024;
  /// How often a block looks for a partial sum before it computes that itself. This takes about a millisecond.
  int max_polls = 1000;
};

struct Policy {
  RowPolicy rows;
  ShortLivedPolicy short_lived;
  PersistentPolicy persistent;
  ParameterSumPolicy parameter_sums;
  ExchangePolicy exchange;
};

inline constexpr Policy kPolicy;

}  // namespace norma::gpu
