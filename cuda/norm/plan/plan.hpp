// How a norm is launched: a pure function of the problem and the device's properties. docs/internals/kernels.md draws
// the words that are used here, and `norma-bench --explain` prints a plan.
#pragma once

#include <norma/export.hpp>

#include "core/backend/statistics.hpp"
#include "cuda/norm/plan/limits.hpp"
#include "cuda/primitives/fast_divisor.hpp"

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
  Step step = Step::none;
  int64_t run_length = 0;  // if not 0, each run of so many rows has parameters of its own
  int tensors_moved = 3;   // of those that a backward pass may read and write; this changes no bit
  bool is_mixed = false;   // beside f32 rows, it has a branch or a copy of y's 16-bit dtype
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
  bool force_timeout = false;  // as when the blocks of an exchange are not resident together
  bool before_hopper = false;  // no clusters, as on a GPU before sm_90
  int lag = 0;                 // the stages of a ring between summing and writing
  int slice_bytes = 0;         // of all inputs, in a slice of columns
  int pace = 0;       // the percent of the memory's bandwidth that persistent blocks keep to, or -1 for no limit
  int lookahead = 0;  // in quarters of a wave, or -1 for none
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
};

/// How the blocks of Strategy::multi_block wait for each other.
struct Exchange {
  bool cooperative = false;  // the launch guarantees that they are all resident
  bool in_cluster = false;   // they are a cluster, and write to one another's shared memory
  int max_polls = 0;         // how often a block looks for another's partial sums before it computes them itself
  /// The distance to what a block has L2 fetch meanwhile, or 0. It counts elements for rows, and blocks for columns.
  int64_t lookahead = 0;
};

/// What all launches have. A block works on one slice of each of a batch of neighbouring groups.
struct Plan {
  Strategy strategy = Strategy::single_block;
  int threads = 0, packs_per_thread = 0;
  int64_t group_batches = 0, slices = 1;
  int64_t blocks = 0;
  FastDivisor by_neighbours;  // by the count of what differs between neighbouring blocks; see NormParams::task
  int shared_bytes = 0;
  bool async_copies = true;
  Exchange exchange;
  ParameterPlan parameters;
};

/// The rows that a kernel can take. Much of what a thread does besides arithmetic is for the rarer ones.
enum class Form {
  plain,       // aligned, and in one block; in a forward pass, in its registers
  aligned,     // a whole number of packs
  scalar,      // short and unaligned: one thread takes a row, element by element
  by_element,  // what `any` is in a forward pass with a weight for each element: several lanes do the same
  unaligned,   // in a persistent kernel, and in one block
  any,
};

/// A row is cut into segments that have one weight each, or is one segment if the weight is per element. A segment is
/// cut into chunks, and 1 to 32 lanes reduce one chunk.
struct RowTiling {
  int64_t rows = 0, width = 0, elements = 0;
  int64_t segment_size = 0, segments = 1, chunks_per_segment = 1;
  int chunk_size = 0;  // the elements from one cut to the next; cuts are aligned in memory, unless `by_element`
  int lanes_per_chunk = 0;
  int pack_stride = 0;      // the elements between a thread's packs, in the kernels that have no chunks
  int threads_per_row = 0;  // in one block
  int rows_per_block = 1, rows_per_warp = 1;  // at a time
  int warp_steps = 1;                         // how many such sets of rows a warp tile has
  bool unaligned = false;                     // a segment can start or end inside a pack, or is taken as if it could
  bool scalar = false, by_element = false;
  bool stages_output = false;  // short unaligned chunks collect their results in shared memory, to leave in whole packs
};

/// A block has the scratch of a ThreadGroup, the partial sums of an exchange, and from `staging_offset` on,
/// its warps' areas. An area has each input's warp tile, and the staged output, which may take the place of x. In a
/// persistent block, it has a ring of stages with those tiles.
struct RowSharedMemory {
  int staging_offset = 0;
  int tensor_bytes = 0, results_offset = 0, warp_bytes = 0;
};

/// A forward pass whose threads hold their rows in registers.
struct InRegisters {
  int spread = 0;     // a small call has 2 to this power times as many threads for a row as a large one
  int lookahead = 0;  // the blocks from each to the one whose x it has L2 fetch, or 0
  unsigned sets = 1;  // of parameters; runs of rows take turns with them
  FastDivisor by_threads, by_run, by_sets, by_channel;
};

/// In a persistent kernel, the threads of row r go on to rows r + row_stride, and so on, within a run of rows.
struct Persistent {
  bool enabled = false;
  bool keeps = false;  // x̂ and g stay in registers between a row's sums and its dx
  int64_t run_length = 0, row_stride = 0, rows_in_last_step = 0, step_elements = 0;
  int64_t ring_rows = 0, ring_elements = 0;  // from a row to the next in the same stage
  unsigned runs = 1, batches_per_run = 1;
  int steps = 1;                                      // of the threads that have the most rows
  int slice_size = 0;                                 // in elements
  int lag = 0;                                        // the steps between sending a sum and needing the others'
  int step_nanoseconds = 0;                           // see Pacer
  int stages = 1, stage_bytes = 0, stats_offset = 0;  // of each warp's ring
};

struct RowPlan : Plan {
  RowTiling tiling;
  Step step = Step::none;
  int64_t run_length = 0;  // see Pass
  Form form = Form::any;
  RowSharedMemory shared_memory;
  InRegisters in_registers;
  Persistent persistent;
};

/// All that a planner is given.
struct Problem {
  Norm norm;
  Pass pass;
  DeviceProperties device = {};
  Tuning tuning = {};
};

RowPlan plan_rows(const Problem& problem);
/// Whether the problem's step has a kernel, for its kind of norm and its width.
bool can_fuse_step(const Problem& problem);
/// Whether only the thread that writes an element of dx reads that element of dy.
bool can_overwrite_dy(const Problem& problem);

}  // namespace norma::gpu
