// The numbers that the launch rules for columns read. They are estimates, which `norma-bench --tune` can check.
#pragma once

namespace norma::gpu {

/// Blocks that take one slice and end. Sizes count all inputs.
struct SlicePolicy {
  /// The bytes that a block should read, and one of its threads.
  int bytes = 32 << 10, thread_bytes = 256;
  int min_threads = 64;
  int min_tile_bytes = 64, max_tile_bytes = 2048;
  /// A larger tile goes to a ring, if it can.
  int max_bytes = 96 << 10;

  // With two passes.
  int two_pass_bytes = 48 << 10, two_pass_tile_bytes = 256, two_pass_threads = 256;
};

/// Persistent blocks.
struct ColumnRingPolicy {
  /// The threads that sum, and as many that write.
  int threads = 320;
  /// The widths of a tile that are tried are this and its halves.
  int tile_bytes = 256, min_tile_bytes = 64;
  /// The size of a stage, and the fewest stages that a large tile may leave.
  int stage_bytes = 36 << 10, min_stages = 3;
  /// A step takes as long as if its stage were larger by this.
  int step_cost_bytes = 4 << 10;
  int min_stage_bytes = 4 << 10;
};

struct ColumnPolicy {
  SlicePolicy slices;
  ColumnRingPolicy ring;
  /// The most terms that a thread adds up in f32.
  int max_thread_positions = 128;
};

inline constexpr ColumnPolicy kColumnPolicy;

}  // namespace norma::gpu
