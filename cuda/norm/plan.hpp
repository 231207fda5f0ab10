// How a norm is launched: a pure function of the problem and the device's facts. docs/kernels.md has the reasons.
#pragma once

#include "core/backend/statistics.hpp"
#include "cuda/runtime/facts.hpp"

namespace norma::gpu {

using namespace backend;

/// A group is cut into slices, each of which one team of threads holds in shared memory.
enum class Strategy {
  whole,     // one slice
  exchange,  // blocks that are resident together trade their slices' sums, and x is still read once
  two_pass,  // one launch sums the slices, one merges them, and one reads x again
};

/// What the plan depends on, beside the Norm.
struct Pass {
  bool backward = false;
  bool from_output = false;
  bool parameter_grads = false;
  int staged = 1;  // tensors of x's size that are read

  static Pass of(const NormForward& job) { return {.staged = job.residual != nullptr ? 2 : 1}; }
  static Pass of(const NormBackward& job) {
    return {true, job.from_output, job.dweight || job.dbias, job.dsum != nullptr ? 3 : 2};
  }
};

/// Overrides of the plan's choices, with which tests force a path and the benchmark tries candidates.
/// Zero leaves a choice open. A plan stays valid whatever they say.
struct Tuning {
  int packs = 0;    // for each thread
  int threads = 0;  // the most in a block
  int stages = 0;
  int blocks_per_processor = 0;
  int steps = 0;       // rows for each team; negative: as many as keep every block resident
  int tile_bytes = 0;  // the width of a tile of columns
  bool two_pass = false;
  bool plain_copies = false;  // as on a GPU without cp.async
};
/// The calling thread's.
Tuning& tuning();

struct Plan {
  Strategy strategy = Strategy::whole;
  int threads = 0, packs = 0;
  int64_t slices = 1;
  int64_t items = 0;  // pieces of work for one block each; a block takes every `blocks`-th
  int64_t blocks = 0;
  int staging_bytes = 0, shared_bytes = 0;
  bool async_copies = true;
  int64_t mailbox_parts = 0;  // that the blocks of one group trade at a time
  /// The parameters' gradients are first written as [partial_rows, parameter, partial_run].
  int64_t partial_rows = 1, partial_run = 1;
};

inline constexpr int kMaxThreads = 512;

/// The most packs that a thread holds when it keeps `arrays` wide values in registers for each of their elements.
constexpr int packs_in_registers(int arrays, int element_bytes) {
  const int words_per_pack = arrays * (element_bytes == 2 ? 8 : 4);
  return 80 / words_per_pack < 4 ? 80 / words_per_pack : 4;
}

/// Weight and bias, their gradients, and what it takes to undo them.
constexpr int register_arrays(bool backward, bool centred, bool gated, bool from_output) {
  const int parameters = centred ? 2 : 1;
  return backward ? 1 + parameters + (from_output ? parameters : (gated ? 1 : 0)) : parameters;
}

/// Threads of a row kernel that fit on a processor, which sets their limit of registers.
constexpr int resident_row_threads(bool per_element, bool wide_registers) {
  return per_element || wide_registers ? 512 : 1024;
}

/// A row is `segments` runs of `segment` elements, and each run is `pieces` slices. Team t takes one slice of rows
/// t, t + teams, ..., all of which have the same alignment and the same parameters.
struct RowPlan : Plan {
  bool per_element = false;  // the weight changes within a segment; else each segment is one channel
  int team = 0;
  int stages = 1;  // rows in shared memory at a time
  int lag = 0;     // rows between sending a sum and needing the others'
  int64_t segment = 0, pieces = 1;
  int64_t teams = 0;
  int64_t short_steps = 0;    // rows / teams; the first teams take one more
  int64_t step_elements = 0;  // from one of a team's rows to its next
  int64_t elements = 0;
  // A stage holds one row of each tensor and then, in backward, its statistics.
  int tensor_bytes = 0, stats_offset = 0, stage_bytes = 0;
  bool folds = false;  // a block's teams add up their partial gradients
};
RowPlan plan_rows(const Norm& norm, const Pass& pass, const DeviceFacts& facts, const Tuning& tuning);

/// A tile is `tile_groups` neighbouring groups of one sample. Its slices are `bands` of positions, times `pieces`
/// of columns if one group is wider than a block. A block's threads are `height` rows of `lanes`.
struct ColumnPlan : Plan {
  int width = 1;  // of a pack
  int lanes = 0, height = 0;
  int tile_groups = 1;
  int64_t tiles = 1, bands = 1, pieces = 1;
  int pitch = 0;  // of the block's per-column sums in shared memory
  int column_team = 1, group_team = 1;
  int sums_bytes = 0;
};
ColumnPlan plan_columns(const Norm& norm, const Pass& pass, const DeviceFacts& facts, const Tuning& tuning);

}  // namespace norma::gpu
