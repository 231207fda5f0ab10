// How a norm is launched: a pure function of the problem and the device's properties. docs/internals/kernels.md draws
// the words that are used here, and `norma-bench --explain` prints a plan.
#pragma once

#include <iosfwd>
#include <norma/export.hpp>

#include "core/backend/statistics.hpp"
#include "cuda/norm/plan/limits.hpp"

namespace norma::gpu {

using namespace backend;

/// A group is cut into slices, each of which one block holds in shared memory.
enum class Strategy {
  single_block,  // one slice
  multi_block,   // blocks that are resident together exchange their slices' sums, and x is still read once
  two_pass,      // one launch sums the slices, one merges them, and one reads x again
};

/// What the plan depends on, beside the Norm's sizes and options.
struct Pass {
  bool backward = false;
  Saves saves = Saves::input;
  bool has_parameters = false;  // a weight or a bias
  int input_count = 1;          // the tensors of x's size that are read

  static Pass of(const NormForward& job) {
    return {.has_parameters = job.weight || job.bias, .input_count = job.residual != nullptr ? 2 : 1};
  }
  static Pass of(const NormBackward& job) {
    return {.backward = true,
            .saves = job.from_output ? Saves::output : Saves::input,
            .has_parameters = job.weight || job.bias,
            .input_count = job.dsum != nullptr ? 3 : 2};
  }
};

/// Overrides of the plan's choices, with which tests force a path and the benchmark tries candidates.
/// Zero leaves a choice open. A plan stays valid whatever they say.
struct Tuning {
  int packs = 0;            // for each thread
  int threads = 0;          // the most in a block
  int lanes_per_chunk = 0;  // the fewest
  int stages = 0;
  int steps = 0;       // the rows that each thread of a persistent kernel works on
  int tile_bytes = 0;  // the width of a tile of columns
  bool two_pass = false;
  bool plain_copies = false;   // as on a GPU without cp.async
  bool shifts = false;         // shifted copies of the parameters, however small the call
  bool force_timeout = false;  // as when the blocks of an exchange are not resident together
};
/// The overrides of the calling thread's norms. Only a build with CUDA has them.
NORMA_INTERNAL_API Tuning& tuning();

/// The gradients of `count` parameters are sums of terms, which are laid out as [rows, count, inner]. The threads of a
/// block that adds them up are [z: rows, y: parameters, x: inner].
struct ParameterSums {
  static constexpr int kInFlight = 8;  // terms for each thread
  int64_t rows = 1, count = 1, inner = 1;
  int x = 1, y = 1, z = 1;
  int shared_bytes = 0;
  int64_t blocks = 0;
};

/// How a kernel reads the weight and the bias, and how their gradients are added up.
struct ParameterPlan {
  bool per_element = false;  // it reads them in packs, as it reads x
  bool per_group = false;    // one weight serves a whole group, so the group's sums are its gradients
  ParameterSums sums;
  bool sums_by_column = false;  // the terms are not partial gradients: more blocks read x and dy column by column
  /// The parameters of unaligned rows are copied once for each place in a pack at which a row can start, so that they
  /// too are read in aligned packs. This is the distance between the copies, or 0.
  int64_t shifted_pitch = 0;
};

/// How the blocks of Strategy::multi_block wait for each other.
struct Exchange {
  bool cooperative = false;  // the launch guarantees that they are all resident
  int max_polls = 0;         // how often a block looks for another's partial sums before it computes them itself
  int64_t lookahead = 0;     // the elements from a warp tile to the one that it has L2 fetch meanwhile, or 0
};

/// What all launches have. A block works on one slice of each of a batch of neighbouring groups.
struct Plan {
  Strategy strategy = Strategy::single_block;
  int threads = 0, packs_per_thread = 0;
  int64_t group_batches = 0, slices = 1;
  int64_t blocks = 0;
  int shared_bytes = 0;
  bool async_copies = true;
  Exchange exchange;
  ParameterPlan parameters;
};

/// The rows that a kernel can take. Much of what a thread does besides arithmetic is for the rarer ones.
enum class Form {
  plain,    // aligned, and in one block
  aligned,  // a whole number of packs
  scalar,   // short and unaligned: one thread takes a row, element by element
  any,
};

/// A row is cut into segments that have one weight each, or is one segment if the weight is per element. A segment is
/// cut into chunks, and 1 to 32 lanes reduce one chunk.
struct RowTiling {
  int64_t width = 0, elements = 0;  // of a row, and of x
  int64_t segment_size = 0, segments = 1, chunks_per_segment = 1;
  int chunk_size = 0;  // the elements from one cut to the next; cuts are aligned in memory
  int lanes_per_chunk = 0;
  int threads_per_row = 0;                    // in one block
  int rows_per_block = 1, rows_per_warp = 1;  // at a time
  int warp_steps = 1;                         // how many such sets of rows a warp tile has
  bool unaligned = false;                     // a segment can start or end inside a pack
  bool scalar = false;
  bool stages_output = false;  // short unaligned chunks collect their results in shared memory, to leave in whole packs
};

/// A block has the scratch of a ThreadGroup, the partial sums of an exchange, and from `staging_offset` on, its warps'
/// areas. An area is `stages` stages and then the staged output. A stage has each input's warp tile, and in a
/// persistent kernel the rows' statistics.
struct RowSharedMemory {
  int staging_offset = 0;
  int tensor_bytes = 0, stage_bytes = 0, warp_bytes = 0;
  int stages = 1;
};

/// In the backward pass with per-element parameters, the threads of row r go on to rows r + row_stride, and so on.
struct Persistent {
  bool enabled = false;
  int64_t row_stride = 0;      // all rows, if it is not enabled
  int steps = 1;               // of the threads that have the most rows
  int lag = 0;                 // the steps between sending a sum and needing the others'
  bool sums_in_block = false;  // a block adds up the partial gradients of its rows before it writes them
};

struct RowPlan : Plan {
  RowTiling tiling;
  RowSharedMemory shared_memory;
  Persistent persistent;

  Form form() const {
    if (tiling.scalar) return Form::scalar;
    if (tiling.unaligned || !async_copies) return Form::any;
    return slices == 1 ? Form::plain : Form::aligned;
  }
};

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

/// All that a planner is given.
struct Problem {
  Norm norm;
  Pass pass;
  DeviceProperties device = {};
  Tuning tuning = {};
};

RowPlan plan_rows(const Problem& problem);
ColumnPlan plan_columns(const Problem& problem);

/// Each prints a few indented lines, with the names of the fields.
std::ostream& operator<<(std::ostream& out, const RowPlan& plan);
std::ostream& operator<<(std::ostream& out, const ColumnPlan& plan);

}  // namespace norma::gpu
