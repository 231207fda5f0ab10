// The plan of the row kernels whose blocks stage one slice in shared memory and end.
#include "cuda/norm/plan/row_tiling.hpp"

namespace norma::gpu {
namespace {

constexpr ShortLivedPolicy policy;

/// A thread that goes element by element can put each result in the place of its x.
bool needs_room_for_results(const Rows& rows, const RowTiling& tiling) {
  return tiling.stages_output && !((tiling.scalar || tiling.by_element) && rows.norm.x_dtype == rows.norm.y_dtype);
}

int fitting_packs(const Rows& rows, const RowTiling& tiling, int threads, int blocks) {
  return packs_that_fit(rows, rows.pass.input_count + (needs_room_for_results(rows, tiling) ? 1 : 0), threads, blocks);
}

/// The packs for each thread, where the tensor is large enough to fill the GPU with them.
int usual_packs(const Rows& rows) {
  const bool reads_x_alone = rows.pass.input_count == 1;
  const int64_t length = rows.packs_per_segment;
  if (rows.segments.by_element) {
    if (length <= policy.two_lane_segment)
      return static_cast<int>(std::max<int64_t>(policy.max_packs, ceil_div(length, 2)));
    return length <= int64_t{policy.many_lanes} * policy.packs ? policy.packs : policy.unaligned_packs;
  }
  if (rows.segments.unaligned) {
    return reads_x_alone && element_bytes(rows.norm) == 2 ? policy.unaligned_16bit_packs : policy.unaligned_packs;
  }
  // A warp for each of many short channels would make the block too large.
  const int64_t warp_packs = int64_t{kWarpSize} * policy.packs;
  if (length <= warp_packs && 2 * length > warp_packs && rows.segments.segments * kWarpSize > kMaxThreads)
    return 2 * policy.packs;
  if (!reads_x_alone) return policy.packs;
  const bool fits_one_wave = rows.packs_to_fill(policy.threads_to_fill_sm) <= policy.one_wave_packs;
  if (length > policy.long_segment && fits_one_wave && !rows.is_batch_invariant()) return policy.one_wave_packs;
  const bool is_medium = length > policy.short_segment && length <= policy.medium_segment;
  return is_medium || rows.segments.segments > 1 || rows.pass.run_length != 0 ? policy.medium_row_packs : policy.packs;
}

/// A small tensor is spread over the SMs, with fewer packs for each thread.
int packs_to_spread(const Rows& rows) {
  return static_cast<int>(std::clamp<int64_t>(rows.packs_to_fill(policy.threads_to_fill_sm), 1, usual_packs(rows)));
}

int bounded_packs(const Rows& rows, int wanted) {
  const int fitting = fitting_packs(rows, rows.segments, block_threads(rows, policy.threads), 1);
  return std::min(fitting, tuned_or(std::min(rows.tuning.packs, policy.max_packs), wanted));
}

/// In a short unaligned row, the packs at the ends would be most of the work, so one thread takes it.
std::optional<RowTiling> fit_one_thread(const Rows& rows) {
  const Norm& norm = rows.norm;
  const bool has_kernel = !norm.has_mask_or_silu() && rows.pass.saves == Saves::input && norm.x_dtype == norm.y_dtype &&
                          norm.x_dtype != DType::f64;
  const bool is_tiny =
      rows.packs_to_fill(policy.threads_to_fill_sm) == 0 && rows.tuning.packs == 0 && !rows.is_batch_invariant();
  const int widest =
      is_tiny ? pack_size(norm) : policy.scalar_thread_bytes / (rows.pass.input_count + 1) / element_bytes(norm);
  RowTiling tiling = rows.segments;
  if (!has_kernel || tiling.width % pack_size(norm) == 0 || tiling.segments > 1 || tiling.width > widest) return {};
  if (rows.tuning.lanes_per_chunk != 0) return {};
  tiling.scalar = true;
  tiling.lanes_per_chunk = 1;
  return with_chunks(rows, tiling, 1, static_cast<int>(rows.packs_per_segment));
}

/// One block takes the row if it can, with more packs for each thread if it must, and as a last resort alone on its
/// SM. Even that is faster than waiting for other blocks.
std::optional<RowTiling> fit_one_block(const Rows& rows, int packs) {
  const RowTiling tiling = choose_lanes(rows, packs);
  const int64_t warp_packs = int64_t{kWarpSize} * packs;
  const int64_t nearest_chunks = std::max<int64_t>(1, (rows.packs_per_segment + warp_packs / 2) / warp_packs);
  const int resident = rows.resident_threads();
  for (const int blocks : policy.blocks_per_sm) {
    if (blocks == 1 && (tiling.by_element || (rows.pass.backward && rows.norm.has_mask_or_silu()))) break;
    const int threads =
        std::min(block_threads(rows, resident), resident / std::max(blocks, rows.pass.backward ? 2 : 1));
    const int64_t chunks = std::min(nearest_chunks, threads / tiling.lanes_per_chunk / tiling.segments);
    if (chunks == 0) continue;
    const auto used = static_cast<int>(round_up<int64_t>(chunks * tiling.segments * tiling.lanes_per_chunk, kWarpSize));
    const bool stays_near = rows.tuning.packs != 0 || blocks == policy.blocks_per_sm.front();
    const int most_packs = std::min(stays_near ? packs + packs / 2 : policy.max_packs,
                                    fitting_packs(rows, tiling, std::max(used, policy.threads / blocks), blocks));
    if (chunks * tiling.lanes_per_chunk * most_packs < rows.packs_per_segment) continue;
    const RowTiling cut = with_chunks(rows, tiling, chunks, most_packs);
    const int fitting = fitting_packs(rows, cut, std::max(threads_for_whole_row(cut), policy.threads), 1);
    if (packs_per_thread(rows, cut) <= fitting) return cut;
  }
  return {};
}

Form form_of(const Rows& rows, const RowTiling& tiling, int64_t slices) {
  if (tiling.scalar) return Form::scalar;
  if (tiling.by_element) return Form::by_element;
  if (tiling.unaligned || rows.tuning.plain_copies) return Form::any;
  return slices == 1 && rows.pass.backward ? Form::plain : Form::aligned;
}

/// Fills a block with whole rows. A warp whose rows are short takes several sets of them in turn.
RowTiling with_whole_rows(const Rows& rows, RowTiling tiling, int packs) {
  const int threads_per_row = threads_for_whole_row(tiling);
  const int wanted = threads_per_row > kWarpSize ? policy.multi_warp_row_threads : policy.short_row_threads;
  const int64_t to_fill = round_up<int64_t>(ceil_div(tiling.rows * threads_per_row, rows.device.sm_count), kWarpSize);
  const int most =
      static_cast<int>(std::min<int64_t>(tiling.scalar ? policy.max_scalar_threads : policy.threads, to_fill));
  tiling = with_threads(tiling, threads_per_row, std::min(block_threads(rows, wanted), most));
  if (threads_per_row > kWarpSize || (form_of(rows, tiling, 1) == Form::aligned && !rows.norm.has_mask_or_silu()))
    return tiling;
  const int fitting = fitting_packs(rows, tiling, tiling.rows_per_block * threads_per_row, 1);
  tiling.warp_steps = std::max(1, std::min(packs, fitting) / packs_per_thread(rows, tiling));
  return tiling;
}

bool has_huge_parameters(const Rows& rows) {
  return rows.parameters.per_element && rows.pass.has_parameters &&
         rows.segments.width * element_bytes(rows.norm) > policy.huge_parameter_bytes;
}

const RowSlicePolicy& slice_policy(const Rows& rows) {
  if (has_huge_parameters(rows)) return policy.huge_parameter_slices;
  if (rows.pass.backward) return policy.backward_slices;
  if (rows.segments.by_element) return policy.by_element_slices;
  return rows.norm.centred && rows.parameters.per_element ? policy.layer_norm_slices : policy.forward_slices;
}

RowTiling cut_into_slices(const Rows& rows, int packs) {
  const RowSlicePolicy& slices = slice_policy(rows);
  RowTiling tiling = choose_lanes(rows, packs);
  const int threads = std::min(int{kMaxThreads}, block_threads(rows, slices.threads));
  if (rows.tuning.packs == 0 && packs == usual_packs(rows) && tiling.lanes_per_chunk == kWarpSize)
    packs = std::min(slices.packs, fitting_packs(rows, tiling, threads, policy.slices_per_sm));
  packs = std::min(packs, fitting_packs(rows, tiling, threads, 1));
  tiling = choose_lanes(rows, packs);

  const int warps = threads / kWarpSize;
  const int64_t chunks = ceil_div(rows.packs_per_segment, int64_t{tiling.lanes_per_chunk} * packs);
  const bool has_chunk_per_warp = tiling.segments == 1 && tiling.lanes_per_chunk == kWarpSize;
  tiling = with_chunks(rows, tiling, has_chunk_per_warp ? round_up<int64_t>(chunks, warps) : chunks, packs);
  const auto threads_per_row =
      static_cast<int>(kWarpSize * even_share(ceil_div<int64_t>(lanes_per_row(tiling), kWarpSize), warps));
  return with_threads(tiling, threads_per_row, threads_per_row);
}

RowTiling choose_tiling(const Rows& rows) {
  const int spread = bounded_packs(rows, packs_to_spread(rows));
  const int packs = rows.is_batch_invariant() ? bounded_packs(rows, usual_packs(rows)) : spread;
  if (const auto tiling = fit_one_thread(rows)) return with_whole_rows(rows, *tiling, spread);
  if (const auto tiling = fit_one_block(rows, packs)) return with_whole_rows(rows, *tiling, spread);
  return cut_into_slices(rows, packs);
}

/// The packs of the longest warp tile.
int warp_tile_packs(const Rows& rows, const RowPlan& plan) {
  const RowTiling& tiling = plan.tiling;
  const int pack = pack_size(rows.norm);
  if (tiling.chunks_per_segment > 1 && tiling.segments == 1)
    return tiling.chunk_size / pack + (tiling.by_element ? 1 : 0);
  const bool has_whole_rows = tiling.threads_per_row <= kWarpSize && plan.slices == 1;
  const int64_t chunk = std::min<int64_t>(tiling.segment_size, tiling.chunk_size);
  const int64_t elements = has_whole_rows ? tiling.width * tiling.rows_per_warp * tiling.warp_steps
                                          : chunk * (kWarpSize / tiling.lanes_per_chunk);
  return static_cast<int>(ceil_div(elements + (tiling.unaligned ? pack - 1 : 0), pack));
}

RowPlan with_shared_memory(const Rows& rows, RowPlan plan, bool exchanges) {
  const int exchanged = exchanges ? static_cast<int>(plan.slices) * partial_bytes(rows) : 0;
  const int tensor_bytes = warp_tile_packs(rows, plan) * kPackBytes, input_bytes = tensor_bytes * rows.pass.input_count;
  const bool has_room = needs_room_for_results(rows, plan.tiling);
  plan.shared_memory = {.staging_offset = round_up(kThreadGroupSharedBytes + exchanged, kLineBytes),
                        .tensor_bytes = tensor_bytes,
                        .results_offset = has_room ? input_bytes : 0,
                        .warp_bytes = input_bytes + (has_room ? tensor_bytes : 0)};
  plan.shared_bytes = plan.shared_memory.staging_offset + plan.threads / kWarpSize * plan.shared_memory.warp_bytes;
  return plan;
}

}  // namespace

RowPlan plan_short_lived_rows(const Rows& rows) {
  const RowTiling tiling = choose_tiling(rows);
  RowPlan plan{{.threads = tiling.rows_per_block * tiling.threads_per_row,
                .packs_per_thread = packs_per_thread(rows, tiling),
                .slices = ceil_div(lanes_per_row(tiling), tiling.threads_per_row),
                .parameters = rows.parameters},
               tiling,
               rows.pass.step,
               rows.pass.run_length};
  plan.form = form_of(rows, tiling, plan.slices);
  plan.group_batches = ceil_div(rows.norm.rows(), int64_t{tiling.rows_per_block} * tiling.warp_steps);

  const bool may_exchange = can_exchange(rows, plan) && !has_huge_parameters(rows);
  plan = with_shared_memory(rows, plan, may_exchange);
  const int64_t resident =
      may_exchange ? resident_blocks(rows.device, resident_row_threads(element_bytes(rows.norm), true), plan) : 0;
  plan = with_strategy(plan, resident, rows.tuning);
  if (plan.strategy == Strategy::two_pass) plan = with_shared_memory(rows, plan, false);
  if (plan.strategy == Strategy::multi_block) {
    plan.exchange.in_cluster = fits_cluster(rows, plan.slices);
    plan.exchange.lookahead =
        (resident + plan.slices) / (kExchangePolicy.lookahead_wave_divisor * plan.slices) * tiling.width;
  }

  plan.parameters.sums = plan_parameter_sums(with_runs_as_groups(rows), rows.norm.samples,
                                             plan.parameters.per_group ? 1 : tiling.chunks_per_segment);
  return plan;
}

}  // namespace norma::gpu
