// The numbers that the launch rules for columns read. They were tuned on an H100, and other GPUs use the same ones.
#pragma once

namespace norma::gpu {

/// Blocks that take a whole tile. Sizes count all inputs.
struct WholeTilePolicy {
  /// The bytes that a block should read, and one of its threads.
  int bytes = 32 << 10, thread_bytes = 256;
  int min_threads = 64, max_threads = 256;
  int min_tile_bytes = 64, max_tile_bytes = 2048;
  /// A larger tile is cut into slices, if their blocks can exchange their sums.
  int max_bytes = 68 << 10;
};

/// Blocks that take a slice of a tile.
struct SlicePolicy {
  int tile_bytes, threads, bytes;
};

struct ColumnPolicy {
  WholeTilePolicy whole_tiles;
  SlicePolicy exchange = {64, 256, 64 << 10}, two_pass = {128, 256, 64 << 10};
  /// A smaller slice of an exchange has half the threads, since the registers would else keep shared memory unused.
  int small_slice_bytes = 42 << 10;
  /// A slice is as wide as a cache line if its tile then has at most so many bands.
  int few_bands = 4;
  /// Where positions start inside a pack, each has one more to copy, so slices are at least this wide.
  int unaligned_tile_bytes = 256;
  /// A slice is as wide as this to have a whole group, and as the second to have whole packs.
  int max_uncut_bytes = 256, max_aligned_bytes = 1024;
  /// The most terms that a thread adds up in f32.
  int max_thread_positions = 128;
};

inline constexpr ColumnPolicy kColumnPolicy;

}  // namespace norma::gpu
