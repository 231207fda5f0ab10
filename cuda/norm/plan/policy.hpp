// The numbers that the launch rules read. They were tuned on an H100 with `norma-bench --tune`, and other GPUs use the
// same ones. A change here changes the speed and the order of sums, and every plan stays valid.
#pragma once

#include <array>
#include <cstdint>

#include "cuda/runtime/device_properties.hpp"

namespace norma::gpu {

/// What rows of every kind share.
struct RowPolicy {
  /// Below this size of x, launches take longer than moving it.
  std::int64_t small_bytes = 2 << 20;
  /// A call's scratch stays under this, or under the size of x divided by `scratch_divisor`.
  std::int64_t scratch_bytes = 32 << 20;
  int scratch_divisor = 20;
  /// The share of that which partial gradients or copies of the parameters may take.
  std::int64_t parameter_scratch_bytes = scratch_bytes * 3 / 4;

  // A weight is repeated for each element of its channel if channels are short and enough samples share the copy.
  int short_channel_packs = 2, samples_for_short_channels = 8;
  // In backward, longer channels do so too, if partial gradients for each sample would not fit the scratch.
  int medium_channel_positions = 256, samples_for_medium_channels = 64;
  /// The samples that pay for a copy of the parameters at each alignment.
  int samples_for_shifted_parameters = 32;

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
  /// Parameters of this size do not stay in L2 from row to row, and would cost as much to read as a second pass.
  std::int64_t huge_parameter_bytes = 8 << 20;
  int huge_parameter_threads = 128, huge_parameter_packs = 8;
  /// While blocks wait, L2 fetches for those that start this fraction of a wave later. More would not stay there.
  int lookahead_wave_divisor = 3;
};

/// The backward pass whose blocks loop over rows.
struct PersistentPolicy {
  int threads_to_fill_sm = 256;
  /// A small call takes smaller blocks if its segments have at most `small_call_segment` packs.
  int small_call_threads = 256, small_call_segment = 512;
  /// The threads of a block whose rows are aligned and take a warp or less.
  int short_row_threads = 256;
  int centred_slice_threads = 128, uncentred_slice_threads = 256;
  /// The most rows whose gradients one thread adds up in f32.
  int max_steps = 512;
  /// The loads in flight on each SM that hide the memory's latency.
  int bytes_in_flight = 32 << 10;

  /// Up to this many counts of waves are tried, for one that leaves at most 1 / `idle_divisor` of the GPU idle.
  int wave_counts = 3, idle_divisor = 8;
  // The GPU balances blocks that come in several waves. For short rows that are at least `min_width_for_waves` wide and
  // would take `min_steps_for_waves` steps in one wave, that is worth more partial gradients.
  int min_width_for_waves = 64, min_steps_for_waves = 48, steps_in_waves = 16;
  /// A small call with at most this many rows sums the parameters' gradients by column, which saves a launch.
  int max_rows_for_column_sums = 1024;
};

/// Groups that are columns.
struct ColumnPolicy {
  /// The packs of all inputs that a thread should read. Its sums cost as much as several.
  int packs = 16;
  /// A thread of a small block may have 1 / `extra_packs_divisor` more than that.
  int extra_packs_divisor = 4;
  /// The fewest packs for each thread, when a small tensor is spread over the SMs.
  int min_packs = 4;
  // Sizes of a block. Small ones overlap best.
  std::array<int, 2> small_threads = {64, 128};
  int threads = 256, tall_slice_threads = 128;
  /// A GPU that gives a block no more shared memory than this has no blocks above `threads`.
  int little_shared_bytes = 64 << 10;
  int min_shared_bytes_per_block = 32 << 10;

  // Widths of a tile.
  int min_tile_bytes = 64, max_tile_bytes = 2048, min_chunk_bytes = 256;
  int max_threads_x = 128;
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
  ColumnPolicy columns;
  ParameterSumPolicy parameter_sums;
  ExchangePolicy exchange;
};

inline constexpr Policy kPolicy;

}  // namespace norma::gpu
