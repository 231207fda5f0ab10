// The plan of the backward kernel whose blocks loop over rows.
#include <numeric>

#include "cuda/norm/plan/row_tiling.hpp"

namespace norma::gpu {
namespace {

constexpr const PersistentPolicy& policy = kPolicy.persistent;

bool is_small(const Rows& rows) { return rows.bytes() < kPolicy.rows.small_bytes; }

int choose_packs(const Rows& rows, int threads) {
  const Norm& norm = rows.norm;
  const int in_registers = packs_in_registers(element_bytes(norm), norm.centred ? Centre::mean : Centre::zero,
                                              norm.silu ? Extras::mask_or_silu : Extras::none, rows.pass.saves);
  const int64_t enough =
      std::max(ceil_div(rows.packs_per_segment, threads), rows.packs_to_fill(policy.threads_to_fill_sm));
  return std::min({in_registers, packs_that_fit(rows, rows.segments, threads, 1),
                   tuned_or(rows.tuning.packs, std::min<int64_t>(enough, kMaxPersistentPacks))});
}

RowTiling choose_tiling(const Rows& rows) {
  const auto threads_near = [&](int wanted) { return block_threads(rows, rows.segments, wanted); };
  const bool is_small_call = is_small(rows) && rows.packs_per_segment <= policy.small_call_segment;
  const int threads = threads_near(is_small_call ? policy.small_call_threads : kMaxThreads);
  const int packs = choose_packs(rows, threads);
  const auto cut_into = [&](int64_t chunks) { return with_chunks(rows, choose_lanes(rows, packs), chunks, packs); };
  const int64_t chunks = ceil_div(rows.packs_per_segment, int64_t{kWarpSize} * packs);
  const int warps = threads / kWarpSize;
  if (chunks > warps) {
    const int slice = threads_near(rows.norm.centred ? policy.centred_slice_threads : policy.uncentred_slice_threads);
    return with_threads(cut_into(round_up<int64_t>(chunks, slice / kWarpSize)), slice, slice);
  }
  RowTiling tiling = cut_into(chunks);
  if (chunks > 1) {
    // Warps that are too few for another row take a share of the work, if that shortens it.
    const RowTiling finer = cut_into(warps / (warps / chunks));
    if (packs_per_thread(rows, finer) != packs_per_thread(rows, tiling)) tiling = finer;
  }
  const bool is_short = chunks == 1 && !tiling.unaligned;
  return with_threads(tiling, threads_for_whole_row(tiling),
                      is_short ? threads_near(policy.short_row_threads) : threads);
}

/// Enough stages for the loads in flight. One more is being worked on, and in an exchange or with unaligned rows,
/// another is waiting.
RowPlan with_stages(const Rows& rows, const RowPlan& plan, bool exchanges) {
  const auto with = [&](int stages) { return with_shared_memory(rows, plan, stages, exchanges); };
  const int blocks = kMaxThreads / plan.threads;
  const int bytes_per_stage = blocks * plan.threads / kWarpSize * with(1).shared_memory.stage_bytes;
  const int wanted = ceil_div(policy.bytes_in_flight, bytes_per_stage) + (exchanges || plan.tiling.unaligned ? 2 : 1);
  int stages = std::min(kMaxStages, tuned_or(rows.tuning.stages, wanted));
  while (stages > 1 && with(stages).shared_bytes > shared_bytes_for_each(rows.device, blocks)) --stages;
  return with(stages);
}

int64_t partial_grad_bytes(const Rows& rows, int64_t partial_rows) {
  return partial_rows * rows.segments.width * (rows.norm.centred ? 2 : 1) * wide_bytes(rows.norm);
}

/// The row stride, a multiple of `period`, that fills as few waves as it can. If that rounding leaves many SMs idle,
/// another wave is worth its partial gradients.
int64_t fill_waves(const Rows& rows, int64_t resident_rows, int64_t period) {
  const int64_t fewest = ceil_div(rows.norm.rows(), resident_rows * policy.max_steps);
  const auto rows_in = [&](int64_t waves) { return std::max(period, waves * resident_rows / period * period); };
  for (int64_t waves = fewest; waves < fewest + policy.wave_counts; ++waves) {
    if (partial_grad_bytes(rows, rows_in(waves)) > kPolicy.rows.scratch_bytes) break;
    const int64_t room = waves * resident_rows;
    if ((room - rows_in(waves)) * policy.idle_divisor <= room) return rows_in(waves);
  }
  return rows_in(fewest);
}

Persistent choose_steps(const Rows& rows, const RowPlan& plan, int64_t resident) {
  const Norm& norm = rows.norm;
  const RowTiling& tiling = plan.tiling;
  // Rows that are a multiple of this apart have the same alignment and the same parameters.
  const int64_t pack = pack_size(norm), period = std::lcm(pack / std::gcd(tiling.width, pack), norm.groups);
  const int64_t resident_rows = std::max<int64_t>(1, resident / plan.slices) * tiling.rows_per_block;
  const int64_t one_wave = ceil_div(norm.rows(), fill_waves(rows, resident_rows, period));
  const bool in_waves = tiling.lanes_per_chunk < kWarpSize && !tiling.unaligned && norm.groups == 1 &&
                        tiling.width >= policy.min_width_for_waves && one_wave >= policy.min_steps_for_waves;
  const int steps =
      std::min(policy.max_steps, tuned_or(rows.tuning.steps, in_waves ? policy.steps_in_waves : one_wave));
  const int64_t row_stride = std::min(norm.rows(), round_up(ceil_div(norm.rows(), steps), period));
  return {.enabled = true,
          .row_stride = row_stride,
          .steps = static_cast<int>(ceil_div(norm.rows(), row_stride)),
          .sums_in_block = tiling.rows_per_block > 1 && norm.groups == 1};
}

/// A small call saves a launch by it. A few huge unaligned rows save a partial row for each alignment.
bool pays_to_sum_by_column(const Rows& rows, const RowPlan& plan, int64_t partial_rows) {
  const Norm& norm = rows.norm;
  if (norm.groups > 1 || norm.positions > 1 || norm.silu || partial_rows == 1) return false;
  if (plan.slices == 1)
    return is_small(rows) && norm.rows() <= policy.max_rows_for_column_sums && rows.tuning.steps == 0;
  const int64_t scratch_limit = std::max(kPolicy.rows.scratch_bytes, rows.bytes() / kPolicy.rows.scratch_divisor);
  const int64_t exchanged_bytes = norm.rows() * plan.slices * partial_bytes(rows);
  return partial_grad_bytes(rows, partial_rows) + exchanged_bytes > scratch_limit;
}

}  // namespace

RowPlan plan_persistent_rows(const Rows& rows) {
  const Norm& norm = rows.norm;
  RowPlan plan = start_plan(rows, choose_tiling(rows));
  const bool may_exchange = can_exchange(rows, plan) && rows.device.cooperative;
  plan = with_stages(rows, plan, may_exchange);
  const int64_t resident = resident_blocks(rows.device, kMaxThreads, plan);
  plan.persistent = choose_steps(rows, plan, resident);
  plan.group_batches = ceil_div(plan.persistent.row_stride, plan.tiling.rows_per_block);

  const int64_t partial_rows =
      plan.persistent.sums_in_block ? plan.group_batches : plan.persistent.row_stride / norm.groups;
  const bool by_column = pays_to_sum_by_column(rows, plan, partial_rows);
  plan.parameters.sums_by_column = by_column;
  plan.parameters.sums = by_column ? plan_parameter_sums(rows, norm.rows(), 1, plan.threads)
                                   : plan_parameter_sums(rows, partial_rows, norm.positions);

  plan = with_strategy(plan, may_exchange && !by_column ? resident : 0, rows.tuning);
  const bool exchanges = plan.strategy == Strategy::multi_block;
  const int stages = std::min(plan.shared_memory.stages, plan.persistent.steps);
  if (exchanges) {
    plan.exchange.cooperative = true;  // a persistent block cannot go back for the slice of one that has not started
    plan.blocks = std::min(plan.blocks, resident / plan.slices * plan.slices);
    // One stage waits for its sums while the next is summed, and a third must be loading.
    plan.persistent.lag = stages >= 3 ? 1 : 0;
  }
  plan = with_shared_memory(rows, plan, stages, exchanges);
  if (by_column) plan.shared_bytes = std::max(plan.shared_bytes, plan.parameters.sums.shared_bytes);
  return plan;
}

}  // namespace norma::gpu
