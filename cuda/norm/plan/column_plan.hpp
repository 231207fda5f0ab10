// How a norm whose groups are columns is launched.
#pragma once

#include "cuda/norm/plan/plan.hpp"

namespace norma::gpu {

/// The packs of a thread in the column kernels, which keep a bit of padding for each in one word.
inline constexpr int kMaxColumnPacks = 32;
/// The values that a group of columns has in shared memory: its statistics and weight, or its DxTerms.
inline constexpr int kValuesPerColumnGroup = 8;

/// A tile is some neighbouring groups of one sample. Its slices are `bands` of positions, times `chunks` of columns if
/// one group is wider than a block. A block's threads run along the columns in x, and along the positions in y.
struct ColumnTiling {
  int pack_size = 1;  // in elements
  int threads_x = 0, threads_y = 0;
  int groups_per_tile = 1;
  int64_t tiles = 1, bands = 1, chunks = 1;
  int64_t stride = 0;  // the elements from one of a thread's packs to the next
  /// The lanes that add up one column's sums, and one group's.
  int lanes_per_column = 1, lanes_per_group = 1;
};

/// A block has the scratch of a ThreadGroup, each thread's sums, a total for each column, some values for each group,
/// and the inputs' packs. The partial sums of an exchange arrive where the threads' own sums were.
struct ColumnSharedMemory {
  int pitch = 0;  // of the threads' sums, from one y to the next
  int totals_offset = 0, values_offset = 0, staging_offset = 0;
  int packs_per_tensor = 0;
};

struct ColumnPlan : Plan {
  ColumnTiling tiling;
  ColumnSharedMemory shared_memory;
};

ColumnPlan plan_columns(const Problem& problem);

std::ostream& operator<<(std::ostream& out, const ColumnPlan& plan);

}  // namespace norma::gpu
