#include "cuda/norm/plan/row_tiling.hpp"

#include <numeric>

namespace norma::gpu {
namespace {

constexpr int kPacksPerLine = kLineBytes / kPackBytes, kPacksPerSector = kSectorBytes / kPackBytes;

/// Parameters for each element pay when channels are short and many samples share them. In backward they also stand in
/// for partial gradients, one for each sample and channel, that would take too much memory.
bool pays_to_repeat_weights(const Problem& problem) {
  constexpr RowPolicy policy;
  const Norm& norm = problem.norm;
  if (norm.positions == 1) return true;
  const bool is_short = norm.positions <= int64_t{policy.short_channel_packs} * pack_size(norm);
  if (is_short && norm.samples >= policy.samples_for_short_channels) return true;
  return problem.pass.backward && norm.positions < policy.medium_channel_positions &&
         norm.samples >= policy.samples_for_medium_channels &&
         norm.samples * norm.all_channels() * 2 * wide_bytes(norm) > policy.parameter_scratch_bytes;
}

/// Lanes that write straight to memory stay together, to write whole sectors: two sectors if the chunk is long enough,
/// and a cache line if chunks start inside a sector.
int fewest_lanes(const Rows& rows) {
  if (rows.segments.unaligned || rows.packs_per_segment == 1) return 1;
  if (rows.packs_per_segment < kPacksPerLine) return kPacksPerSector;
  return rows.packs_per_segment % kPacksPerSector == 0 ? 2 * kPacksPerSector : kPacksPerLine;
}

/// A kernel for whole packs is compiled for the usual variants alone. The rare ones take their rows as unaligned.
bool has_aligned_kernel(const Problem& problem) {
  const auto& [norm, pass, device, tuning] = problem;
  if (norm.width() % pack_size(norm) != 0 || norm.x_dtype == DType::f64) return false;
  return !tuning.plain_copies && (!pass.backward || !norm.silu || pass.step == Step::silu);
}

Rows cut_into_segments(const Problem& problem) {
  const Norm& norm = problem.norm;
  const Pass& pass = problem.pass;
  const bool masked = norm.padding != nullptr;
  // Without parameters, unaligned rows too go by columns in the forward pass, to have the same bits in any batch.
  const bool is_bare = !pass.backward && !pass.has_parameters && !norm.has_mask_or_silu();
  const bool needs_columns = pass.saves == Saves::output || pass.step != Step::none || pass.run_length != 0 ||
                             (is_bare && norm.width() % pack_size(norm) != 0);
  const bool per_group = !needs_columns && (!pass.has_parameters || norm.channels == 1);
  const bool per_element = needs_columns || (!per_group && !masked && pays_to_repeat_weights(problem));
  const int64_t size = per_element || (per_group && !masked) ? norm.width() : norm.positions;
  const int64_t pack = pack_size(norm);
  Rows rows{problem,
            {.per_element = per_element, .per_group = per_group},
            {.rows = norm.rows(),
             .width = norm.width(),
             .elements = norm.rows() * norm.width(),
             .segment_size = size,
             .segments = norm.width() / size,
             .unaligned = size % pack != 0,
             .stages_output = size % pack != 0},  // until the lanes are known
            // A segment that starts inside a pack is covered by the aligned packs around it.
            ceil_div(size + pack - std::gcd(size, pack), pack)};
  return per_element && !has_aligned_kernel(problem) ? as_unaligned(rows) : rows;
}

}  // namespace

Rows as_unaligned(Rows rows) {
  rows.segments.unaligned = true;
  if (rows.pass.backward) return rows;
  rows.segments.by_element = rows.segments.stages_output = true;
  rows.packs_per_segment = ceil_div(rows.segments.width, pack_size(rows.norm));
  return rows;
}

// More packs for each lane spread the cost of a row's reductions.
RowTiling choose_lanes(const Rows& rows, int packs) {
  const int fewest = std::min(tuned_or(rows.tuning.lanes_per_chunk, fewest_lanes(rows)), kWarpSize);
  RowTiling tiling = rows.segments;
  tiling.lanes_per_chunk = pow2_ceil(std::clamp<int64_t>(ceil_div(rows.packs_per_segment, packs), fewest, kWarpSize));
  tiling.stages_output &= tiling.by_element || tiling.lanes_per_chunk < kWarpSize;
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

int threads_to_hold(const Rows& rows, int packs) {
  const int64_t threads = std::min<int64_t>(ceil_div(rows.packs_per_row(), packs), int64_t{2} * kMaxBlockThreads);
  if (threads > kWarpSize) return round_up(static_cast<int>(threads), kWarpSize);
  const int fewest = rows.pass.step == Step::rotary ? 1 : tuned_or(rows.tuning.lanes_per_chunk, fewest_lanes(rows));
  return pow2_ceil(std::clamp<int64_t>(fewest, threads, kWarpSize));
}

RowPlan plan_without_chunks(const Rows& rows, int packs, int threads_per_row, int threads) {
  RowTiling tiling = with_threads(rows.segments, threads_per_row, threads);
  tiling.pack_stride =
      rows.pass.step == Step::rotary ? static_cast<int>(tiling.width / 2) : threads_per_row * pack_size(rows.norm);
  tiling.stages_output &= threads_per_row < kWarpSize;
  return {
      {.threads = tiling.rows_per_block * threads_per_row, .packs_per_thread = packs, .parameters = rows.parameters},
      tiling,
      rows.pass.step,
      rows.pass.run_length};
}

int packs_per_thread(const Rows& rows, const RowTiling& tiling) {
  return ceil_div(tiling.chunk_size / pack_size(rows.norm), tiling.lanes_per_chunk);
}

int threads_for_whole_row(const RowTiling& tiling) {
  const int64_t lanes = lanes_per_row(tiling);
  return static_cast<int>(lanes <= kWarpSize ? pow2_ceil(lanes) : round_up<int64_t>(lanes, kWarpSize));
}

int block_threads(const Rows& rows, int wanted) {
  const int most = rows.is_persistent() ? kMaxThreads : rows.resident_threads();
  // Each needs room for two packs of each input and of the result.
  const int fitting =
      rows.device.shared_per_block / (2 * kPackBytes * (rows.pass.input_count + 1)) / kWarpSize * kWarpSize;
  return std::min({most, std::max(fitting, kMaxThreads), round_up(tuned_or(rows.tuning.threads, wanted), kWarpSize)});
}

int packs_that_fit(const Rows& rows, int tensors, int threads, int blocks) {
  const int room = shared_bytes_for_each(rows.device, blocks) - kRowPolicy.reserved_shared_bytes;
  const int spare = rows.segments.unaligned ? 1 : 0;  // for a pack that hangs over
  return std::max(1, room / (threads * kPackBytes * tensors) - spare);
}

Problem with_runs_as_groups(Problem problem) {
  if (problem.pass.run_length != 0) problem.norm.groups = problem.norm.rows() / problem.pass.run_length;
  return problem;
}

bool can_exchange(const Rows& rows, const RowPlan& plan) {
  return plan.slices > 1 && plan.slices <= kExchangePolicy.max_partials && !rows.tuning.two_pass;
}

RowPlan plan_rows(const Problem& problem) {
  const Rows rows = cut_into_segments(problem);
  if (const auto plan = plan_rows_in_registers(rows)) return *plan;
  const auto plan = rows.is_persistent() ? plan_persistent_rows : plan_short_lived_rows;
  const RowPlan usual = plan(rows);
  const bool is_rare = problem.pass.saves == Saves::output || problem.norm.x_dtype != problem.norm.y_dtype;
  return is_rare && rows.parameters.per_element && usual.form == Form::aligned ? plan(as_unaligned(rows)) : usual;
}

bool can_fuse_step(const Problem& problem) {
  const Step step = problem.pass.step;
  if (step == Step::none && !problem.pass.is_mixed) return true;
  const bool needs_centre = step == Step::scaled_add || step == Step::gelu;
  const bool has_centre = step == Step::none || step == Step::add || problem.norm.centred == needs_centre;
  if (!has_centre || !has_aligned_kernel(problem)) return false;
  const int64_t packs = problem.norm.width() / pack_size(problem.norm);
  if (step == Step::rotary && (packs % 2 != 0 || packs / 2 > kWarpSize)) return false;
  return plan_rows(problem).form == Form::plain;
}

bool can_overwrite_dy(const Problem& problem) {
  const RowPlan plan = plan_rows(problem);
  return plan.persistent.enabled && plan.form == Form::plain && !plan.parameters.sums_by_column;
}

}  // namespace norma::gpu
