#include <numeric>

#include "cuda/norm/plan/rules.hpp"

namespace norma::gpu {
namespace {

constexpr int kMaxPacks = 32;  // a thread has a bit of padding for each
constexpr int kWidestBytes = 2048;

/// What a plan starts from. Groups that are narrower than `tile_bytes` share a block, and one that is wider than
/// `piece_bytes` is cut.
struct BlockShape {
  int threads, tile_bytes, piece_bytes;
};

void cut_columns(ColumnPlan& plan, const Norm& norm, int tile_bytes, int piece_bytes) {
  const int element = size_of(norm.x_dtype);
  const int64_t pack = 16 / element;
  const int64_t widest = std::min(plan.threads, 128);  // lanes
  // The fewest groups that are a whole number of packs.
  const int64_t unit = pack / std::gcd<int64_t>(norm.channels, pack);
  const bool packs = norm.all_channels() % pack == 0 && (unit == 1 || unit * norm.channels <= widest * pack);
  plan.width = packs ? static_cast<int>(pack) : 1;
  // Whole sectors of 32 bytes, if that is not too wide.
  const int64_t sector_unit = 2 * pack / std::gcd<int64_t>(norm.channels, 2 * pack);
  const int64_t step = !packs ? 1 : (sector_unit * norm.channels <= 32 * pack ? sector_unit : unit);
  const int64_t wanted = round_up(ceil_div<int64_t>(tile_bytes / element, norm.channels), step);
  const int64_t most = std::min<int64_t>(plan.threads, widest * plan.width / norm.channels) / step * step;
  plan.tile_groups = static_cast<int>(std::min(norm.groups, std::max<int64_t>(1, std::min(wanted, most))));
  plan.tiles = ceil_div(norm.groups, plan.tile_groups);
  const int64_t tile_packs = plan.tile_groups * norm.channels / plan.width;
  const int64_t piece = std::clamp<int64_t>(piece_bytes / (plan.width * element), 1, widest);
  plan.pieces = plan.tile_groups == 1 ? ceil_div(tile_packs, piece) : 1;
  plan.lanes = static_cast<int>(ceil_div(tile_packs, plan.pieces));
  plan.height = static_cast<int>(std::min<int64_t>(norm.positions, plan.threads / plan.lanes));
  plan.bundles = norm.samples * plan.tiles;

  const int columns = plan.lanes * plan.width;
  plan.pitch = columns | 1;
  plan.column_team = std::clamp(pow2_floor(std::min(plan.height, plan.threads / columns)), 1, 32);
  plan.group_team = std::min(32, pow2_floor(plan.threads / plan.tile_groups));
}

/// The parts of an exchange arrive where the threads' own sums were.
void lay_out_shared_memory(ColumnPlan& plan, const Norm& norm, int traded_bytes, int pack_bytes) {
  constexpr int kValuesOfGroup = 8;  // room for its statistics, weight and projection
  const int pair_bytes = 2 * wide_bytes(norm);
  plan.totals_offset =
      kThreadGroupSharedBytes + round_up(std::max(plan.height * plan.pitch * pair_bytes, traded_bytes), 16);
  plan.values_offset = plan.totals_offset + round_up(plan.lanes * plan.width * pair_bytes, 16);
  plan.staging_offset = round_up(plan.values_offset + plan.tile_groups * kValuesOfGroup * wide_bytes(norm), 128);
  plan.shared_bytes = plan.staging_offset + plan.packs * pack_bytes;
}

ColumnPlan plan_tiles(const Norm& norm, const Pass& pass, const DeviceProperties& properties, const Tuning& tuning,
                      BlockShape shape) {
  ColumnPlan plan;
  plan.threads = std::clamp(pow2_floor(chosen(tuning.threads, shape.threads)), 32,
                            properties.shared_per_block > (64 << 10) ? kMaxThreads : 256);
  cut_columns(plan, norm, chosen(tuning.tile_bytes, shape.tile_bytes), chosen(tuning.tile_bytes, shape.piece_bytes));

  const int blocks = std::min(kMaxThreads / plan.threads, properties.shared_per_sm >> 15);
  const int pack_bytes = plan.threads * plan.width * size_of(norm.x_dtype) * pass.staged;
  lay_out_shared_memory(plan, norm, 0, pack_bytes);
  const int room = (shared_share(properties, tuning.packs != 0 ? 1 : blocks) - plan.shared_bytes) / pack_bytes;
  // A small tensor is spread over all processors, unless that would cut up a tile that fits one block.
  const int64_t tile_packs = ceil_div(norm.positions, plan.height);
  const int64_t to_fill = plan.bundles * plan.pieces * tile_packs / (int64_t{properties.sm_count} * blocks);
  const int64_t usual =
      tile_packs <= std::min(room, kMaxPacks) ? tile_packs : std::clamp<int64_t>(to_fill + 1, 4, kMaxPacks);
  plan.bands = ceil_div(tile_packs, std::clamp(std::min(room, chosen(tuning.packs, usual)), 1, kMaxPacks));
  plan.packs = static_cast<int>(ceil_div(tile_packs, plan.bands));
  plan.slices = plan.bands * plan.pieces;
  plan.stride = plan.height * norm.all_channels();
  plan.tensor_slots = plan.packs * plan.threads;

  const int64_t traded = plan.slices * plan.tile_groups;
  const bool trades = traded <= kMaxTradedParts;
  lay_out_shared_memory(plan, norm, trades ? static_cast<int>(traded) * part_bytes(norm, pass) : 0, pack_bytes);
  choose_strategy(plan, trades ? resident_blocks(properties, kMaxThreads, plan) : 0, tuning);
  if (plan.strategy != Strategy::exchange) lay_out_shared_memory(plan, norm, 0, pack_bytes);

  plan.per_element = norm.centred;
  plan.group_weight = !norm.centred;
  plan.sums = plan_sums(norm, norm.samples * (plan.group_weight ? 1 : plan.bands), 1, properties);
  return plan;
}

}  // namespace

ColumnPlan plan_columns(const Norm& norm, const Pass& pass, const DeviceProperties& properties, const Tuning& tuning) {
  const auto plan_for = [&](BlockShape shape) { return plan_tiles(norm, pass, properties, tuning, shape); };
  // A thread's sums cost as much as several packs, and small blocks overlap best. So a tile goes to the smallest block
  // whose threads have about this many packs, and few positions make it wider.
  const int packs = 16 / pass.staged;
  const int smallest_block_bytes = 64 * packs * 16;
  const int tile_bytes = pow2_floor(std::clamp<int64_t>(smallest_block_bytes / norm.positions, 64, kWidestBytes));
  for (const int threads : {64, 128}) {
    const ColumnPlan plan = plan_for({threads, tile_bytes, kWidestBytes});
    if (plan.strategy == Strategy::whole && 4 * plan.packs <= 5 * packs) return plan;
  }
  // Even a block that is alone on its processor is faster than two that wait for others.
  for (const int threads : {256, kMaxThreads}) {
    const ColumnPlan plan = plan_for({threads, tile_bytes, kWidestBytes});
    if (plan.strategy == Strategy::whole && (threads == 256 || plan.blocks >= properties.sm_count)) return plan;
  }
  // Slices are tall, since each has a sum for every column.
  const int piece_bytes = std::clamp(2 * tile_bytes, 256, kWidestBytes);
  if (norm.channels * size_of(norm.x_dtype) <= piece_bytes) {
    const ColumnPlan plan = plan_for({256, tile_bytes, piece_bytes});
    if (plan.strategy == Strategy::exchange) return plan;
  }
  return plan_for({128, piece_bytes / 2, piece_bytes});
}

}  // namespace norma::gpu
