// The choice among the strategies for groups that are columns.
#include <optional>

#include "cuda/norm/plan/column_policy.hpp"
#include "cuda/norm/plan/column_tiling.hpp"
#include "cuda/norm/plan/ring.hpp"
#include "cuda/norm/plan/rules.hpp"

namespace norma::gpu {
namespace {

constexpr const ColumnPolicy& policy = kColumnPolicy;

/// The threads that a tuning allows. The fewest still give each place in a pack at which columns can start a row.
int threads_within(const Tuning& tuning, int64_t usual, int most) {
  return std::clamp(round_up(tuned_or(tuning.threads, std::min<int64_t>(usual, most)), kWarpSize), 2 * kWarpSize, most);
}

/// The fewest bands with which a slice has at most `bytes`, unless one position has more.
int64_t fewest_bands(const Problem& problem, const ColumnTiling& tiling, int bytes) {
  const int for_thread =
      std::min(tuned_or(problem.tuning.packs, policy.max_thread_positions), policy.max_thread_positions);
  const int positions = std::clamp(bytes / position_bytes(problem, tiling), 1, for_thread * tiling.threads_y);
  return ceil_div(problem.norm.positions, positions);
}

bool fits(const Problem& problem, const ColumnPlan& plan) {
  return plan.shared_bytes <= problem.device.shared_per_block;
}

ColumnPlan short_lived(const Problem& problem, const ColumnTiling& tiling, int64_t bands) {
  ColumnPlan plan = lay_out(problem, tiling, bands, 0);
  plan.strategy = plan.slices == 1 ? Strategy::single_block : Strategy::two_pass;
  plan.threads = tiling.threads;
  plan.blocks = plan.group_batches * plan.slices;
  return plan;
}

/// A block for each tile, if a tile has at most `most_bytes`.
std::optional<ColumnPlan> plan_whole_tiles(const Problem& problem, int most_bytes) {
  const SlicePolicy& slices = policy.slices;
  const int64_t column_bytes = problem.norm.positions * problem.pass.input_count;
  const int64_t group_bytes = std::min<int64_t>(problem.norm.channels * element_bytes(problem.norm), most_bytes);
  const int width =
      pow2_floor(std::clamp<int64_t>(slices.bytes / column_bytes, slices.min_tile_bytes, slices.max_tile_bytes));
  const int tile_bytes = tuned_or(problem.tuning.tile_bytes, std::max<int64_t>(width, group_bytes));
  const int64_t wanted =
      std::max<int64_t>({slices.min_threads, tile_bytes * column_bytes / slices.thread_bytes,
                         tile_bytes / element_bytes(problem.norm) / columns_per_thread(element_bytes(problem.norm))});
  const ColumnTiling tiling =
      cut_columns(problem.norm, tile_bytes, threads_within(problem.tuning, wanted, kMaxSliceThreads));
  if (tiling.chunks > 1 || fewest_bands(problem, tiling, most_bytes) > 1) return {};
  const ColumnPlan plan = short_lived(problem, tiling, 1);
  return fits(problem, plan) ? std::optional(plan) : std::nullopt;
}

ColumnPlan plan_two_passes(const Problem& problem) {
  const SlicePolicy& slices = policy.slices;
  const int64_t column_bytes = problem.norm.positions * problem.pass.input_count;
  int tile_bytes = tuned_or(problem.tuning.tile_bytes,
                            std::max<int64_t>(slices.two_pass_tile_bytes, slices.two_pass_bytes / column_bytes));
  int threads = threads_within(problem.tuning, slices.two_pass_threads, kMaxSliceThreads);
  int bytes =
      problem.tuning.stage_bytes != 0 ? problem.tuning.stage_bytes * problem.pass.input_count : slices.two_pass_bytes;
  for (bytes = std::min(bytes, problem.device.shared_per_block);; bytes /= 2) {
    const ColumnTiling tiling = cut_columns(problem.norm, tile_bytes, threads);
    const ColumnPlan plan = short_lived(problem, tiling, fewest_bands(problem, tiling, bytes));
    if (fits(problem, plan)) return plan;
    threads = std::max(2 * kWarpSize, threads / (2 * kWarpSize) * kWarpSize);
  }
}

/// The slices of a tile go to as many blocks, and the GPU works on as many tiles at once as it then has blocks for.
/// This finds the count of bands with which a block has the least to do in all its steps. It is 0 if there is none.
int64_t ring_bands(const Problem& problem, const ColumnTiling& tiling, int blocks, int stage_bytes) {
  const int64_t tiles = problem.norm.samples * tiling.tiles, fewest = fewest_bands(problem, tiling, stage_bytes);
  int64_t best = 0, least = 0;
  for (int64_t bands = fewest; bands * tiling.chunks <= blocks && bands <= problem.norm.positions; ++bands) {
    const int64_t bytes = ceil_div(problem.norm.positions, bands) * position_bytes(problem, tiling);
    if (best != 0 && bytes < policy.ring.min_stage_bytes) break;
    const int64_t cost = ceil_div(tiles, blocks / (bands * tiling.chunks)) * (bytes + policy.ring.step_cost_bytes);
    if (best == 0 || cost < least) best = bands, least = cost;
  }
  return best;
}

std::optional<ColumnPlan> plan_ring(const Problem& problem, int tile_bytes, int stage_bytes, int fewest_stages) {
  const auto& [norm, pass, device, tuning] = problem;
  const int threads = threads_within(tuning, policy.ring.threads, kMaxRingThreads / 2 - kWarpSize);
  const ColumnTiling tiling = cut_columns(norm, tile_bytes, threads);
  const int blocks = std::min(tuned_or(tuning.blocks, device.sm_count), device.sm_count);
  const int64_t bands = ring_bands(problem, tiling, blocks, std::min(stage_bytes, device.shared_per_block));
  if (bands == 0) return {};

  ColumnPlan plan = lay_out(problem, tiling, bands, 1);
  const int64_t tile_stride = std::min(plan.group_batches, blocks / plan.slices),
                steps = ceil_div(plan.group_batches, tile_stride);
  int stages = std::min({tuned_or(tuning.stages, kMaxColumnStages), kMaxColumnStages,
                         (kMaxRingThreads - 2 * tiling.threads) / kWarpSize});
  stages = static_cast<int>(std::min<int64_t>(stages, steps));
  fewest_stages = std::min(fewest_stages, stages);
  while (!fits(problem, plan = lay_out(problem, tiling, bands, stages))) {
    if (--stages < fewest_stages) return {};
  }
  plan.strategy = Strategy::multi_block;
  plan.exchange.cooperative = true;
  plan.threads = 2 * tiling.threads + stages * kWarpSize;
  plan.blocks = tile_stride * plan.slices;
  plan.ring.tile_stride = static_cast<int>(tile_stride);
  plan.ring.steps = static_cast<int>(steps);
  const int ahead = tuning.lag != 0 ? stages - tuning.lag : ceil_div(bytes_in_flight(device), plan.stages.stage_bytes);
  plan.ring.ahead = std::clamp(ahead, 1, stages);
  return plan;
}

/// Wide tiles suit the memory, and narrow ones have smaller stages, of which more fit.
std::optional<ColumnPlan> plan_ring(const Problem& problem) {
  const auto& [norm, pass, device, tuning] = problem;
  if (!device.cooperative || tuning.two_pass || tuning.force_timeout || norm.weight_per_position) return {};
  const ColumnRingPolicy& ring = policy.ring;
  const int usual = tuning.stage_bytes != 0 ? tuning.stage_bytes * pass.input_count : ring.stage_bytes;
  const int64_t width = std::max<int64_t>(ring.tile_bytes, usual / (norm.positions * pass.input_count));
  for (const int stage_bytes : {usual, device.shared_per_block / ring.min_stages, device.shared_per_block}) {
    const int narrowest = tuned_or(tuning.tile_bytes, ring.min_tile_bytes);
    for (int tile_bytes = tuned_or(tuning.tile_bytes, width); tile_bytes >= narrowest; tile_bytes /= 2) {
      if (auto plan = plan_ring(problem, tile_bytes, stage_bytes, tuning.ring ? 1 : ring.min_stages)) return plan;
    }
  }
  return {};
}

ColumnPlan choose_strategy(const Problem& problem) {
  std::optional<ColumnPlan> plan;
  const bool is_forced = problem.tuning.ring || problem.tuning.two_pass;
  const int most_bytes = problem.tuning.stage_bytes * problem.pass.input_count;
  if (!is_forced) plan = plan_whole_tiles(problem, tuned_or(most_bytes, policy.slices.max_bytes));
  if (!plan) plan = plan_ring(problem);
  if (!plan && !problem.tuning.two_pass) plan = plan_whole_tiles(problem, problem.device.shared_per_block);
  return plan ? *plan : plan_two_passes(problem);
}

Copies choose_copies(const Problem& problem, const ColumnPlan& plan) {
  const auto& [norm, pass, device, tuning] = problem;
  if (tuning.plain_copies || device.code_version < 80) return Copies::plain;
  const bool is_wide =
      plan.tiling.columns == norm.all_channels() || plan.tiling.packs * kPackBytes >= kRingPolicy.min_bulk_bytes;
  const bool is_bulk = plan.strategy == Strategy::multi_block && !plan.tiling.unaligned && is_wide;
  return is_bulk && device.code_version >= 90 && !tuning.no_bulk_copies ? Copies::bulk : Copies::async;
}

/// How the partial gradients are laid out; see Slice::partial.
ParameterSums plan_gradient_sums(Problem problem, const ColumnPlan& plan) {
  const Norm norm = problem.norm;
  const auto sums_of = [&](int64_t rows, int64_t count, int64_t inner) {
    problem.norm = {.groups = count};
    return plan_parameter_sums(problem, rows, inner);
  };
  if (plan.parameters.per_group) return sums_of(norm.samples, norm.groups, 1);
  if (norm.weight_per_position) return sums_of(norm.samples, norm.positions, plan.tiling.tiles);
  if (norm.is_modulated()) return sums_of(plan.tiling.bands, norm.samples * norm.all_channels(), 1);
  return sums_of(plan.tiling.bands * norm.samples, norm.all_channels(), 1);
}

}  // namespace

ColumnPlan plan_columns(const Problem& problem) {
  ColumnPlan plan = choose_strategy(problem);
  plan.stages.copies = choose_copies(problem, plan);
  plan.parameters.sums = plan_gradient_sums(problem, plan);
  return plan;
}

}  // namespace norma::gpu
