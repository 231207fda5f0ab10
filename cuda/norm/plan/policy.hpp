// The numbers that the launch rules read, beside the device's own properties. `norma-bench --tune` finds them. A change
// here changes the speed and the order of sums, and every plan stays valid.
#pragma once

#include <array>
#include <cstdint>

#include "cuda/runtime/device_properties.hpp"

namespace norma::gpu {

/// What follows from the bandwidth of a device's memory.
struct MemoryPolicy {
  /// The loads of this time keep a busy memory fed.
  double latency = 1.3e-6;
  /// An element-wise pass reaches a little more than this percentage of the bandwidth.
  int pace = 90;
  /// Slower memory is not overloaded for long, and some GPUs that share the CPU's report too little bandwidth.
  double min_paced_bandwidth = 1e12;
};

/// Rows in registers.
struct InRegistersPolicy {
  /// The threads of a block that has several rows. A GPU cannot start smaller blocks fast enough.
  int threads = 128;
  /// With more threads than this, too few rows fit an SM, so each thread takes more packs.
  int usual_row_threads = 256;
  /// A row that would leave a quarter of two warps idle takes one.
  int one_warp_packs = 6 * kWarpSize;
  /// With the usual packs, the lanes of a row of this many would read less than a cache line together.
  int short_row_packs = 16;
  /// A longer row with parameters for each channel is faster in shared memory, where more of them fit an SM.
  int channel_row_threads = 256;
  /// A call is spread if it then has at most this many threads for each SM. With up to the second in a row, each has
  /// one pack.
  int spread_threads_per_sm = 512, one_pack_threads = 384;
  /// L2 fetches this many quarters of a wave ahead. A norm that does not centre needs that only if it has few waves.
  int lookahead_quarters = 2, waves_with_lookahead = 16;

  /// A backward pass is one launch if x has at most this size, and a parameter's gradient at most so many packs.
  std::int64_t small_backward_bytes = 4 << 20, small_backward_terms = 1024;
  /// The threads of its blocks, and the most packs that one adds up for a channel.
  int small_backward_threads = 256, small_backward_packs = 16;
};

/// What rows of every kind share.
struct RowPolicy {
  /// Below this size of x, launches take longer than moving it.
  std::int64_t small_bytes = 2 << 20;
  /// A call's scratch stays under this, or under x divided by the second.
  std::int64_t scratch_bytes = 32 << 20, scratch_divisor = 20;
  /// The share of that which partial gradients may take.
  std::int64_t parameter_scratch_bytes = scratch_bytes * 3 / 4;

  // A weight is repeated for each element of its channel if channels are short and enough samples share the copy.
  int short_channel_packs = 2, samples_for_short_channels = 8;
  // In backward, longer channels do so too, if partial gradients for each sample would not fit the scratch.
  int medium_channel_positions = 256, samples_for_medium_channels = 64;

  /// The shared memory of a block that is set aside for reductions and exchanges before its packs are chosen.
  int reserved_shared_bytes = 4 << 10;
};

/// The threads of a block that has a part of a row, and the packs of each.
struct RowSlicePolicy {
  int threads, packs;
};

/// Rows whose blocks each take one slice and end.
struct ShortLivedPolicy {
  // Packs for each thread. A thread's start costs about as much as four, and more if its rows are unaligned. Yet a
  // short block ends sooner, which balances the SMs better, unless all blocks are resident at once.
  int packs = 4, medium_row_packs = 6, one_wave_packs = 12;
  int unaligned_packs = 8, unaligned_16bit_packs = 12;
  int max_packs = 16;
  /// A row that is taken element by element has 1, 2, 16 or 32 lanes, because with 4 or 8, four rows of a warp often
  /// meet in one bank of shared memory. These are the most packs in a row of two lanes, and the fewest lanes beyond it.
  int two_lane_segment = 40, many_lanes = 16;
  // Lengths of a segment, in packs.
  int short_segment = 16, medium_segment = 6 * kWarpSize, long_segment = 256;
  int threads_to_fill_sm = 512;

  // Threads of a block that has whole rows: the most, and the usual ones by the kind of row.
  int threads = 256, max_scalar_threads = 128, short_row_threads = 64, multi_warp_row_threads = 128;
  /// The blocks on an SM that a long row is tried with, in this order. A row that goes element by element is never
  /// alone, because memory would be idle for too long.
  std::array<int, 3> blocks_per_sm = {4, 2, 1};
  /// The shared memory of a thread in the scalar form, with which three quarters of an SM's threads fit.
  int scalar_thread_bytes = 280;

  // A slice waits for the others, so it takes more packs to keep memory busy.
  RowSlicePolicy forward_slices = {128, 16}, layer_norm_slices = {256, 12};
  RowSlicePolicy backward_slices = {256, 8}, by_element_slices = {128, 8};
  int slices_per_sm = 3;
  /// Parameters of this size do not stay in L2 from row to row, and would cost as much to read as a second pass.
  std::int64_t huge_parameter_bytes = 8 << 20;
  RowSlicePolicy huge_parameter_slices = {128, 8};
};

/// Rows whose blocks loop over them.
struct PersistentPolicy {
  int threads_to_fill_sm = 256;
  /// A small call takes smaller blocks if its segments have at most `small_call_segment` packs.
  int small_call_threads = 256, small_call_segment = 512;
  /// The fewest threads of a block that has a slice. It has more unless that wastes more lanes.
  int slice_threads = 128;
  /// Rows that cost few instructions need only this many threads, beside which the next kernel can start.
  int light_threads = 384;
  /// The threads of a block whose rows take two warps in place of three.
  int two_warp_threads = 256;
  /// A thread takes more packs than it can keep if a block then has this many times as much work, for so many steps.
  double min_gain = 1.25;
  int min_steps = 8;
  /// The most rows whose gradients one thread adds up in f32.
  int max_steps = 512;
  /// The steps between a slice's sums and its results, if the ring has room for them.
  int lag = 2;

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
  /// Up to this many short-lived blocks are a cluster, on a GPU that has clusters.
  int max_cluster = 8;
  /// While blocks wait, L2 fetches for those that start this fraction of a wave later. More would not stay there.
  int lookahead_wave_divisor = 3;
};

inline constexpr MemoryPolicy kMemoryPolicy;
inline constexpr RowPolicy kRowPolicy;
inline constexpr ExchangePolicy kExchangePolicy;

}  // namespace norma::gpu
