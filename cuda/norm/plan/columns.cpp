// The choice among the strategies for groups that are columns.
#include <optional>

#include "cuda/norm/plan/column_policy.hpp"
#include "cuda/norm/plan/column_tiling.hpp"
#include "cuda/norm/plan/rules.hpp"

namespace norma::gpu {
namespace {

constexpr const ColumnPolicy& policy = kColumnPolicy;

/// The threads that a tuning allows. The fewest still give each place in a pack at which columns can start a row.
int threads_within(const Tuning& tuning, int64_t usual) {
  return std::clamp(round_up(tuned_or(tuning.threads, usual), kWarpSize), 2 * kWarpSize, int{kMaxSliceThreads});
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

int64_t resident_slices(const Problem& problem, const ColumnPlan& plan) {
  return resident_blocks(problem.device, resident_column_threads(problem.pass.backward), plan);
}

/// A block for each tile, if a tile has at most `most_bytes`.
std::optional<ColumnPlan> plan_whole_tiles(const Problem& problem, int most_bytes) {
  const WholeTilePolicy& whole = policy.whole_tiles;
  const Norm& norm = problem.norm;
  const int64_t column_bytes = norm.positions * problem.pass.input_count;
  const int64_t group_bytes = std::min<int64_t>(norm.channels * element_bytes(norm), most_bytes);
  const int width =
      pow2_floor(std::clamp<int64_t>(whole.bytes / column_bytes, whole.min_tile_bytes, whole.max_tile_bytes));
  const int tile_bytes = tuned_or(problem.tuning.tile_bytes, std::max<int64_t>(width, group_bytes));
  const int64_t for_work =
      std::clamp<int64_t>(tile_bytes * column_bytes / whole.thread_bytes, whole.min_threads, whole.max_threads);
  const int64_t for_width = tile_bytes / element_bytes(norm) / columns_per_thread(element_bytes(norm));
  const ColumnTiling tiling =
      cut_columns(norm, tile_bytes, threads_within(problem.tuning, std::max(for_work, for_width)));
  if (tiling.chunks > 1 || fewest_bands(problem, tiling, most_bytes) > 1) return {};
  const ColumnPlan plan = lay_out(problem, tiling, 1, false);
  return fits(problem, plan) ? std::optional(with_strategy(plan, 0, problem.tuning)) : std::nullopt;
}

/// Few positions make a slice wider.
int slice_width(const Problem& problem, const SlicePolicy& slices) {
  const int64_t for_one_band = slices.bytes / (problem.norm.positions * problem.pass.input_count);
  int least = for_one_band * policy.few_bands >= kLineBytes ? kLineBytes : slices.tile_bytes;
  if (problem.norm.all_channels() % pack_size(problem.norm) != 0) least = policy.unaligned_tile_bytes;
  return tuned_or(problem.tuning.tile_bytes, std::max<int64_t>(least, for_one_band));
}

/// The SMs that get the most blocks decide the time, so a large sample takes as many bands as give no SM another.
int64_t even_bands(const Problem& problem, const ColumnTiling& tiling, int bytes) {
  const int64_t fewest = fewest_bands(problem, tiling, bytes), across = tiling.tiles * tiling.chunks;
  const int64_t sms = problem.device.sm_count;
  return fewest * across < sms ? fewest : round_up(fewest * across, sms) / across;
}

/// Slices whose blocks wait for each other.
std::optional<ColumnPlan> plan_exchange(const Problem& problem) {
  const SlicePolicy& slices = policy.exchange;
  const int bytes = tuned_or(problem.tuning.slice_bytes, slices.bytes);
  const auto cut_for = [&](int threads) {
    return cut_columns(problem.norm, slice_width(problem, slices), threads_within(problem.tuning, threads));
  };
  ColumnTiling tiling = cut_for(slices.threads);
  const int64_t positions = ceil_div(problem.norm.positions, even_bands(problem, tiling, bytes));
  if (positions * position_bytes(problem, tiling) < policy.small_slice_bytes) tiling = cut_for(slices.threads / 2);
  const int64_t bands = even_bands(problem, tiling, bytes);
  if (bands * tiling.chunks * tiling.groups > kPolicy.exchange.max_partials) return {};
  ColumnPlan plan = lay_out(problem, tiling, bands, true);
  const int64_t resident = resident_slices(problem, plan);
  if (plan.slices > resident) return {};
  // Fetching ahead pays only where the blocks of a group read whole cache lines side by side.
  if (tiling.chunks > 1) plan.exchange.lookahead = resident / kPolicy.exchange.lookahead_wave_divisor;
  return with_strategy(plan, resident, problem.tuning);
}

ColumnPlan plan_two_passes(const Problem& problem) {
  const SlicePolicy& slices = policy.two_pass;
  int threads = threads_within(problem.tuning, slices.threads);
  for (int bytes = tuned_or(problem.tuning.slice_bytes, slices.bytes);; bytes /= 2) {
    const ColumnTiling tiling = cut_columns(problem.norm, slice_width(problem, slices), threads);
    const ColumnPlan plan = lay_out(problem, tiling, even_bands(problem, tiling, bytes), false);
    if (fits(problem, plan)) return with_strategy(plan, 0, problem.tuning);
    threads = std::max(2 * kWarpSize, threads / (2 * kWarpSize) * kWarpSize);
  }
}

ColumnPlan choose_strategy(const Problem& problem) {
  if (problem.tuning.two_pass) return plan_two_passes(problem);
  auto plan = plan_whole_tiles(problem, tuned_or(problem.tuning.slice_bytes, policy.whole_tiles.max_bytes));
  if (!plan) plan = plan_exchange(problem);
  return plan ? *plan : plan_two_passes(problem);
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
  plan.parameters.sums = plan_gradient_sums(problem, plan);
  return plan;
}

}  // namespace norma::gpu
