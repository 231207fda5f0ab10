// The plans of the kernels whose threads hold their rows in registers.
#include "cuda/norm/plan/row_tiling.hpp"

namespace norma::gpu {
namespace {

constexpr InRegistersPolicy policy;

bool has_kernel(const Rows& rows) {
  const Norm& norm = rows.norm;
  const bool has_rare_silu = norm.silu && rows.parameters.per_element && rows.pass.step == Step::none;
  return !rows.segments.unaligned && norm.x_dtype != DType::f64 && norm.padding == nullptr && !has_rare_silu &&
         !rows.tuning.plain_copies;
}

/// This follows from the width alone, since it fixes the order of a row's sums.
int usual_packs(const Rows& rows) {
  if (rows.pass.step != Step::none) return usual_packs_with(rows.pass.step);
  if (rows.tuning.packs != 0) return std::clamp(pow2_floor(rows.tuning.packs), 1, kMostPacks);
  // Twice the lanes pay only if all are busy, or if a pack has few elements.
  const int64_t packs = rows.packs_per_row();
  if (element_bytes(rows.norm) == 4 ? packs <= int64_t{2} * policy.short_row_packs
                                    : packs <= policy.short_row_packs && packs == pow2_floor(packs))
    return 2;
  const int threads = threads_to_hold(rows, kUsualPacks);
  const bool takes_one_warp = threads > kWarpSize && rows.packs_per_row() <= policy.one_warp_packs;
  return takes_one_warp || threads > policy.usual_row_threads ? kMostPacks : kUsualPacks;
}

/// A small call gives a thread two packs, or one if that leaves the block small.
int packs_in_call(const Rows& rows, int usual, int usual_threads) {
  if (rows.pass.step != Step::none || rows.tuning.packs != 0 || usual_threads < kWarpSize) return usual;
  const int row_packs = usual * usual_threads;
  const int64_t packs_per_sm = ceil_div(rows.norm.rows() * row_packs, rows.device.sm_count);
  if (row_packs <= policy.one_pack_threads && packs_per_sm <= policy.spread_threads_per_sm) return 1;
  const bool is_small = packs_per_sm <= int64_t{policy.spread_threads_per_sm} * (usual == kMostPacks ? 6 : 2);
  return is_small && row_packs <= 2 * kMaxBlockThreads ? 2 : usual;
}

/// The kernel for the most packs asks for its parameters later, which suits any row of one warp, and it gives such a
/// row the same sums. With wide parameters it is short of registers.
bool may_load_parameters_late(const Rows& rows) {
  const auto is_narrow = [&](backend::Array parameter) { return !parameter || parameter.dtype == rows.norm.x_dtype; };
  return element_bytes(rows.norm) == 2 && rows.parameters.per_element && is_narrow(rows.norm.weight) &&
         is_narrow(rows.norm.bias) && rows.pass.step == Step::none && rows.tuning.packs == 0;
}

/// `sets` counts the sets of parameters.
RowPlan plan_of(const Rows& rows, int packs, int threads_per_row, int threads, int64_t sets) {
  RowPlan plan = plan_without_chunks(rows, packs, threads_per_row, threads);
  plan.form = Form::plain;
  plan.group_batches = ceil_div(rows.norm.rows(), plan.tiling.rows_per_block);
  plan.shared_bytes = kThreadGroupSharedBytes;
  plan.parameters.sums.count = sets * rows.norm.channels;
  plan.in_registers = {.sets = static_cast<unsigned>(sets),
                       .by_threads = FastDivisor(threads_per_row),
                       .by_run = FastDivisor(rows.pass.run_length),
                       .by_sets = FastDivisor(sets),
                       .by_channel = FastDivisor(rows.norm.positions)};
  return with_strategy(plan, 0, rows.tuning);
}

bool is_small_backward(const Rows& rows) {
  const auto& [norm, pass, device, tuning] = static_cast<const Problem&>(rows);
  const bool is_plain = !rows.segments.unaligned && norm.x_dtype != DType::f64 && norm.x_dtype == norm.y_dtype &&
                        !norm.has_mask_or_silu() && pass.saves == Saves::input && pass.step == Step::none &&
                        pass.run_length == 0 && !rows.parameters.per_group;
  const bool is_tuned = tuning.steps != 0 || tuning.packs != 0 || tuning.plain_copies;
  const int64_t terms = norm.samples * ceil_div(norm.positions, pack_size(norm));
  return is_plain && !is_tuned && (!rows.parameters.per_element || (norm.groups == 1 && norm.positions == 1)) &&
         rows.bytes() <= policy.small_backward_bytes && terms <= policy.small_backward_terms &&
         rows.packs_per_row() <= int64_t{kUsualPacks} * kMaxThreads;
}

std::optional<RowPlan> plan_small_backward(const Rows& rows) {
  if (!is_small_backward(rows)) return {};
  const int64_t wanted = std::max(rows.packs_to_fill(policy.small_backward_threads),
                                  ceil_div(rows.packs_per_row(), policy.small_backward_threads));
  const auto packs = static_cast<int>(std::min<int64_t>(wanted, kUsualPacks));
  RowPlan plan = plan_of(rows, packs, threads_to_hold(rows, packs), policy.small_backward_threads, rows.norm.groups);
  plan.parameters.sums_by_column = true;
  ParameterSums& sums = plan.parameters.sums;
  // The blocks of the parameters should fit beside those of the rows.
  const int sms = rows.device.sm_count;
  const int64_t room = std::max<int64_t>(resident_blocks(rows.device, kMaxThreads, plan) - plan.blocks, sms / 2);
  if (plan.parameters.per_element) {
    sums.x = std::clamp(pow2_ceil(ceil_div(rows.packs_per_row(), std::min<int64_t>(room, sms))), 2, kWarpSize);
    sums.y = sums.x * pack_size(rows.norm);
    plan.shared_bytes = std::max(plan.shared_bytes, plan.threads / kWarpSize * sums.y * int{sizeof(GradSums<float>)});
  } else {
    sums.rows = rows.norm.samples * rows.packs_per_segment;
    const int64_t lanes = std::clamp<int64_t>(room * plan.threads / sums.count, 1, pow2_ceil(sums.rows));
    sums.x = lanes >= plan.threads ? plan.threads : std::min(pow2_floor(lanes), kWarpSize);
    sums.y = plan.threads / sums.x;
    if (sums.rows > int64_t{policy.small_backward_packs} * sums.x) return {};
  }
  sums.blocks = ceil_div(sums.count, sums.y);
  return plan;
}

}  // namespace

std::optional<RowPlan> plan_rows_in_registers(const Rows& rows) {
  if (rows.pass.backward) return plan_small_backward(rows);
  const int64_t sets = with_runs_as_groups(rows).norm.groups;
  const int64_t parameters = sets * (rows.parameters.per_element ? rows.segments.width : rows.norm.channels);
  // The kernel counts both in 32 bits.
  if (!has_kernel(rows) || std::max(rows.norm.rows(), parameters) > std::numeric_limits<int>::max()) return {};
  const int usual = usual_packs(rows);
  const int usual_threads = std::max(threads_to_hold(rows, usual), usual == kMostPacks ? kWarpSize : 1);
  const bool has_channels = !rows.parameters.per_element && !rows.parameters.per_group;
  int most = usual == kUsualPacks ? kMaxThreads : kMaxBlockThreads;
  if (has_channels && rows.norm.rows() > rows.device.sm_count) most = policy.channel_row_threads;
  if (usual_threads > std::min(most, tuned_or(rows.tuning.threads, most))) return {};

  int packs = packs_in_call(rows, usual, usual_threads);
  const int spread = usual / packs, threads_per_row = usual_threads * spread;
  if (spread == 1 && threads_per_row == kWarpSize && may_load_parameters_late(rows)) packs = kMostPacks;
  // Rows of several warps would wait for each other at the block's barrier.
  const int threads =
      threads_per_row > kWarpSize ? threads_per_row : std::min(kMaxThreads, block_threads(rows, policy.threads));
  RowPlan plan = plan_of(rows, packs, threads_per_row, threads, sets);
  if (rows.pass.step != Step::rotary)
    plan.tiling.pack_stride = std::min(usual_threads, kWarpSize) * pack_size(rows.norm);

  const int64_t wave = resident_blocks(rows.device, kMaxBlockThreads, plan);
  const bool has_few_waves = plan.blocks <= wave * policy.waves_with_lookahead && wave > rows.device.sm_count;
  const bool looks_ahead = has_few_waves || (rows.norm.centred && packs < kMostPacks);
  const int quarters = std::max(0, tuned_or(rows.tuning.lookahead, looks_ahead ? policy.lookahead_quarters : 0));
  plan.in_registers.spread = std::countr_zero(static_cast<unsigned>(spread));
  plan.in_registers.lookahead = static_cast<int>(wave * quarters / 4);
  return plan;
}

}  // namespace norma::gpu
