#include "cuda/norm/plan/column_tiling.hpp"

#include <numeric>

#include "cuda/norm/plan/column_policy.hpp"
#include "cuda/norm/plan/rules.hpp"

namespace norma::gpu {
namespace {

/// The fewest things of this size that are a multiple of `unit`.
int count_to_fill(int64_t size, int unit) { return unit / static_cast<int>(std::gcd<int64_t>(size, unit)); }

/// Equal parts of at most about `most`, each a multiple of `step`.
int even_part(int64_t whole, int64_t most, int step) {
  return static_cast<int>(std::min(whole, round_up(ceil_div(whole, ceil_div(whole, most)), int64_t{step})));
}

/// Sets the groups and the columns of a slice. They are whole sectors if that fits `most`, and else whole packs.
void choose_width(ColumnTiling& tiling, const Norm& norm, int wanted, int most, int threads) {
  const int pack = pack_size(norm), sector = kSectorBytes / element_bytes(norm);
  if (norm.channels > std::min(std::max(2 * wanted - 1, kColumnPolicy.max_uncut_bytes / element_bytes(norm)), most)) {
    const int step = most >= sector ? sector : (most >= pack ? pack : 1);
    tiling.columns = even_part(norm.channels, int64_t{std::clamp(wanted / step, 1, most / step)} * step, step);
    return;
  }
  const auto channels = static_cast<int>(norm.channels);
  const int most_groups = std::min(most / channels, threads);
  const int for_sectors = count_to_fill(channels, sector), for_packs = count_to_fill(channels, pack);
  const auto fits = [&](int step, int columns) { return step <= most_groups && step * channels <= columns; };
  int step = 1;
  if (norm.all_channels() % pack == 0) {
    if (fits(for_packs, std::max(2 * wanted, kColumnPolicy.max_aligned_bytes / element_bytes(norm)))) step = for_packs;
    if (fits(for_sectors, 3 * std::max(wanted, sector))) step = for_sectors;
  }
  const int steps = std::clamp((wanted + step * channels / 2) / (step * channels), 1, most_groups / step);
  tiling.groups = even_part(norm.groups, int64_t{steps} * step, step);
  tiling.columns = tiling.groups * channels;
}

/// The entries of a slice's table of parameters.
int parameter_count(const Norm& norm, const ColumnPlan& plan) {
  if (norm.weight_per_position) return plan.tiling.positions;
  return plan.parameters.per_group ? plan.tiling.groups : plan.tiling.columns;
}

}  // namespace

ColumnTiling cut_columns(const Norm& norm, int tile_bytes, int threads) {
  const int pack = pack_size(norm), threads_per_pack = pack / columns_per_thread(element_bytes(norm));
  // After this many positions, the columns start at the same place in a pack again.
  const int period = count_to_fill(norm.all_channels(), pack);
  // With a weight for each position, the lanes of one warp add up its gradient.
  const int most_threads_x = std::min(threads / period, norm.weight_per_position ? kWarpSize : threads);
  const int room =
      std::min((norm.weight_per_position ? pow2_floor(most_threads_x) : most_threads_x) / threads_per_pack * pack,
               kMaxSliceColumns);
  const int wanted = std::max(1, tile_bytes / element_bytes(norm));

  ColumnTiling tiling;
  const auto is_aligned = [&] {
    return period == 1 && tiling.columns % pack == 0 && (tiling.columns >= norm.channels || norm.channels % pack == 0);
  };
  choose_width(tiling, norm, wanted, room, threads);
  tiling.unaligned = !is_aligned();
  const int overhang = tiling.unaligned ? pack - 1 : 0;
  if (tiling.columns + overhang > room)
    choose_width(tiling = {.unaligned = true}, norm, wanted, room - overhang, threads);
  tiling.tiles = ceil_div(norm.groups, tiling.groups);
  tiling.chunks = ceil_div(norm.channels, tiling.columns);
  if (tiling.groups > 1)
    tiling.group_factor = static_cast<unsigned>(ceil_div(int64_t{1} << kGroupShift, norm.channels));

  tiling.packs = ceil_div(tiling.columns + overhang, pack);
  if (norm.weight_per_position) tiling.packs = std::max(pow2_ceil(tiling.packs), 2 * kPositionBatch / threads_per_pack);
  tiling.threads_x = tiling.packs * threads_per_pack;
  tiling.threads_y = static_cast<int>(std::min(norm.positions, int64_t{threads / tiling.threads_x / period} * period));
  tiling.threads = round_up(std::max(tiling.threads_x * tiling.threads_y, tiling.groups), kWarpSize);
  tiling.lanes_per_column =
      std::clamp(pow2_floor(std::min(tiling.threads_y, tiling.threads / tiling.columns)), 1, kWarpSize);
  tiling.by_tiles = FastDivisor(tiling.tiles);
  tiling.by_chunks = FastDivisor(tiling.chunks);
  tiling.by_packs = FastDivisor(tiling.packs);
  tiling.by_threads_x = FastDivisor(tiling.threads_x);
  return tiling;
}

int position_bytes(const Problem& problem, const ColumnTiling& tiling) {
  return tiling.packs * kPackBytes * problem.pass.input_count;
}

ColumnPlan lay_out(const Problem& problem, const ColumnTiling& tiling, int64_t bands, bool exchanges) {
  const Norm& norm = problem.norm;
  ColumnPlan plan;
  plan.tiling = tiling;
  plan.tiling.positions = static_cast<int>(ceil_div(norm.positions, bands));
  plan.tiling.bands = ceil_div(norm.positions, plan.tiling.positions);
  plan.packs_per_thread = ceil_div(plan.tiling.positions, tiling.threads_y);
  plan.group_batches = norm.samples * tiling.tiles;
  plan.slices = plan.tiling.bands * tiling.chunks;
  plan.threads = tiling.threads;
  plan.parameters.per_group = !norm.centred || norm.weight_per_group;
  const int64_t partials = exchanges ? plan.slices : 0;  // of each group
  plan.tiling.lanes_per_group = std::min({kWarpSize, pow2_floor(tiling.threads / tiling.groups),
                                          pow2_ceil(std::max<int64_t>(tiling.columns / tiling.groups, partials))});

  const int wide = wide_bytes(norm), pair = 2 * wide;
  ColumnSharedMemory& shared = plan.shared_memory;
  shared.pitch = skewed(tiling.columns) | 1;  // odd, so that a column's sums are in different banks
  const int exchanged = static_cast<int>(partials) * tiling.groups * partial_bytes(problem);
  const int sums_bytes = tiling.threads_y * shared.pitch * pair;
  plan.exchange.in_cluster = exchanges && plan.slices > 1 && fits_cluster(problem, plan.slices);
  // The partials take the place of the sums, unless other blocks may write them at any time.
  shared.partials_offset = plan.exchange.in_cluster ? sums_bytes : 0;
  shared.totals_offset = round_up(std::max(sums_bytes, shared.partials_offset + exchanged), kPackBytes);
  shared.groups_offset = shared.totals_offset + tiling.columns * pair;
  shared.parameters_offset = shared.groups_offset + skewed(tiling.groups) * kValuesPerColumnGroup * wide;
  shared.padding_offset = shared.parameters_offset + skewed(parameter_count(norm, plan)) * pair;
  shared.staging_offset =
      round_up(shared.padding_offset + (norm.padding != nullptr ? plan.tiling.positions : 0), kLineBytes);
  shared.tensor_bytes = plan.tiling.positions * tiling.packs * kPackBytes;
  plan.shared_bytes = shared.staging_offset + shared.tensor_bytes * problem.pass.input_count;
  return plan;
}

}  // namespace norma::gpu
