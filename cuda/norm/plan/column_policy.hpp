// The numbers that the launch rules for columns read. What policy.hpp says holds for them too.
#pragma once

#include <array>

namespace norma::gpu {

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

inline constexpr ColumnPolicy kColumnPolicy;

}  // namespace norma::gpu
