// What follows from the size of a slice: its threads' places, and its shared memory.
#include <numeric>

#include "cuda/norm/plan/column_plan.hpp"
#include "cuda/norm/plan/column_policy.hpp"
#include "cuda/norm/plan/rules.hpp"

namespace norma::gpu {
namespace {

/// The most terms that a thread adds up in f32.
constexpr int kMaxSteps = 256;

/// The fewest things of this size that are a multiple of `unit`.
int count_to_fill(int64_t size, int unit) { return unit / static_cast<int>(std::gcd<int64_t>(size, unit)); }

/// Equal parts of at most `most`, each a multiple of `step`, as `most` is.
int even_part(int64_t whole, int64_t most, int step) {
  return static_cast<int>(std::min(whole, round_up(even_share(whole, most), int64_t{step})));
}

/// Of the lanes that add up each of so many sums at once, with a lane for each of their `parts` if there are enough.
int log_lanes(int threads, int sums, int parts) {
  return std::countr_zero(unsigned(std::clamp(std::min(pow2_floor(threads / sums), pow2_ceil(parts)), 1, kWarpSize)));
}

}  // namespace

ColumnTiling cut_columns(const Norm& norm, int tile_bytes, int threads) {
  const int element = element_bytes(norm), pack = pack_size(norm), wanted = std::max(pack, tile_bytes / element);
  // After this many positions, the columns start at the same place in a pack again.
  const int period = count_to_fill(norm.all_channels(), pack);
  const int room = std::min(threads / period * pack, kMaxSliceColumns);
  const bool is_cut =
      norm.channels > std::min(std::max(2 * wanted - 1, kColumnPolicy.max_uncut_bytes / element), room - pack);
  const auto fits = [&](int groups) {
    return groups * norm.channels <= std::min(room, std::max(2 * wanted, kColumnPolicy.max_aligned_bytes / element));
  };
  // The groups that fill whole packs, or whole sectors. A sector that two blocks write costs L2 more.
  const int for_packs = count_to_fill(norm.channels, pack);
  const int for_sectors = count_to_fill(norm.channels, kSectorBytes / element);
  const bool takes_sectors = tile_bytes >= kLineBytes && fits(for_sectors);

  ColumnTiling tiling{.pitch = norm.all_channels()};
  tiling.unaligned = period > 1 || (is_cut ? for_packs > 1 : !fits(for_packs));
  const int most = room - (tiling.unaligned ? pack : 0);
  if (is_cut) {
    const int step = std::min(wanted, most) >= 2 * kLineBytes / element ? kLineBytes / element : pack;
    tiling.columns = even_part(norm.channels, int64_t{std::min(wanted, most) / step} * step, step);
  } else {
    const int step = tiling.unaligned ? 1 : (takes_sectors ? for_sectors : for_packs);
    const int unit = step * static_cast<int>(norm.channels);
    const int units = std::clamp(ceil_div(wanted, unit), 1, std::min(most / unit, threads / step));
    tiling.groups = even_part(norm.groups, int64_t{units} * step, step);
    tiling.columns = tiling.groups * static_cast<int>(norm.channels);
    tiling.group_factor = static_cast<unsigned>(ceil_div(int64_t{1} << kGroupShift, norm.channels));
  }
  tiling.tiles = ceil_div(norm.groups, tiling.groups);
  tiling.chunks = ceil_div(norm.channels, tiling.columns);
  tiling.last_groups = static_cast<int>(norm.groups - (tiling.tiles - 1) * tiling.groups);
  tiling.last_width = static_cast<int>(norm.channels - (tiling.chunks - 1) * tiling.columns);
  tiling.across = ceil_div(tiling.columns + (tiling.unaligned ? pack - 1 : 0), pack);
  tiling.down = static_cast<int>(std::min(norm.positions, int64_t{threads / tiling.across / period} * period));
  return tiling;
}

ColumnPlan cut_positions(const Problem& problem, const ColumnTiling& columns, int64_t bands) {
  const Norm& norm = problem.norm;
  ColumnPlan plan{.tiling = columns};
  ColumnTiling& tiling = plan.tiling;
  int64_t most = std::min<int64_t>(ceil_div(norm.positions, bands), int64_t{kMaxSteps} * tiling.down);
  if (norm.weight_per_position) {  // what a block keeps for its positions takes at most half of its memory
    const int position_bytes = 2 * wide_bytes(norm) * (problem.pass.backward ? tiling.across + 3 : 2);
    most = std::min<int64_t>(most, problem.device.shared_per_block / 2 / position_bytes);
  }
  tiling.positions = static_cast<int>(even_share(norm.positions, most));
  tiling.bands = ceil_div(norm.positions, tiling.positions);
  tiling.last_positions = static_cast<int>(norm.positions - (tiling.bands - 1) * tiling.positions);
  tiling.by_tiles = FastDivisor(tiling.tiles);
  tiling.by_chunks = FastDivisor(tiling.chunks);
  tiling.by_across = FastDivisor(tiling.across);
  tiling.by_down = FastDivisor(tiling.down);
  plan.threads = round_up(std::max(tiling.across * tiling.down, tiling.groups), kWarpSize);
  plan.packs_per_thread = ceil_div(tiling.positions, tiling.down);
  plan.group_batches = norm.samples * tiling.tiles;
  plan.slices = tiling.bands * tiling.chunks;
  plan.parameters.per_group = !norm.centred || norm.weight_per_group;
  const bool needs_columns = problem.pass.backward && !plan.parameters.per_group;
  if (!tiling.unaligned && norm.channels % pack_size(norm) == 0 && !needs_columns)
    tiling.cell_shift = std::countr_zero(unsigned(pack_size(norm)));
  return plan;
}

void lay_out(const Problem& problem, ColumnPlan& plan, int partials, int bytes) {
  const auto& [norm, pass, device, tuning] = problem;
  ColumnTiling& tiling = plan.tiling;
  const int cells = tiling.columns >> tiling.cell_shift, pair = 2 * wide_bytes(norm);
  const int group_terms = cells == tiling.groups ? tiling.down : cells / tiling.groups;
  tiling.log_cell_lanes = log_lanes(plan.threads, cells, ceil_div(tiling.down, kTermsAtOnce));
  tiling.log_group_lanes =
      log_lanes(plan.threads, tiling.groups, std::max(ceil_div(group_terms, kTermsAtOnce), partials));

  ColumnSharedMemory& shared = plan.shared_memory;
  shared.pitch = skewed(cells) | 1;  // odd, so that a cell's sums are in different banks
  const int sums_bytes = round_up(tiling.down * shared.pitch * pair, kPackBytes);
  // The partials take the place of the sums, unless other blocks may write them at any time.
  shared.partials_offset = plan.exchange.in_cluster ? sums_bytes : 0;
  int end = std::max(sums_bytes, shared.partials_offset + partials * tiling.groups * partial_bytes(problem));
  const auto place = [&](int size) {
    const int start = round_up(end, kPackBytes);
    end = start + size;
    return start;
  };
  const int entries = plan.parameters.per_group ? tiling.groups : tiling.columns;
  shared.totals_offset = place(cells * pair);
  if (pass.backward && norm.weight_per_position)
    shared.positions_offset = place(tiling.positions * (tiling.across | 1) * pair);
  shared.groups_offset = place(skewed(tiling.groups) * kValuesPerColumnGroup * wide_bytes(norm));
  shared.parameters_offset = place(skewed(norm.weight_per_position ? tiling.positions : entries) * pair);
  shared.ring_offset = round_up(end, kLineBytes);

  ColumnRing& ring = plan.ring;
  ring.slot_bytes = plan.threads * kPackBytes * pass.input_count;
  ring.stride = tiling.down * tiling.pitch * element_bytes(norm);
  ring.end = norm.samples * norm.positions * tiling.pitch * element_bytes(norm);
  const int room = (bytes - shared.ring_offset) / ring.slot_bytes;
  ring.ahead = packs_in_flight(pass.backward);
  ring.slots = std::max(ring.ahead, std::min({room, tuned_or(tuning.packs, room), plan.packs_per_thread}));
  ring.by_slots = FastDivisor(ring.slots);
  plan.shared_bytes = shared.ring_offset + std::min(plan.packs_per_thread, ring.slots) * ring.slot_bytes;
}

}  // namespace norma::gpu
