// How a norm whose groups are columns is launched. docs/internals/columns.md draws the words that are used here.
#pragma once

#include "cuda/norm/plan/plan.hpp"
#include "cuda/primitives/ring_layout.hpp"

namespace norma::gpu {

// What the column kernels are compiled for.
/// The threads of a block with one slice, and of a block with a ring.
inline constexpr int kMaxSliceThreads = 768, kMaxRingThreads = 896;
inline constexpr int kMaxSliceColumns = 2048, kMaxColumnStages = 8;
/// The wide values that a group has in shared memory: its Stats and its DxTerms.
inline constexpr int kValuesPerColumnGroup = 7;
/// A stage is full, summed, ready to be written, or free.
inline constexpr int kBarriersPerStage = 4;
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
};

/// Offsets and sizes in bytes. A block has each thread's sums, a total for each column, the tables of each slice that
/// it works on, and the stages.
struct ColumnSharedMemory {
  int pitch = 0;  // of the threads' sums from one y to the next, in sums
  int totals_offset = 0, tables_offset = 0, tables_bytes = 0;
  /// Within the tables, after the Slice and the values of the groups.
  int parameters_offset = 0, padding_offset = 0;
  /// A stage has a slice of x, one of dy, and in a ring the partial sums of other blocks.
  int tensor_bytes = 0;
};
/// The room for a Slice at the start of its tables.
inline constexpr int kSliceBytes = 64;

/// With Strategy::multi_block, the blocks are persistent. Each has a ring, and takes the same slice of every
/// `tile_stride`-th tile.
struct ColumnRing {
  int tile_stride = 1, steps = 1;
  int ahead = 1;  // the stages whose copies may be in flight
  /// The groups whose partial sums one block merges, and the lanes for each.
  int merged_groups = 1, lanes_per_merge = 1;
};

/// `group_batches` counts the tiles of all samples, and `packs_per_thread` the positions of a thread.
struct ColumnPlan : Plan {
  ColumnTiling tiling;
  ColumnSharedMemory shared_memory;
  RingLayout stages;  // one, if the blocks are short-lived
  ColumnRing ring;
};

ColumnPlan plan_columns(const Problem& problem);

std::ostream& operator<<(std::ostream& out, const ColumnPlan& plan);

}  // namespace norma::gpu
