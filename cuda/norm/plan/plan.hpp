// How a norm is launched: a pure function of the problem and the device's properties. docs/internals/kernels.md has the
// reasons.
#pragma once

#include "core/backend/statistics.hpp"
#include "cuda/runtime/device_properties.hpp"

namespace norma::gpu {

using namespace backend;

/// A group is cut into slices, each of which one block holds in shared memory.
enum class Strategy {
  whole,     // one slice
  exchange,  // blocks that are resident together trade their slices' sums, and x is still read once
  two_pass,  // one launch sums the slices, one merges them, and one reads x again
};

/// What the plan depends on, beside the Norm's sizes and options.
struct Pass {
  bool backward = false;
  bool from_output = false;
  bool parameters = false;  // there is a weight or a bias
  int staged = 1;           // tensors of x's size that are read

  static Pass of(const NormForward& job) {
    return {false, false, job.weight || job.bias, job.residual != nullptr ? 2 : 1};
  }
  static Pass of(const NormBackward& job) {
    return {true, job.from_output, job.weight || job.bias, job.dsum != nullptr ? 3 : 2};
  }
};

/// Overrides of the plan's choices, with which tests force a path and the benchmark tries candidates.
/// Zero leaves a choice open. A plan stays valid whatever they say.
struct Tuning {
  int packs = 0;    // for each thread
  int threads = 0;  // the most in a block
  int crew = 0;     // the fewest lanes in one
  int stages = 0;
  int steps = 0;       // rows for each team of a looping kernel
  int tile_bytes = 0;  // the width of a tile of columns
  bool two_pass = false;
  bool plain_copies = false;  // as on a GPU without cp.async
  bool shifts = false;        // shifted copies of the parameters, however small the call
  bool impatient = false;     // as when the blocks of an exchange are not resident together
};
/// The calling thread's.
Tuning& tuning();

inline constexpr int kMaxThreads = 512;  // of the kernels that need 128 registers

/// The gradients of `count` parameters are sums of terms, laid out as [rows, count, run]. The threads of a block
/// that adds them up are [z: rows, y: parameters, x: the run of each].
struct GradientSums {
  static constexpr int kInFlight = 8;  // terms for each thread
  int64_t rows = 1, count = 1, run = 1;
  int x = 1, y = 1, z = 1;
  int shared_bytes = 0;
  int64_t blocks = 0;
};

/// The work is a grid of bundles of groups, times their slices. Shared memory holds the scratch of a ThreadGroup, the
/// parts that an exchange collects, and from `staging_offset` on, the data.
struct Plan {
  Strategy strategy = Strategy::whole;
  int threads = 0, packs = 0;
  int64_t bundles = 0, slices = 1;
  int64_t blocks = 0;
  int staging_offset = 0, shared_bytes = 0;
  bool async_copies = true;
  bool cooperative = false;
  int patience = 0;  // how often a block looks for another's part before it works that out itself

  bool per_element = false;   // the kernel reads the parameters in packs, as it reads x
  bool group_weight = false;  // one weight serves a whole group, so the group's sums are its gradients
  GradientSums sums;
  bool column_sums = false;  // the terms are not partial gradients: more blocks read x and dy column by column
  /// The parameters of ragged rows are copied once for each place in a pack at which a row can start, so that they
  /// too are read in aligned packs. This is the distance between the copies, or 0.
  int64_t shifted_pitch = 0;
};

/// The most packs that a thread of the looping kernel holds. For each element it keeps in registers the weight, the
/// gradients of weight and bias, and what it takes to undo those two or to redo the activation.
constexpr int packs_in_registers(int element_bytes, bool centred, bool gated, bool from_output) {
  const int parameters = centred ? 2 : 1;
  const int arrays = 1 + parameters + (from_output ? parameters : (gated ? 1 : 0));
  const int packs = 80 / (arrays * (element_bytes == 2 ? 8 : 4));
  return packs < 4 ? packs : 4;
}

/// The rows that a kernel can take. Much of what a thread does besides arithmetic is for the rarer ones.
enum class Form {
  plain,    // aligned, and in one block
  aligned,  // a whole number of packs
  scalar,   // short and ragged: one thread takes a row, element by element
  any,
};

/// The threads on a processor of a row kernel with short-lived blocks, which sets its limit of registers.
constexpr int resident_row_threads(int element_bytes, bool ragged_parameters) {
  if (element_bytes == 8) return 512;
  return ragged_parameters ? 768 : 1024;
}

/// A row is `segments` stretches with one weight each, or one stretch if the weight is per element. A segment is
/// `pieces` runs, and a crew of up to 32 lanes takes one run. A team is the crews of one row in one block.
struct RowPlan : Plan {
  int64_t width = 0, elements = 0;
  int64_t segment = 0, segments = 1, pieces = 1;
  int piece = 0;  // elements from one cut to the next; cuts are aligned in memory
  int crew = 0, team = 0, teams = 1;
  int warp_teams = 1;
  int warp_steps = 1;   // how often a warp's teams move on to the rows that follow in its span
  bool ragged = false;  // a segment can start or end inside a pack
  bool scalar = false;
  bool gathers = false;  // short ragged runs collect their results in shared memory, to leave in whole packs

  // Each warp has `stages` stages and then its gathered results. A stage has each tensor, and then statistics.
  int tensor_bytes = 0, stage_bytes = 0, warp_bytes = 0;
  int stages = 1;
  int64_t lookahead = 0;  // elements from a span to the one that it has L2 fetch, or 0

  bool loops = false;  // backward with per-element parameters: team t takes rows t, t + sweep, ...
  int64_t sweep = 0;
  int steps = 1;       // of the teams that have the most
  int lag = 0;         // steps between sending a sum and needing the others'
  bool folds = false;  // a block's teams add up their partial gradients

  Form form() const {
    if (scalar) return Form::scalar;
    if (ragged || !async_copies) return Form::any;
    return slices == 1 ? Form::plain : Form::aligned;
  }
};
RowPlan plan_rows(const Norm& norm, const Pass& pass, const DeviceProperties& properties, const Tuning& tuning);

/// A tile is `tile_groups` neighbouring groups of one sample. Its slices are `bands` of positions, times `pieces`
/// of columns if one group is wider than a block. A block's threads are `height` rows of `lanes`.
struct ColumnPlan : Plan {
  int width = 1;  // of a pack
  int lanes = 0, height = 0;
  int tile_groups = 1;
  int64_t tiles = 1, bands = 1, pieces = 1;
  int64_t stride = 0;    // elements from one of a thread's packs to the next
  int tensor_slots = 0;  // the packs of one tensor in shared memory
  int pitch = 0;         // of the block's per-column sums in shared memory
  int column_team = 1, group_team = 1;
  int totals_offset = 0, values_offset = 0;  // in shared memory: a sum for each column, and a value for each group
};
ColumnPlan plan_columns(const Norm& norm, const Pass& pass, const DeviceProperties& properties, const Tuning& tuning);

}  // namespace norma::gpu
