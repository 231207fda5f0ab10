// The tuned numbers of softmax, transposing copies and indexing. They were chosen for an H100, and other GPUs
// use the same ones. A change here changes the speed and the order of sums, and every launch stays valid.
#pragma once

#include <cstdint>

namespace norma::gpu {

struct SoftmaxPolicy {
  /// A row of at most this many elements has a thread for each, and no packs.
  int short_row = 32;
  /// The packs of each input for a thread, and fewer until each SM has `threads_to_fill_sm` threads.
  int packs = 4, threads_to_fill_sm = 512;
  /// The threads of a block with several rows, and the fewest for a row that is not whole packs.
  int block_threads = 128, min_unaligned_threads = 8;
  /// A longer row has this many threads in a block, and more only if each would hold over `most_packs` of all inputs.
  int threads = 256, most_packs = 12;
  /// The threads of a row from which its packs start at a cache line.
  int threads_for_whole_lines = 64;
  /// A cluster grows until a block holds at most this, which lets an SM have two blocks.
  int slice_bytes = 104 << 10;
  /// It also grows until each SM has this many blocks, while their threads have `packs` each.
  int blocks_to_fill_sm = 4;
  /// The mean loss of this many logits is one block's work, which saves a launch.
  int logits_of_one_block = 8192, one_block_threads = 512;
  /// The blocks whose losses a second launch adds up.
  int most_partial_losses = 1 << 13;
};

struct TransposePolicy {
  int tile_elements = 8192, threads = 256;
  /// A tile's side along the shorter axis. Up to `whole_side`, an axis that is not whole packs is taken whole.
  int side = 64, whole_side = 256;
  /// The side along a longer such axis of the result, whose runs each begin and end with a part of a sector.
  int odd_result_side = 128;
  /// The loads that a thread has in flight.
  int packs = 4, single_elements = 8, single_bytes_in_column = 32;
  /// Smaller copies, and those with smaller tiles, go element by element.
  int min_elements = 1 << 16, min_tile_elements = 1024;
};

struct IndexPolicy {
  /// The loads that a thread has in flight in a gather, and the most threads of a row.
  int gather_packs = 4, gather_threads = 256;
  /// The sorted rows that one thread adds up.
  int chunk = 32;
  /// One launch sorts this many indices by counting.
  int most_counted = 4096, counting_threads = 1024;
};

inline constexpr SoftmaxPolicy kSoftmaxPolicy;
inline constexpr TransposePolicy kTransposePolicy;
inline constexpr IndexPolicy kIndexPolicy;

}  // namespace norma::gpu
