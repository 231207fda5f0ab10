// How a norm whose groups are columns is launched. docs/internals/columns.md draws the words that are used here.
#pragma once

#include "cuda/norm/plan/plan.hpp"

namespace norma::gpu {

// What the column kernels are compiled for.
/// The threads on an SM, which sets the limit of registers, and the most in a block.
constexpr int resident_column_threads(bool backward) { return backward ? 768 : 1024; }
inline constexpr int kMaxSliceThreads = resident_column_threads(true), kMaxSliceColumns = 2048;
/// With a weight for each position, a thread takes this many positions at once, and has two sums for each.
inline constexpr int kPositionBatch = 4;
/// The wide values that a group has in shared memory: its Stats and its DxTerms.
inline constexpr int kValuesPerColumnGroup = 7;
/// A column's group is found with a product and this shift.
inline constexpr int kGroupShift = 22;

/// The neighbouring columns of one thread. Each takes up to eight registers, so 16-bit types have only half a pack.
constexpr int columns_per_thread(int element_bytes) { return element_bytes == 8 ? 2 : 4; }

/// Where entry i of a table in shared memory is. The gaps spread the entries of neighbouring threads over the banks.
NORMA_INLINE int skewed(int i) { return i + (i >> 4); }

/// A tile is some neighbouring groups of one sample. Its slices are `bands` of positions, times `chunks` of columns if
/// one group is wider than a slice. The threads run along the columns in x, and along the positions in y.
struct ColumnTiling {
  int64_t tiles = 1, bands = 1, chunks = 1;
  int groups = 1, columns = 1, positions = 1;  // of a slice that is not at an end
  unsigned group_factor = 0;                   // see kGroupShift
  /// A position's columns may start and end inside a pack. They start at the same place for all of a thread's
  /// positions.
  bool unaligned = false;
  int packs = 1;  // that a position takes in shared memory
  int threads_x = 1, threads_y = 1;
  int threads = kWarpSize;  // those, rounded up
  /// The lanes that add up one column's sums, and one group's.
  int lanes_per_column = 1, lanes_per_group = 1;
  FastDivisor by_tiles, by_chunks, by_packs, by_threads_x;
};

/// Offsets and sizes in bytes. A block has each thread's sums, the partials of an exchange,
/// a total for each column, the tables, and the slices of x and dy.
struct ColumnSharedMemory {
  int pitch = 0;  // of the threads' sums from one y to the next, in sums
  int partials_offset = 0, totals_offset = 0, groups_offset = 0, parameters_offset = 0, padding_offset = 0;
  int staging_offset = 0, tensor_bytes = 0;
};

/// `group_batches` counts the tiles of all samples, and `packs_per_thread` the positions of a thread.
struct ColumnPlan : Plan {
  ColumnTiling tiling;
  ColumnSharedMemory shared_memory;
};

ColumnPlan plan_columns(const Problem& problem);

std::ostream& operator<<(std::ostream& out, const ColumnPlan& plan);

}  // namespace norma::gpu
