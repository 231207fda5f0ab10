// How a norm whose groups are columns is launched. docs/internals/columns.md draws the words that are used here.
#pragma once

#include "cuda/norm/plan/plan.hpp"

namespace norma::gpu {

// What the column kernels are compiled for.
inline constexpr int kMaxSliceThreads = 512;
/// The threads on an SM, which sets the limit of registers. The backward pass keeps six values for each column.
constexpr int resident_column_threads(bool backward) { return backward ? 512 : 768; }
/// The packs of each input that a thread has on their way while it sweeps.
NORMA_INLINE constexpr int packs_in_flight(bool backward) { return backward ? 4 : 8; }
/// The terms of a sum that a lane loads at once.
inline constexpr int kTermsAtOnce = 4;
/// A column's group is found with a product and this shift, in a slice of at most so many columns.
inline constexpr int kGroupShift = 22, kMaxSliceColumns = 2048;
/// The wide values that a group has in shared memory.
inline constexpr int kValuesPerColumnGroup = 12;

/// Where entry i of a table in shared memory is. The gaps spread the entries of neighbouring threads over the banks.
NORMA_INLINE int skewed(int i) { return i + (i >> 4); }

/// A tile is some neighbouring groups of one sample. Its slices are `bands` of positions, times `chunks` of columns if
/// one group is wider than a slice. The threads run `across` the columns, a pack each, and `down` the positions.
struct ColumnTiling {
  int64_t tiles = 1, bands = 1, chunks = 1;
  int64_t pitch = 1;                           // the columns of x
  int groups = 1, columns = 1, positions = 1;  // of a slice that is not at an end
  int last_groups = 1, last_width = 1, last_positions = 1;
  int across = 1, down = 1;
  /// A position's columns may start and end inside a pack. They start at the same place for all of a thread's
  /// positions.
  bool unaligned = false;
  /// The neighbouring columns that a thread adds up by itself: all of its pack if they need not be told apart, or 1.
  int cell_shift = 0;
  int log_cell_lanes = 0, log_group_lanes = 0;  // of the lanes that add up one of them
  unsigned group_factor = 0;                    // see kGroupShift
  FastDivisor by_tiles, by_chunks, by_across, by_down;
};

/// Each thread's packs pass through a ring of slots in shared memory.
struct ColumnRing {
  int slots = 1;
  int ahead = 1;       // the slots that are filled at the start
  int slot_bytes = 0;  // for one pack of each input, of all threads
  int64_t stride = 0;  // the bytes of x from one of a thread's packs to the next
  int64_t end = 0;     // and all of its bytes
  FastDivisor by_slots;
};

/// Offsets in bytes. A block has the threads' sums, the partials of an exchange, the cells' totals, the terms of each
/// position's gradients, the tables of its groups and its parameters, and the threads' rings.
struct ColumnSharedMemory {
  int pitch = 0;  // of the threads' sums from one row of threads to the next, in sums
  int partials_offset = 0, totals_offset = 0, positions_offset = 0, groups_offset = 0, parameters_offset = 0;
  int ring_offset = 0;
};

/// `group_batches` counts the tiles of all samples, and `packs_per_thread` the positions of a thread.
struct ColumnPlan : Plan {
  ColumnTiling tiling;
  ColumnRing ring;
  ColumnSharedMemory shared_memory;
  unsigned early_blocks = 0;  // so many have L2 fetch their first packs while the kernel before them ends
};

ColumnPlan plan_columns(const Problem& problem);

/// Cuts the columns into tiles or chunks of about `tile_bytes`, for at most `threads`.
ColumnTiling cut_columns(const Norm& norm, int tile_bytes, int threads);
/// A plan with at least so many bands, and no strategy yet.
ColumnPlan cut_positions(const Problem& problem, const ColumnTiling& columns, int64_t bands);
/// Lays out a block's shared memory, with room for so many partials of each group, and as long a ring as fits into
/// `bytes` in all. If the shortest ring does not fit, it takes more.
void lay_out(const Problem& problem, ColumnPlan& plan, int partials, int bytes);

}  // namespace norma::gpu
