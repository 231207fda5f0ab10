// The plan of the backward pass whose blocks loop over rows.
#include <numeric>

#include "cuda/norm/plan/row_tiling.hpp"

namespace norma::gpu {
namespace {

constexpr PersistentPolicy policy;

int register_packs(const Rows& rows, bool keeps) {
  const auto& [norm, pass, device, tuning] = static_cast<const Problem&>(rows);
  return packs_in_registers({element_bytes(norm), norm.centred, norm.silu, pass.saves == Saves::output, pass.step,
                             norm.x_dtype != norm.y_dtype},
                            keeps);
}

/// As many packs as a thread can keep, or more if whole rows then leave fewer of a block's lanes idle.
int choose_packs(const Rows& rows, int threads, int most) {
  if (rows.pass.step == Step::rotary) return 2;
  const int kept = rows.segments.unaligned ? 0 : register_packs(rows, true);
  const auto rows_per_pack = [&](int packs) {
    const int rows_in_block = threads / threads_to_hold(rows, packs);
    return static_cast<double>(rows_in_block) / packs;
  };
  int packs = kept > 0 ? kept : most;
  for (int more = packs + 1; more <= most; ++more) {
    const bool has_time =
        threads_to_hold(rows, more) <= kWarpSize || rows.packs_to_fill(threads) >= int64_t{policy.min_steps} * more;
    if (has_time && rows_per_pack(more) >= policy.min_gain * rows_per_pack(packs)) packs = more;
  }
  packs = static_cast<int>(std::clamp<int64_t>(rows.packs_to_fill(policy.threads_to_fill_sm), 1, packs));
  const int64_t for_one_block = ceil_div(rows.packs_per_segment, threads);
  return std::min(most, tuned_or(rows.tuning.packs, std::clamp<int64_t>(for_one_block, packs, kMaxPersistentPacks)));
}

/// A row that would leave half of its third warp idle is faster in two, if the call is long.
bool fits_two_warps(const Rows& rows, int packs, int most) {
  return packs == 2 && most >= 3 && rows.pass.step == Step::none && rows.pass.run_length == 0 &&
         !rows.segments.unaligned && rows.tuning.packs == 0 && rows.tuning.threads == 0 &&
         rows.packs_per_segment > int64_t{4} * kWarpSize && rows.packs_per_segment <= int64_t{5} * kWarpSize &&
         rows.packs_to_fill(kMaxThreads) >= int64_t{policy.min_steps} * 3;
}

/// Whether fewer threads keep up with memory, since the rows cost few instructions for each byte or are few.
bool is_light(const Rows& rows, int packs, int threads_per_row) {
  if (rows.segments.unaligned || (rows.pass.step != Step::none && !rows.pass.is_mixed)) return false;
  return !rows.norm.centred || element_bytes(rows.norm) == 4 ||
         rows.packs_to_fill(policy.light_threads) < policy.min_steps ||
         (threads_per_row <= kWarpSize && packs > register_packs(rows, true));
}

/// The plan's threads, packs, slices and form.
RowPlan choose_threads(const Rows& rows) {
  const bool is_small_call = rows.is_small() && rows.packs_per_segment <= policy.small_call_segment;
  int threads = block_threads(rows, is_small_call ? policy.small_call_threads : kMaxThreads);
  const int tensors = rows.pass.input_count + (rows.segments.unaligned ? 1 : 0);
  const int most = std::min(register_packs(rows, false), packs_that_fit(rows, tensors, threads, 1));
  int packs = choose_packs(rows, threads, most), threads_per_row = threads_to_hold(rows, packs);
  if (fits_two_warps(rows, packs, most)) packs = 3, threads_per_row = 2 * kWarpSize, threads = policy.two_warp_threads;
  int64_t slices = 1;
  if (threads_per_row > threads) {
    const auto slices_of = [&](int size) { return ceil_div(rows.packs_per_segment, int64_t{size} * packs); };
    const auto resident_rows = [&](int size) {
      return int64_t{rows.device.sm_count} * (kMaxThreads / size) / slices_of(size);
    };
    int best = kMaxThreads;
    for (int size = best / 2; size >= policy.slice_threads; size /= 2) {
      if (resident_rows(size) > resident_rows(best)) best = size;
    }
    slices = slices_of(block_threads(rows, best));
    threads = threads_per_row = round_up(static_cast<int>(ceil_div(rows.packs_per_segment, slices * packs)), kWarpSize);
    slices = ceil_div(rows.packs_per_segment, int64_t{threads} * packs);
  } else if (rows.pass.run_length != 0) {
    // A block takes no more rows than a run has, or than leaves some for each SM.
    const int64_t enough_rows = std::min(ceil_div(rows.norm.rows(), rows.device.sm_count), rows.pass.run_length);
    threads = static_cast<int>(std::min<int64_t>(threads, round_up<int64_t>(enough_rows * threads_per_row, kWarpSize)));
  }
  if (slices == 1 && is_light(rows, packs, threads_per_row) && policy.light_threads % threads_per_row == 0)
    threads = std::min(threads, block_threads(rows, policy.light_threads));
  if (slices == 1) packs = static_cast<int>(ceil_div(rows.packs_per_segment, threads_per_row));
  RowPlan plan = plan_without_chunks(rows, rows.pass.step == Step::rotary ? 2 : packs, threads_per_row, threads);
  plan.slices = slices;
  plan.form = slices == 1 ? Form::plain : Form::aligned;
  if (rows.segments.unaligned) plan.form = slices == 1 && !rows.tuning.plain_copies ? Form::unaligned : Form::any;
  plan.persistent = {.enabled = true,
                     .keeps = plan.form == Form::plain && plan.packs_per_thread <= register_packs(rows, true),
                     .slice_size = threads_per_row * packs * pack_size(rows.norm)};
  return plan;
}

RowPlan with_ring(const Rows& rows, RowPlan plan, int stages, bool exchanges) {
  Persistent& persistent = plan.persistent;
  RowSharedMemory& shared = plan.shared_memory;
  const int exchanged = exchanges ? 2 * static_cast<int>(plan.slices) * partial_bytes(rows) : 0;
  const int stats_bytes = plan.tiling.rows_per_warp * (rows.norm.centred ? 3 : 1) * wide_bytes(rows.norm);
  shared.staging_offset = round_up(kThreadGroupSharedBytes + exchanged, kLineBytes);
  shared.tensor_bytes = plan.packs_per_thread * kWarpSize * kPackBytes;
  persistent.stages = stages;
  persistent.ring_rows = stages * persistent.row_stride;
  persistent.ring_elements = stages * persistent.step_elements;
  persistent.stats_offset = shared.tensor_bytes * rows.pass.input_count;
  persistent.stage_bytes = round_up(persistent.stats_offset + stats_bytes, kLineBytes);
  shared.results_offset = stages * persistent.stage_bytes;
  shared.warp_bytes = shared.results_offset + (plan.tiling.stages_output ? shared.tensor_bytes + kLineBytes : 0);
  plan.shared_bytes = shared.staging_offset + plan.threads / kWarpSize * shared.warp_bytes;
  return plan;
}

/// Enough stages for the loads in flight. Unless the threads keep a row, one more is being worked on, and in an
/// exchange others wait for their sums.
RowPlan with_stages(const Rows& rows, const RowPlan& plan, bool exchanges) {
  const auto with = [&](int stages) { return with_ring(rows, plan, stages, exchanges); };
  const int blocks = kMaxThreads / plan.threads;
  const auto step_bytes = static_cast<int>(std::min<int64_t>(
                              rows.packs_per_segment, int64_t{plan.tiling.threads_per_row} * plan.packs_per_thread)) *
                          kPackBytes * plan.tiling.rows_per_block * rows.pass.input_count * blocks;
  const int loading = ceil_div(bytes_in_flight(rows.device), step_bytes);
  const int lag = exchanges ? tuned_or(rows.tuning.lag, policy.lag) : 0;
  const int wanted = std::max(2, loading + (plan.persistent.keeps ? 0 : 1) + lag);
  int stages = std::min(kMaxStages, tuned_or(rows.tuning.stages, wanted));
  while (stages > 1 && with(stages).shared_bytes > shared_bytes_for_each(rows.device, blocks)) --stages;
  RowPlan result = with(stages);
  if (exchanges)
    result.persistent.lag = std::min(tuned_or(rows.tuning.lag, std::clamp(stages - 2, 1, lag)), stages - 1);
  return result;
}

/// The time that memory takes for one step of all resident blocks, or 0 if L2 may hold much of it.
int step_nanoseconds(const Rows& rows, const RowPlan& plan, int64_t resident) {
  const Norm& norm = rows.norm;
  const bool is_large =
      rows.bytes() > rows.device.l2_bytes && rows.device.bandwidth > kMemoryPolicy.min_paced_bandwidth;
  const int pace = tuned_or(rows.tuning.pace, is_large ? kMemoryPolicy.pace : -1);
  if (pace < 0 || plan.strategy == Strategy::two_pass || plan.blocks > resident) return 0;
  const bool has_third = rows.pass.saves == Saves::output || rows.pass.step == Step::scaled_add;
  const int narrow = 1 + (rows.pass.is_mixed ? 1 : 0) + (has_third ? 1 : 0);  // tensors of y's type
  const int bytes = (rows.pass.tensors_moved - narrow) * element_bytes(norm) + narrow * size_of(norm.y_dtype);
  const int64_t elements = plan.persistent.step_elements * plan.persistent.runs;
  return static_cast<int>(1e11 * static_cast<double>(elements * bytes) / (pace * rows.device.bandwidth));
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
    if (partial_grad_bytes(rows, rows_in(waves)) > kRowPolicy.scratch_bytes) break;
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
  persistent.rows_in_last_step = length - (persistent.steps - 1) * persistent.row_stride;
  persistent.step_elements = persistent.row_stride * plan.tiling.width;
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
  if (!is_plain) return false;
  if (plan.slices == 1)
    return rows.is_small() && norm.rows() <= policy.max_rows_for_column_sums && rows.tuning.steps == 0;
  const int64_t scratch_limit = std::max(kRowPolicy.scratch_bytes, rows.bytes() / kRowPolicy.scratch_divisor);
  const int64_t exchanged_bytes = norm.rows() * plan.slices * partial_bytes(rows);
  return partial_rows > 1 && partial_grad_bytes(rows, partial_rows) + exchanged_bytes > scratch_limit;
}

ParameterPlan with_parameter_sums(const Rows& rows, const RowPlan& plan) {
  const Persistent& persistent = plan.persistent;
  const int64_t partial_rows =
      rows.norm.groups == 1 ? persistent.batches_per_run : persistent.row_stride / rows.norm.groups;
  ParameterPlan parameters = plan.parameters;
  parameters.sums_by_column = pays_to_sum_by_column(rows, plan, partial_rows);
  parameters.sums = parameters.sums_by_column
                        ? plan_parameter_sums(rows, rows.norm.rows(), 1, plan.threads)
                        : plan_parameter_sums(with_runs_as_groups(rows), partial_rows, rows.norm.positions);
  return parameters;
}

}  // namespace

RowPlan plan_persistent_rows(const Rows& rows) {
  RowPlan plan = choose_threads(rows);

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
  persistent.step_nanoseconds = step_nanoseconds(rows, plan, resident);
  plan.exchange.cooperative = exchanges;
  if (exchanges) plan.blocks = std::min(plan.blocks, resident / plan.slices * plan.slices);
  persistent.lag = exchanges ? std::min(persistent.lag, persistent.steps) : 0;
  plan = with_ring(rows, plan, std::min(persistent.stages, persistent.steps + persistent.lag), exchanges);
  if (plan.parameters.sums_by_column)
    plan.shared_bytes = std::max(plan.shared_bytes, plan.parameters.sums.shared_bytes);
  return plan;
}

}  // namespace norma::gpu
