// The plan of the row kernels whose blocks loop over rows.
#include "cuda/norm/plan/ring.hpp"
#include "cuda/norm/plan/row_tiling.hpp"

namespace norma::gpu {
namespace {

constexpr const PersistentPolicy& policy = kPolicy.persistent;
constexpr int kStagedResults = 2;  // for each output of unaligned rows

int register_packs(const Rows& rows) {
  const auto& [norm, pass, device, tuning] = static_cast<const Problem&>(rows);
  return packs_in_registers(
      {element_bytes(norm), norm.centred, norm.silu, pass.saves == Saves::output, pass.step, pass.backward});
}

/// The kernels for aligned rows are compiled for the usual variants alone.
bool has_aligned_kernel(const Rows& rows) {
  const auto& [norm, pass, device, tuning] = static_cast<const Problem&>(rows);
  if (norm.width() * size_of(norm.y_dtype) % kPackBytes != 0 || norm.x_dtype == DType::f64) return false;
  if (norm.silu && pass.step != Step::silu) return false;
  return norm.x_dtype == norm.y_dtype || pass.backward;
}

int staged_results(const Rows& rows) { return rows.segments.unaligned ? kStagedResults * rows.pass.output_count : 0; }

int choose_packs(const Rows& rows, int threads) {
  int64_t wanted = kMaxPersistentPacks;
  if (rows.pass.backward) {
    wanted = std::max(ceil_div(rows.packs_per_segment, threads), rows.packs_to_fill(policy.threads_to_fill_sm));
  }
  return std::min({register_packs(rows), packs_that_fit(rows, rows.pass.input_count + staged_results(rows), threads, 1),
                   tuned_or(rows.tuning.packs, std::min<int64_t>(wanted, kMaxPersistentPacks))});
}

RowTiling choose_tiling(const Rows& rows) {
  if (rows.pass.step == Step::rotary) {
    RowTiling tiling = rows.segments;
    tiling.lanes_per_chunk = pow2_ceil(rows.packs_per_segment / 2);
    return with_threads(with_chunks(rows, tiling, 1, 2), tiling.lanes_per_chunk,
                        block_threads(rows, policy.short_row_threads));
  }
  const bool is_small_call =
      rows.pass.backward && rows.is_small() && rows.packs_per_segment <= policy.small_call_segment;
  const int threads = block_threads(rows, is_small_call ? policy.small_call_threads : kMaxThreads);
  const int packs = choose_packs(rows, threads);
  const auto cut_into = [&](int64_t chunks) { return with_chunks(rows, choose_lanes(rows, packs), chunks, packs); };
  const int64_t chunks = ceil_div(rows.packs_per_segment, int64_t{kWarpSize} * packs);
  const int warps = threads / kWarpSize;
  if (chunks > warps) {
    const int slice = block_threads(rows, policy.slice_threads);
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
  const int usual = chunks == 1 ? block_threads(rows, policy.short_row_threads) : threads;
  const bool may_shrink = !rows.pass.backward || rows.pass.run_length != 0;  // else the sums by column need the threads
  return with_threads(tiling, threads_per_row, may_shrink ? static_cast<int>(std::min<int64_t>(usual, enough)) : usual);
}

Copies choose_copies(const Rows& rows, int64_t stretch) {
  const Copies best = copies_for(rows.device, stretch * size_of(rows.norm.y_dtype));
  return std::min(best, rows.tuning.plain_copies ? Copies::plain : (rows.tuning.no_bulk_copies ? Copies::async : best));
}

RowPlan with_ring(const Rows& rows, RowPlan plan, int stages, bool exchanges) {
  const RowTiling& tiling = plan.tiling;
  Persistent& persistent = plan.persistent;
  const int tile = persistent.slice_size * tiling.rows_per_block;
  persistent.tensor_bytes =
      round_up(tile * element_bytes(rows.norm) + (tiling.unaligned ? 2 * kPackBytes : 0), kLineBytes);
  persistent.values_offset = persistent.tensor_bytes * rows.pass.input_count;
  const bool has_values = rows.pass.backward || plan.slices > 1;
  const int values = has_values ? tiling.rows_per_block * (rows.norm.centred ? 3 : 1) + 2 : 0;
  const int exchanged = exchanges ? 2 * static_cast<int>(plan.slices) * partial_bytes(rows) : 0;
  persistent.ring = ring_at(kThreadGroupSharedBytes + exchanged,
                            choose_copies(rows, rows.pass.strided ? persistent.slice_size : tile), stages,
                            persistent.values_offset + values * wide_bytes(rows.norm));
  persistent.inputs = rows.pass.input_count;
  persistent.warp_per_input = persistent.ring.copies == Copies::bulk && !rows.pass.strided;
  plan.shared_bytes = persistent.ring.end() + staged_results(rows) * persistent.tensor_bytes;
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
    result.persistent.lag = std::min(tuned_or(rows.tuning.lag, std::clamp(stages - 1 - loading, 1, lag)), stages - 1);
  return result;
}

int64_t partial_grad_bytes(const Rows& rows, int64_t partial_rows) {
  return partial_rows * rows.segments.width * (rows.norm.centred ? 2 : 1) * wide_bytes(rows.norm);
}

/// The row stride, a multiple of the groups, that fills as few waves as it can. If that rounding leaves many SMs idle,
/// another wave is worth its partial gradients.
int64_t fill_waves(const Rows& rows, int64_t resident_rows, int64_t fewest) {
  const int64_t period = rows.norm.groups;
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
  const int64_t most_steps = rows.pass.backward ? policy.max_steps : std::numeric_limits<int>::max() / 2;
  const int64_t one_wave =
      ceil_div(length, fill_waves(rows, resident_rows, ceil_div(length, resident_rows * most_steps)));
  const int steps = tuned_or(rows.tuning.steps, std::min(one_wave, most_steps));
  persistent.run_length = length;
  persistent.runs = static_cast<unsigned>(runs);
  persistent.row_stride = std::min(length, round_up(ceil_div(length, steps), rows.norm.groups));
  persistent.steps = static_cast<int>(ceil_div(length, persistent.row_stride));
  const int64_t batches = ceil_div(persistent.row_stride, plan.tiling.rows_per_block);
  persistent.batches_per_run = static_cast<unsigned>(batches);
  plan.group_batches = runs * batches;
  return plan;
}

/// A small call saves a launch by it.
bool pays_to_sum_by_column(const Rows& rows, const RowPlan& plan, int64_t partial_rows) {
  const Norm& norm = rows.norm;
  const bool is_plain = norm.groups == 1 && norm.positions == 1 && !norm.silu && rows.pass.step == Step::none &&
                        rows.pass.run_length == 0;
  return rows.pass.backward && is_plain && partial_rows > 1 && plan.slices == 1 && rows.is_small() &&
         norm.rows() <= policy.max_rows_for_column_sums && rows.tuning.steps == 0;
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

/// Threads own columns here, so no pack hangs over the start of a row.
Rows as_columns(Rows rows, bool unaligned) {
  rows.parameters = {.per_element = true, .in_registers = true};
  rows.segments.unaligned = unaligned;
  rows.packs_per_segment = ceil_div(rows.segments.width, pack_size(rows.norm));
  return rows;
}

}  // namespace

RowPlan plan_persistent_rows(Rows rows) {
  rows = as_columns(rows, !has_aligned_kernel(rows));
  RowPlan plan = start_plan(rows, choose_tiling(rows));
  if (plan.slices > 1 && (rows.pass.saves == Saves::output || rows.norm.x_dtype != rows.norm.y_dtype)) {
    rows = as_columns(rows, true);
    plan = start_plan(rows, choose_tiling(rows));
  }
  const int64_t chunks = plan.tiling.threads_per_row / plan.tiling.lanes_per_chunk;
  plan.tiling.stages_output = plan.tiling.unaligned;
  plan.persistent = {.enabled = true, .step = rows.pass.step};
  plan.persistent.slice_size = static_cast<int>(std::min(plan.tiling.width, chunks * plan.tiling.chunk_size));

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
  plan = with_strategy(plan, exchanges ? resident : 0, rows.tuning);

  Persistent& persistent = plan.persistent;
  if (plan.blocks <= resident && persistent.steps >= policy.min_paced_steps) {
    persistent.lead = std::max(0, tuned_or(rows.tuning.lead, policy.lead));
  }
  plan.exchange.cooperative = exchanges;
  if (exchanges) plan.blocks = std::min(plan.blocks, resident / plan.slices * plan.slices);
  persistent.lag = exchanges ? std::min(persistent.lag, persistent.steps) : 0;
  plan = with_ring(rows, plan, std::min(persistent.ring.stages, persistent.steps), exchanges);
  if (plan.parameters.sums_by_column)
    plan.shared_bytes = std::max(plan.shared_bytes, plan.parameters.sums.shared_bytes);
  return plan;
}

bool can_fuse_step(const Rows& rows) {
  const Step step = rows.pass.step;
  if (step == Step::none) return true;
  if (rows.norm.centred != (step == Step::scaled_add) || !has_aligned_kernel(rows)) return false;
  if (step == Step::rotary) return rows.packs_per_segment % 2 == 0 && rows.packs_per_segment / 2 <= kWarpSize;
  return plan_persistent_rows(rows).slices == 1;
}

}  // namespace norma::gpu
