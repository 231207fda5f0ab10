// The plan of the kernels for groups that are columns.
#include <numeric>

#include "cuda/norm/plan/rules.hpp"

namespace norma::gpu {
namespace {

constexpr const ColumnPolicy& policy = kPolicy.columns;

/// What a plan starts from. Groups that are narrower than `tile_bytes` share a block, and one that is wider than
/// `chunk_bytes` is cut.
struct BlockShape {
  int threads, tile_bytes, chunk_bytes;
};

/// The fewest groups whose columns are a multiple of `elements`.
int64_t groups_to_fill(const Norm& norm, int64_t elements) { return elements / std::gcd(norm.channels, elements); }

/// Everything but the bands, which depend on the shared memory that is left.
ColumnTiling cut_columns(const Norm& norm, const BlockShape& shape) {
  const int element = element_bytes(norm);
  const int64_t pack = pack_size(norm);
  const int64_t most_threads_x = std::min(shape.threads, policy.max_threads_x);
  const int64_t for_packs = groups_to_fill(norm, pack), for_sectors = groups_to_fill(norm, kSectorBytes / element);
  const bool moves_packs =
      norm.all_channels() % pack == 0 && (for_packs == 1 || for_packs * norm.channels <= most_threads_x * pack);
  ColumnTiling tiling{.pack_size = moves_packs ? static_cast<int>(pack) : 1};

  // A tile has whole sectors if a warp can cover that, and else whole packs.
  const int64_t step = !moves_packs ? 1 : (for_sectors * norm.channels <= kWarpSize * pack ? for_sectors : for_packs);
  const int64_t wanted = round_up(ceil_div<int64_t>(shape.tile_bytes / element, norm.channels), step);
  const int64_t most =
      std::min<int64_t>(shape.threads, most_threads_x * tiling.pack_size / norm.channels) / step * step;
  tiling.groups_per_tile = static_cast<int>(std::min(norm.groups, std::max<int64_t>(1, std::min(wanted, most))));
  tiling.tiles = ceil_div(norm.groups, tiling.groups_per_tile);

  const int64_t tile_packs = tiling.groups_per_tile * norm.channels / tiling.pack_size;
  const int64_t chunk_packs = std::clamp<int64_t>(shape.chunk_bytes / (tiling.pack_size * element), 1, most_threads_x);
  tiling.chunks = tiling.groups_per_tile == 1 ? ceil_div(tile_packs, chunk_packs) : 1;
  tiling.threads_x = static_cast<int>(ceil_div(tile_packs, tiling.chunks));
  tiling.threads_y = static_cast<int>(std::min<int64_t>(norm.positions, shape.threads / tiling.threads_x));
  tiling.stride = tiling.threads_y * norm.all_channels();

  const int columns = tiling.threads_x * tiling.pack_size;
  tiling.lanes_per_column = std::clamp(pow2_floor(std::min(tiling.threads_y, shape.threads / columns)), 1, kWarpSize);
  tiling.lanes_per_group = std::min(kWarpSize, pow2_floor(shape.threads / tiling.groups_per_tile));
  return tiling;
}

/// The shared memory that a block takes for each pack of its threads.
int bytes_per_pack(const Problem& problem, const ColumnPlan& plan) {
  return plan.threads * plan.tiling.pack_size * element_bytes(problem.norm) * problem.pass.input_count;
}

ColumnPlan with_shared_memory(const Problem& problem, ColumnPlan plan, int exchanged_partials) {
  const ColumnTiling& tiling = plan.tiling;
  const int wide = wide_bytes(problem.norm), sums_bytes = 2 * wide;
  const int columns = tiling.threads_x * tiling.pack_size;
  ColumnSharedMemory& shared = plan.shared_memory;
  shared.pitch = columns | 1;  // odd, so that a column's sums are in different banks
  const int first_area =
      std::max(tiling.threads_y * shared.pitch * sums_bytes, exchanged_partials * partial_bytes(problem));
  shared.totals_offset = kThreadGroupSharedBytes + round_up(first_area, kPackBytes);
  shared.values_offset = shared.totals_offset + round_up(columns * sums_bytes, kPackBytes);
  shared.staging_offset =
      round_up(shared.values_offset + tiling.groups_per_tile * kValuesPerColumnGroup * wide, kLineBytes);
  shared.packs_per_tensor = plan.packs_per_thread * plan.threads;
  plan.shared_bytes = shared.staging_offset + plan.packs_per_thread * bytes_per_pack(problem, plan);
  return plan;
}

/// The most packs that a thread should take, of the `column_packs` that it would have if the tile were one band.
int choose_packs(const Problem& problem, const ColumnPlan& plan, int64_t column_packs) {
  const auto& [norm, pass, device, tuning] = problem;
  const int blocks = std::min(kMaxThreads / plan.threads, device.shared_per_sm / policy.min_shared_bytes_per_block);
  const int taken = with_shared_memory(problem, plan, 0).shared_memory.staging_offset;
  const int room =
      (shared_bytes_for_each(device, tuning.packs != 0 ? 1 : blocks) - taken) / bytes_per_pack(problem, plan);
  // A small tensor is spread over all SMs, unless that would cut up a tile that fits one block.
  const int64_t to_fill = plan.group_batches * plan.tiling.chunks * column_packs / (int64_t{device.sm_count} * blocks);
  const bool fits = column_packs <= std::min(room, kMaxColumnPacks);
  const int64_t usual = fits ? column_packs : std::clamp<int64_t>(to_fill + 1, policy.min_packs, kMaxColumnPacks);
  return std::clamp(std::min(room, tuned_or(tuning.packs, usual)), 1, kMaxColumnPacks);
}

ColumnPlan plan_tiles(const Problem& problem, const BlockShape& wanted) {
  const auto& [norm, pass, device, tuning] = problem;
  const int most_threads = device.shared_per_block > policy.little_shared_bytes ? kMaxThreads : policy.threads;
  ColumnPlan plan;
  plan.threads = std::clamp(pow2_floor(tuned_or(tuning.threads, wanted.threads)), kWarpSize, most_threads);
  plan.tiling = cut_columns(norm, {.threads = plan.threads,
                                   .tile_bytes = tuned_or(tuning.tile_bytes, wanted.tile_bytes),
                                   .chunk_bytes = tuned_or(tuning.tile_bytes, wanted.chunk_bytes)});
  plan.group_batches = norm.samples * plan.tiling.tiles;

  const int64_t column_packs = ceil_div(norm.positions, plan.tiling.threads_y);
  plan.tiling.bands = ceil_div(column_packs, choose_packs(problem, plan, column_packs));
  plan.packs_per_thread = static_cast<int>(ceil_div(column_packs, plan.tiling.bands));
  plan.slices = plan.tiling.bands * plan.tiling.chunks;

  const int64_t partials = plan.slices * plan.tiling.groups_per_tile;
  const bool may_exchange = partials <= kPolicy.exchange.max_partials;
  plan = with_shared_memory(problem, plan, may_exchange ? static_cast<int>(partials) : 0);
  plan = with_strategy(plan, may_exchange ? resident_blocks(device, kMaxThreads, plan) : 0, tuning);
  if (plan.strategy != Strategy::multi_block) plan = with_shared_memory(problem, plan, 0);

  plan.parameters = {.per_element = norm.centred,
                     .per_group = !norm.centred,
                     .sums = plan_parameter_sums(problem, norm.samples * (norm.centred ? plan.tiling.bands : 1), 1)};
  return plan;
}

}  // namespace

ColumnPlan plan_columns(const Problem& problem) {
  // A tile goes to the smallest block whose threads have about this many packs, and few positions make it wider.
  const int packs = policy.packs / problem.pass.input_count;
  const int smallest_block_bytes = policy.small_threads.front() * packs * kPackBytes;
  const int tile_bytes = pow2_floor(
      std::clamp<int64_t>(smallest_block_bytes / problem.norm.positions, policy.min_tile_bytes, policy.max_tile_bytes));
  for (const int threads : policy.small_threads) {
    const ColumnPlan plan = plan_tiles(problem, {threads, tile_bytes, policy.max_tile_bytes});
    const bool has_few_packs = plan.packs_per_thread <= packs + packs / policy.extra_packs_divisor;
    if (plan.strategy == Strategy::single_block && has_few_packs) return plan;
  }
  // Even a block that is alone on its SM is faster than two that wait for others.
  for (const int threads : {policy.threads, kMaxThreads}) {
    const ColumnPlan plan = plan_tiles(problem, {threads, tile_bytes, policy.max_tile_bytes});
    const bool fills_gpu = threads == policy.threads || plan.blocks >= problem.device.sm_count;
    if (plan.strategy == Strategy::single_block && fills_gpu) return plan;
  }
  // Slices are tall, since each has a sum for every column.
  const int chunk_bytes = std::clamp(2 * tile_bytes, policy.min_chunk_bytes, policy.max_tile_bytes);
  if (problem.norm.channels * element_bytes(problem.norm) <= chunk_bytes) {
    const ColumnPlan plan = plan_tiles(problem, {policy.threads, tile_bytes, chunk_bytes});
    if (plan.strategy == Strategy::multi_block) return plan;
  }
  return plan_tiles(problem, {policy.tall_slice_threads, chunk_bytes / 2, chunk_bytes});
}

}  // namespace norma::gpu
