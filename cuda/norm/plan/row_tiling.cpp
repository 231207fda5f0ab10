#include "cuda/norm/plan/row_tiling.hpp"

#include <numeric>

namespace norma::gpu {
namespace {

constexpr int kPacksPerLine = kLineBytes / kPackBytes, kPacksPerSector = kSectorBytes / kPackBytes;

/// Parameters for each element pay when channels are short and many samples share them. In backward they also stand in
/// for partial gradients, one for each sample and channel, that would take too much memory.
bool pays_to_repeat_weights(const Problem& problem) {
  const RowPolicy& policy = kPolicy.rows;
  const Norm& norm = problem.norm;
  if (norm.positions == 1) return true;
  const bool is_short = norm.positions <= int64_t{policy.short_channel_packs} * pack_size(norm);
  if (is_short && norm.samples >= policy.samples_for_short_channels) return true;
  return problem.pass.backward && norm.positions < policy.medium_channel_positions &&
         norm.samples >= policy.samples_for_medium_channels &&
         norm.samples * norm.all_channels() * 2 * wide_bytes(norm) > policy.parameter_scratch_bytes;
}

/// The copies take a launch, which a small call would feel, and memory, which a huge row would.
int64_t shifted_pitch(const Rows& rows) {
  if (!rows.parameters.per_element || !rows.segments.unaligned || rows.is_persistent()) return 0;
  const RowPolicy& policy = kPolicy.rows;
  const int64_t pack = pack_size(rows.norm);
  const int64_t pitch =
      round_up(rows.norm.groups * rows.segments.width, pack) + 2 * pack;  // a pack to spare at each end
  const bool pays = rows.norm.samples >= policy.samples_for_shifted_parameters && rows.bytes() >= policy.small_bytes &&
                    pitch * pack * 2 * wide_bytes(rows.norm) <= policy.parameter_scratch_bytes;
  return pays || rows.tuning.shifts ? pitch : 0;
}

/// Lanes that write straight to memory stay together, to write whole sectors: two sectors if the chunk is long enough,
/// and a cache line if chunks start inside a sector.
int fewest_lanes(const Rows& rows) {
  if (rows.segments.unaligned || rows.packs_per_segment == 1) return 1;
  if (rows.packs_per_segment < kPacksPerLine) return kPacksPerSector;
  return rows.packs_per_segment % kPacksPerSector == 0 ? 2 * kPacksPerSector : kPacksPerLine;
}

/// The packs of the longest warp tile.
int warp_tile_packs(const Rows& rows, const RowPlan& plan) {
  const RowTiling& tiling = plan.tiling;
  const int pack = pack_size(rows.norm);
  if (tiling.chunks_per_segment > 1 && tiling.segments == 1) return tiling.chunk_size / pack;
  const bool has_whole_rows = tiling.threads_per_row <= kWarpSize && plan.slices == 1;
  const int64_t chunk = std::min<int64_t>(tiling.segment_size, tiling.chunk_size);
  const int64_t elements = has_whole_rows ? tiling.width * tiling.rows_per_warp * tiling.warp_steps
                                          : chunk * (kWarpSize / tiling.lanes_per_chunk);
  return static_cast<int>(ceil_div(elements + (tiling.unaligned ? pack - 1 : 0), pack));
}

}  // namespace

Rows cut_into_segments(const Problem& problem) {
  const Norm& norm = problem.norm;
  const bool from_output = problem.pass.saves == Saves::output, masked = norm.padding != nullptr;
  const bool per_group = !from_output && (!problem.pass.has_parameters || norm.channels == 1);
  const bool per_element = from_output || (!per_group && !masked && pays_to_repeat_weights(problem));
  const int64_t size = per_element || (per_group && !masked) ? norm.width() : norm.positions;
  const int64_t pack = pack_size(norm);
  Rows rows{problem,
            {.per_element = per_element, .per_group = per_group},
            {.width = norm.width(),
             .elements = norm.rows() * norm.width(),
             .segment_size = size,
             .segments = norm.width() / size,
             .unaligned = size % pack != 0,
             .stages_output = size % pack != 0},  // until the lanes are known
            // A segment that starts inside a pack is covered by the aligned packs around it.
            ceil_div(size + pack - std::gcd(size, pack), pack)};
  rows.parameters.shifted_pitch = shifted_pitch(rows);
  return rows;
}

// More packs for each lane spread the cost of a row's reductions.
RowTiling choose_lanes(const Rows& rows, int packs) {
  const int fewest = std::min(tuned_or(rows.tuning.lanes_per_chunk, fewest_lanes(rows)), kWarpSize);
  RowTiling tiling = rows.segments;
  tiling.lanes_per_chunk = pow2_ceil(std::clamp<int64_t>(ceil_div(rows.packs_per_segment, packs), fewest, kWarpSize));
  tiling.stages_output = tiling.unaligned && tiling.lanes_per_chunk < kWarpSize;
  return tiling;
}

RowTiling with_chunks(const Rows& rows, RowTiling tiling, int64_t chunks, int most_packs) {
  const int64_t all = rows.packs_per_segment;
  // Cuts fall between cache lines, so that no two warps write one.
  const int64_t wanted = chunks == 1 ? all : round_up<int64_t>(ceil_div(all, chunks), kPacksPerLine);
  const auto packs = static_cast<int>(std::min(wanted, int64_t{tiling.lanes_per_chunk} * most_packs));
  tiling.chunk_size = packs * pack_size(rows.norm);
  tiling.chunks_per_segment = ceil_div(all, packs);
  return tiling;
}

RowTiling with_threads(RowTiling tiling, int threads_per_row, int threads) {
  tiling.threads_per_row = threads_per_row;
  tiling.rows_per_block = std::max(1, threads / threads_per_row);
  tiling.rows_per_warp = std::max(1, kWarpSize / threads_per_row);
  return tiling;
}

int packs_per_thread(const Rows& rows, const RowTiling& tiling) {
  return ceil_div(tiling.chunk_size / pack_size(rows.norm), tiling.lanes_per_chunk);
}

int threads_for_whole_row(const RowTiling& tiling) {
  const int64_t lanes = lanes_per_row(tiling);
  return static_cast<int>(lanes <= kWarpSize ? pow2_ceil(lanes) : round_up<int64_t>(lanes, kWarpSize));
}

int resident_threads(const Rows& rows, const RowTiling& tiling) {
  if (rows.is_persistent()) return kMaxThreads;
  const bool has_unaligned_parameters =
      rows.parameters.per_element && rows.norm.centred && tiling.unaligned && !tiling.scalar;
  return resident_row_threads(element_bytes(rows.norm), has_unaligned_parameters);
}

int block_threads(const Rows& rows, const RowTiling& tiling, int wanted) {
  // Each needs room for two packs of each input and of the result.
  const int fitting = rows.device.shared_per_block / (2 * kPackBytes * (rows.pass.input_count + 1));
  return std::min({resident_threads(rows, tiling), std::max(fitting / kWarpSize * kWarpSize, kMaxThreads),
                   round_up(tuned_or(rows.tuning.threads, wanted), kWarpSize)});
}

int packs_that_fit(const Rows& rows, const RowTiling& tiling, int threads, int blocks) {
  const int room = shared_bytes_for_each(rows.device, blocks) - kPolicy.rows.reserved_shared_bytes;
  const int tensors = rows.pass.input_count + (tiling.stages_output ? 1 : 0);
  const int spare = tiling.unaligned || rows.is_persistent() ? 1 : 0;  // for a pack that hangs over, or the statistics
  return std::max(1, room / (threads * kPackBytes * tensors) - spare);
}

RowPlan start_plan(const Rows& rows, const RowTiling& tiling) {
  return {{.threads = tiling.rows_per_block * tiling.threads_per_row,
           .packs_per_thread = packs_per_thread(rows, tiling),
           .slices = ceil_div(lanes_per_row(tiling), tiling.threads_per_row),
           .parameters = rows.parameters},
          tiling};
}

bool can_exchange(const Rows& rows, const RowPlan& plan) {
  return plan.slices > 1 && plan.slices <= kPolicy.exchange.max_partials && !rows.tuning.two_pass;
}

RowPlan with_shared_memory(const Rows& rows, RowPlan plan, int stages, bool exchanges) {
  const int exchanged = exchanges ? static_cast<int>(plan.slices) * partial_bytes(rows) : 0;
  const int tensor_bytes = warp_tile_packs(rows, plan) * kPackBytes;
  const int stats_bytes = rows.is_persistent() ? plan.tiling.rows_per_warp * kMaxStatFields * wide_bytes(rows.norm) : 0;
  const int stage_bytes = tensor_bytes * rows.pass.input_count + stats_bytes;
  plan.shared_memory = {.staging_offset = round_up(kThreadGroupSharedBytes + exchanged, kLineBytes),
                        .tensor_bytes = tensor_bytes,
                        .stage_bytes = stage_bytes,
                        .warp_bytes = stages * stage_bytes + (plan.tiling.stages_output ? tensor_bytes : 0),
                        .stages = stages};
  plan.shared_bytes = plan.shared_memory.staging_offset + plan.threads / kWarpSize * plan.shared_memory.warp_bytes;
  return plan;
}

RowPlan plan_rows(const Problem& problem) {
  const Rows rows = cut_into_segments(problem);
  return rows.is_persistent() ? plan_persistent_rows(rows) : plan_short_lived_rows(rows);
}

}  // namespace norma::gpu
