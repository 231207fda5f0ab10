// The numbers that the launch rules for columns read, beside the device's own properties. Sizes count all inputs.
#pragma once

namespace norma::gpu {

struct ColumnPolicy {
  /// A tile with few positions is widened until it has this much of each input, up to the second width.
  int short_tile_bytes = 32 << 10, max_tile_bytes = 2048;
  /// Where positions start inside a pack, each has one more to copy, so tiles are this wide.
  int unaligned_tile_bytes = 512;
  /// A slice is as wide as this to have a whole group, and as the second to have whole packs.
  int max_uncut_bytes = 256, max_aligned_bytes = 1024;
  /// A smaller slice is not worth its exchange.
  int min_slice_bytes = 16 << 10;
  /// With several waves, a slice has this share of an SM's shared memory, and two blocks share the SM. So a slice is a
  /// little larger than its ring, and L2 still has the rest for the second sweep.
  double slice_share = 0.56;
  /// The same for three blocks, which the forward pass of a 16-bit type takes if a tile then is a cluster.
  double cluster_slice_share = 0.36;

  /// The partials that a block collects: with ease, and at most. Those of the backward pass are smaller, and all are
  /// easy.
  int few_partials = 600, max_partials = 1100;
  /// One wave beats two passes by what its rings keep, which is 5% if the inputs are so many times as large.
  int one_wave_rings = 4;
  /// Several waves do not beat two passes in SiLU's backward pass, which is then bound by instructions, if each SM
  /// has more bandwidth than this.
  double silu_bandwidth = 30e9;
  /// With at most this much for each SM, fixed costs decide. An SM then has so many threads, and tiles are
  /// narrowed until a cluster can take one.
  int small_bytes_per_sm = 48 << 10, small_threads_per_sm = 256;

  /// A block has a thread for every so many packs, as far as its SM has threads.
  int packs_per_thread = 5, min_threads = 128;
  /// With more blocks than this, an SM is about as fast with one fewer.
  int many_blocks = 4;
  /// A cluster of more than two blocks finds room only if they have at most so many threads.
  int cluster_threads = 256;
};

inline constexpr ColumnPolicy kColumnPolicy;

}  // namespace norma::gpu
