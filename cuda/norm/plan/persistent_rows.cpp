// The plan of the backward pass whose blocks loop over rows.
#include <numeric>

#include "cuda/norm/plan/ring.hpp"
#include "cuda/norm/plan/row_tiling.hpp"

namespace norma::gpu {
namespace {

constexpr const PersistentPolicy& policy = kPolicy.persistent;
constexpr int kStagedResults = 2;  // for short unaligned rows

int register_packs(const Rows& rows) {
  const auto& [norm, pass, device, tuning] = static_cast<const Problem&>(rows);
  return packs_in_registers({element_bytes(norm), norm.centred, norm.silu, pass.saves == Saves::output, pass.step});
}

int staged_results(const RowTiling& tiling) { return tiling.stages_output ? kStagedResults : 0; }

int choose_packs(const Rows& rows, int threads) {
  const int64_t for_one_block = ceil_div(rows.packs_per_segment, threads);
  const int most = rows.segments.unaligned ? kMaxPersistentPacks : policy.packs;
  const int64_t usual = std::min<int64_t>(rows.packs_to_fill(policy.threads_to_fill_sm), most);
  const int64_t wanted = for_one_block <= register_packs(rows) ? std::max(for_one_block, usual) : most;
  const int results =
      rows.packs_per_segment < int64_t{kWarpSize} * kMaxPersistentPacks ? staged_results(rows.segments) : 0;
  return std::min({register_packs(rows), packs_that_fit(rows, rows.pass.input_count + results, threads, 1),
                   tuned_or(rows.tuning.packs, wanted)});
}

RowTiling choose_tiling(const Rows& rows) {
  if (rows.pass.step == Step::rotary) {
    RowTiling tiling = rows.segments;
    tiling.lanes_per_chunk = pow2_ceil(rows.packs_per_segment / 2);
    return with_threads(with_chunks(rows, tiling, 1, 2), tiling.lanes_per_chunk,
                        block_threads(rows, policy.short_row_threads));
  }
  const bool is_small_call = rows.is_small() && rows.packs_per_segment <= policy.small_call_segment;
  const int threads = block_threads(rows, is_small_call ? policy.small_call_threads : kMaxThreads);
  const int packs = choose_packs(rows, threads);
  const auto cut_into = [&](int64_t chunks) { return with_chunks(rows, choose_lanes(rows, packs), chunks, packs); };
  const int64_t chunks = ceil_div(rows.packs_per_segment, int64_t{kWarpSize} * packs);
  const int warps = threads / kWarpSize;
  if (chunks > warps) {
    const int64_t spare = round_up<int64_t>(chunks, policy.slice_threads / kWarpSize) - chunks;
    const int slice = block_threads(rows, policy.slice_threads / (spare * policy.spare_divisor > chunks ? 2 : 1));
    return with_threads(cut_into(round_up<int64_t>(chunks, slice / kWarpSize)), slice, slice);
  }
  RowTiling tiling = cut_into(chunks);
  if (chunks > 1) {
    // Warps that are too few for another row take a share of the work, if that shortens it.
    const RowTiling finer = cut_into(warps / (warps / chunks));
    if (packs_per_thread(rows, finer) != packs_per_thread(rows, tiling)) tiling = finer;
  }
  // A block takes no more rows than a run has, or than leaves some for each SM.
  const int threads_per_row = threads_for_whole_row(tiling);
  const int64_t enough_rows = std::min(ceil_div(tiling.rows, rows.device.sm_count),
                                       rows.pass.run_length != 0 ? rows.pass.run_length : tiling.rows);
  const int64_t enough = round_up<int64_t>(enough_rows * threads_per_row, kWarpSize);
  const int usual = chunks == 1 && !tiling.unaligned ? block_threads(rows, policy.short_row_threads) : threads;
  const bool may_shrink = rows.pass.run_length != 0;  // else the sums by column need the threads
  return with_threads(tiling, threads_per_row, may_shrink ? static_cast<int>(std::min<int64_t>(usual, enough)) : usual);
}

Copies choose_copies(const Rows& rows, int64_t stretch) {
  const Copies best = copies_for(rows.device, stretch * size_of(rows.norm.y_dtype));
  return std::min(best, rows.tuning.plain_copies ? Copies::plain : (rows.tuning.before_hopper ? Copies::async : best));
}

RowPlan with_ring(const Rows& rows, RowPlan plan, int stages, bool exchanges) {
  const RowTiling& tiling = plan.tiling;
  Persistent& persistent = plan.persistent;
  const int tile = persistent.slice_size * tiling.rows_per_block;
  persistent.tensor_bytes =
      round_up(tile * element_bytes(rows.norm) + (tiling.unaligned ? 2 * kPackBytes : 0), kLineBytes);
  persistent.values_offset = persistent.tensor_bytes * rows.pass.input_count;
  const int values = tiling.rows_per_block * (rows.norm.centred ? 3 : 1) + 2;
  const int exchanged = exchanges ? static_cast<int>(plan.slices) * partial_bytes(rows) : 0;
  const Copies copies = choose_copies(rows, tile);
  // Bulk copies take a warp for each input, and the statistics take a thread for each value.
  const int warps = plan.threads / kWarpSize, needed = rows.pass.input_count + ceil_div(values, kWarpSize);
  const int producers = copies == Copies::bulk && !rows.pass.strided ? std::min(warps, needed) : warps;
  persistent.ring = ring_at(kThreadGroupSharedBytes + exchanged, copies, producers, stages,
                            persistent.values_offset + values * wide_bytes(rows.norm));
  persistent.inputs = rows.pass.input_count;
  persistent.strided = rows.pass.strided;
  plan.shared_bytes = persistent.ring.end() + staged_results(tiling) * persistent.tensor_bytes;
  return plan;
}

/// Enough stages for the loads in flight. One more is being worked on, and in an exchange others wait for their sums.
RowPlan with_stages(const Rows& rows, const RowPlan& plan, bool exchanges) {
  const auto with = [&](int stages) { return with_ring(rows, plan, stages, exchanges); };
  const int blocks = kMaxThreads / plan.threads;
  const int loading = ceil_div(bytes_in_flight(rows.device), blocks * with(1).persistent.values_offset);
  const int lag = exchanges ? tuned_or(rows.tuning.lag, policy.lag) : 0;
  int stages = std::min(kMaxStages, tuned_or(rows.tuning.stages, loading + 1 + lag));
  while (stages > 1 && with(stages).shared_bytes > shared_bytes_for_each(rows.device, blocks)) --stages;
  RowPlan result = with(stages);
  if (exchanges)
    result.persistent.lag = std::min(tuned_or(rows.tuning.lag, std::clamp(stages - 2, 1, lag)), stages - 1);
  return result;
}

int64_t partial_grad_bytes(const Rows& rows, int64_t partial_rows) {
  return partial_rows * rows.segments.width * (rows.norm.centred ? 2 : 1) * wide_bytes(rows.norm);
}

/// After so many rows, both the parameters and the place in a pack at which a row starts come again.
int64_t row_period(const Rows& rows) {
  const int64_t pack = pack_size(rows.norm);
  return std::lcm(rows.norm.groups, pack / std::gcd(rows.segments.width, pack));
}

/// The row stride, a multiple of the period, that fills as few waves as it can. If that rounding leaves many SMs idle,
/// another wave is worth its partial gradients.
int64_t fill_waves(const Rows& rows, int64_t resident_rows, int64_t fewest) {
  const int64_t period = row_period(rows);
  const auto rows_in = [&](int64_t waves) { return std::max(period, waves * resident_rows / period * period); };
  for (int64_t waves = fewest; waves < fewest + policy.wave_counts; ++waves) {
    if (partial_grad_bytes(rows, rows_in(waves)) > kPolicy.rows.scratch_bytes) break;
    const int64_t room = waves * resident_rows;
    if ((room - rows_in(waves)) * policy.idle_divisor <= room) return rows_in(waves);
  }
  return rows_in(fewest);
}

RowPlan with_steps(const Rows& rows, RowPlan plan, int64_t resident) {
  Persistent& persistent = plan.persistent;
  const int64_t length = rows.pass.run_length != 0 ? rows.pass.run_length : rows.norm.rows();
  const int64_t runs = rows.norm.rows() / length;
  const int64_t resident_rows = std::max<int64_t>(1, resident / plan.slices / runs) * plan.tiling.rows_per_block;
  const int64_t most_steps = policy.max_steps;
  const int64_t one_wave =
      ceil_div(length, fill_waves(rows, resident_rows, ceil_div(length, resident_rows * most_steps)));
  const int steps = tuned_or(rows.tuning.steps, std::min(one_wave, most_steps));
  persistent.run_length = length;
  persistent.runs = static_cast<unsigned>(runs);
  persistent.row_stride = std::min(length, round_up(ceil_div(length, steps), row_period(rows)));
  persistent.steps = static_cast<int>(ceil_div(length, persistent.row_stride));
  const int64_t batches = ceil_div(persistent.row_stride, plan.tiling.rows_per_block);
  persistent.batches_per_run = static_cast<unsigned>(batches);
  plan.group_batches = runs * batches;
  return plan;
}

/// A small call saves a launch by it. A few huge unaligned rows save a partial row for each alignment.
bool pays_to_sum_by_column(const Rows& rows, const RowPlan& plan, int64_t partial_rows) {
  const Norm& norm = rows.norm;
  const bool is_plain = norm.groups == 1 && norm.positions == 1 && !norm.silu && rows.pass.step == Step::none &&
                        rows.pass.run_length == 0;
  if (!is_plain || partial_rows == 1) return false;
  if (plan.slices == 1)
    return rows.is_small() && norm.rows() <= policy.max_rows_for_column_sums && rows.tuning.steps == 0;
  const int64_t scratch_limit = std::max(kPolicy.rows.scratch_bytes, rows.bytes() / kPolicy.rows.scratch_divisor);
  const int64_t exchanged_bytes = norm.rows() * plan.slices * partial_bytes(rows);
  return partial_grad_bytes(rows, partial_rows) + exchanged_bytes > scratch_limit;
}

ParameterPlan with_parameter_sums(const Rows& rows, const RowPlan& plan) {
  const Persistent& persistent = plan.persistent;
  const int64_t partial_rows =
      rows.norm.groups == 1 ? persistent.batches_per_run : persistent.row_stride / rows.norm.groups;
  ParameterPlan parameters = plan.parameters;
  parameters.sums_by_column = pays_to_sum_by_column(rows, plan, partial_rows);
  Problem all_runs = rows;
  all_runs.norm.groups *= persistent.runs;
  parameters.sums = parameters.sums_by_column ? plan_parameter_sums(rows, rows.norm.rows(), 1, plan.threads)
                                              : plan_parameter_sums(all_runs, partial_rows, rows.norm.positions);
  return parameters;
}

}  // namespace

RowPlan plan_persistent_rows(const Rows& rows) {
  RowPlan plan = start_plan(rows, choose_tiling(rows));
  // Each slice of an unaligned row has a pack to spare, for what hangs over its ends.
  const int held = plan.tiling.threads_per_row / plan.tiling.lanes_per_chunk * plan.tiling.chunk_size;
  const int64_t slice_size =
      plan.slices == 1 ? plan.tiling.width : held - (plan.tiling.unaligned ? pack_size(rows.norm) : 0);
  plan.slices = ceil_div(plan.tiling.width, slice_size);
  plan.persistent = {.enabled = true, .slice_size = static_cast<int>(std::min(plan.tiling.width, slice_size))};

  // The slices of a row wait for each other, so they must be resident together, and each must have a stage to wait in.
  const auto resident_with = [&](const RowPlan& staged) { return resident_blocks(rows.device, kMaxThreads, staged); };
  bool exchanges = can_exchange(rows, plan) && rows.device.cooperative;
  if (const RowPlan staged = with_stages(rows, plan, exchanges);
      staged.persistent.lag == 0 || plan.slices > resident_with(staged)) {
    exchanges = false;
  }
  plan = with_stages(rows, plan, exchanges);
  const int64_t resident = resident_with(plan);
  plan = with_steps(rows, plan, resident);
  plan.parameters = with_parameter_sums(rows, plan);
  exchanges = exchanges && !plan.parameters.sums_by_column;  // whose blocks a cooperative launch has no room for
  plan = with_strategy(plan, exchanges ? resident : 0, rows.tuning);

  Persistent& persistent = plan.persistent;
  if (plan.form() == Form::plain && plan.blocks <= resident && persistent.steps >= policy.min_paced_steps) {
    const int step_bytes = kMaxThreads / plan.threads * persistent.values_offset;
    const bool has_steps = rows.pass.step != Step::none || rows.pass.run_length != 0;
    const int lead_bytes = has_steps ? policy.lead_bytes_with_steps : policy.lead_bytes;
    persistent.lead = std::max(0, tuned_or(rows.tuning.lead, std::max(1, 4 * lead_bytes / step_bytes)));
  }
  plan.exchange.cooperative = exchanges;
  persistent.prefetched_steps = exchanges ? 0 : policy.prefetched_steps;  // a cooperative launch cannot start early
  if (exchanges) plan.blocks = std::min(plan.blocks, resident / plan.slices * plan.slices);
  persistent.lag = exchanges ? std::min(persistent.lag, persistent.steps) : 0;
  plan = with_ring(rows, plan, std::min(persistent.ring.stages, persistent.steps), exchanges);
  if (plan.parameters.sums_by_column)
    plan.shared_bytes = std::max(plan.shared_bytes, plan.parameters.sums.shared_bytes);
  return plan;
}

}  // namespace norma::gpu
