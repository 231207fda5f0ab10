// The plan of the row kernels whose blocks are short-lived.
#include <optional>

#include "cuda/norm/plan/row_tiling.hpp"

namespace norma::gpu {
namespace {

constexpr const ShortLivedPolicy& policy = kPolicy.short_lived;

/// The packs for each thread, where the tensor is large enough to fill the GPU with them.
int usual_packs(const Rows& rows) {
  const bool reads_x_alone = rows.pass.input_count == 1;
  if (rows.segments.unaligned) {
    return reads_x_alone && element_bytes(rows.norm) == 2 ? policy.unaligned_16bit_packs : policy.unaligned_packs;
  }
  if (!reads_x_alone) return policy.packs;
  const int64_t length = rows.packs_per_segment;
  const bool fits_one_wave = rows.packs_to_fill(policy.threads_to_fill_sm) <= policy.one_wave_packs;
  if (length > policy.long_segment && fits_one_wave) return policy.one_wave_packs;
  const bool is_medium = length > policy.short_segment && length <= policy.medium_segment;
  return is_medium || rows.segments.segments > 1 ? policy.medium_row_packs : policy.packs;
}

int choose_packs(const Rows& rows) {
  const int64_t wanted = std::clamp<int64_t>(rows.packs_to_fill(policy.threads_to_fill_sm), 1, usual_packs(rows));
  const int fitting = packs_that_fit(rows, rows.segments, block_threads(rows, rows.segments, policy.threads), 1);
  return std::min({policy.max_packs, fitting, tuned_or(rows.tuning.packs, wanted)});
}

bool has_huge_parameters(const Rows& rows) {
  // With two rows, a second pass would read the parameters as often.
  return rows.parameters.per_element && rows.norm.rows() > 2 &&
         rows.segments.width * element_bytes(rows.norm) > policy.huge_parameter_bytes;
}

/// In a short unaligned row, the packs at the ends would be most of the work, so one thread takes it.
std::optional<RowTiling> fit_one_thread(const Rows& rows) {
  const Norm& norm = rows.norm;
  const bool has_kernel = !norm.has_mask_or_silu() && rows.pass.saves == Saves::input && norm.x_dtype == norm.y_dtype &&
                          norm.x_dtype != DType::f64;
  const bool is_tiny = rows.packs_to_fill(policy.threads_to_fill_sm) == 0 && rows.tuning.packs == 0;
  const int widest =
      is_tiny ? pack_size(norm) : policy.scalar_thread_bytes / (rows.pass.input_count + 1) / element_bytes(norm);
  RowTiling tiling = rows.segments;
  if (!has_kernel || !tiling.unaligned || tiling.segments > 1 || tiling.width > widest) return {};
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
  const int resident = resident_threads(rows, tiling);
  for (const int blocks : policy.blocks_per_sm) {
    const int threads =
        std::min(block_threads(rows, tiling, resident), resident / std::max(blocks, rows.pass.backward ? 2 : 1));
    const int64_t chunks = std::min(nearest_chunks, threads / tiling.lanes_per_chunk / tiling.segments);
    if (chunks == 0) continue;
    const auto used = static_cast<int>(round_up<int64_t>(chunks * tiling.segments * tiling.lanes_per_chunk, kWarpSize));
    const bool stays_near = rows.tuning.packs != 0 || blocks == policy.blocks_per_sm.front();
    const int most_packs = std::min(stays_near ? packs + packs / 2 : policy.max_packs,
                                    packs_that_fit(rows, tiling, std::max(used, policy.threads / blocks), blocks));
    if (chunks * tiling.lanes_per_chunk * most_packs < rows.packs_per_segment) continue;
    const RowTiling cut = with_chunks(rows, tiling, chunks, most_packs);
    const int fitting = packs_that_fit(rows, cut, std::max(threads_for_whole_row(cut), policy.threads), 1);
    if (packs_per_thread(rows, cut) <= fitting) return cut;
  }
  return {};
}

/// Fills a block with whole rows. A warp whose rows are short takes several sets of them in turn.
RowTiling with_whole_rows(const Rows& rows, RowTiling tiling, int packs) {
  const int threads_per_row = threads_for_whole_row(tiling);
  const int short_row_threads = tiling.unaligned ? policy.unaligned_row_threads : policy.threads;
  const int wanted = threads_per_row > kWarpSize ? policy.multi_warp_row_threads : short_row_threads;
  const int most = tiling.scalar ? policy.max_scalar_threads : policy.threads;
  tiling = with_threads(tiling, threads_per_row, std::min(block_threads(rows, tiling, wanted), most));
  if (threads_per_row > kWarpSize) return tiling;
  const int fitting = packs_that_fit(rows, tiling, tiling.rows_per_block * threads_per_row, 1);
  tiling.warp_steps = std::max(1, std::min(packs, fitting) / packs_per_thread(rows, tiling));
  return tiling;
}

RowTiling cut_into_slices(const Rows& rows, int packs) {
  const bool is_huge = has_huge_parameters(rows);
  RowTiling tiling = choose_lanes(rows, packs);
  const int threads = block_threads(rows, tiling, is_huge ? policy.huge_parameter_threads : policy.slice_threads);
  if (rows.tuning.packs == 0 && packs == usual_packs(rows) && tiling.lanes_per_chunk == kWarpSize) {
    const int usual = rows.pass.backward ? policy.backward_slice_packs : policy.forward_slice_packs;
    packs = std::min(is_huge ? policy.huge_parameter_packs : usual,
                     packs_that_fit(rows, tiling, threads, policy.slices_per_sm));
  }
  packs = std::min(packs, packs_that_fit(rows, tiling, threads, 1));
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
  const int packs = choose_packs(rows);
  if (const auto tiling = fit_one_thread(rows)) return with_whole_rows(rows, *tiling, packs);
  if (const auto tiling = fit_one_block(rows, packs)) return with_whole_rows(rows, *tiling, packs);
  return cut_into_slices(rows, packs);
}

}  // namespace

RowPlan plan_short_lived_rows(const Rows& rows) {
  const RowTiling tiling = choose_tiling(rows);
  RowPlan plan = start_plan(rows, tiling);
  plan.persistent.row_stride = rows.norm.rows();
  plan.group_batches = ceil_div(rows.norm.rows(), int64_t{tiling.rows_per_block} * tiling.warp_steps);

  const bool may_exchange = can_exchange(rows, plan) && !has_huge_parameters(rows);
  plan = with_shared_memory(rows, plan, 1, may_exchange);
  const int64_t resident = may_exchange ? resident_blocks(rows.device, resident_threads(rows, tiling), plan) : 0;
  plan = with_strategy(plan, resident, rows.tuning);
  if (plan.strategy == Strategy::two_pass) plan = with_shared_memory(rows, plan, 1, false);
  // Parameters for each element would queue behind what L2 fetches ahead.
  if (plan.strategy == Strategy::multi_block && !plan.parameters.per_element) {
    plan.exchange.lookahead = (resident + plan.slices) / (policy.lookahead_wave_divisor * plan.slices) * tiling.width;
  }

  if (tiling.scalar) plan.parameters.shifted_pitch = 0;
  plan.parameters.sums =
      plan_parameter_sums(rows, rows.norm.samples, plan.parameters.per_group ? 1 : tiling.chunks_per_segment);
  return plan;
}

}  // namespace norma::gpu
