#include "cuda/norm/plan/rules.hpp"

namespace norma::gpu {

Tuning& tuning() {
  thread_local Tuning overrides;
  return overrides;
}

int part_bytes(const Norm& norm, const Pass& pass) {
  return with_wide_float_type(norm.x_dtype, [&](auto type) {
    return static_cast<int>(pass.backward ? sizeof(Pair<decltype(type)>) : sizeof(Moments<decltype(type)>));
  });
}

int shared_share(const DeviceProperties& properties, int blocks) {
  return std::min(properties.shared_per_block,
                  properties.shared_per_sm / blocks / 256 * 256 - properties.shared_reserved);
}

int64_t resident_blocks(const DeviceProperties& properties, int resident_threads, const Plan& plan) {
  if (plan.shared_bytes > properties.shared_per_block) return 0;
  const int by_memory = properties.shared_per_sm / round_up(plan.shared_bytes + properties.shared_reserved, 256);
  return int64_t{properties.sm_count} *
         std::min({properties.blocks_per_sm, resident_threads / plan.threads, by_memory});
}

GradientSums plan_sums(const Norm& norm, int64_t rows, int64_t run, const DeviceProperties& properties, int threads) {
  GradientSums plan{rows, norm.weight_per_group ? norm.groups : norm.all_channels(), run};
  plan.x = pow2_ceil(std::min<int64_t>(run, 32));
  // With many rows for few parameters, a block takes one sector of each row, so that there are more blocks.
  const bool narrow = rows > 64 && plan.count * plan.x < int64_t{64} * properties.sm_count;
  const int across = std::max(1, (narrow ? 8 : 32) / plan.x);
  const int most = threads != 0 ? pow2_floor(threads) : kMaxThreads;
  plan.z = pow2_ceil(std::min<int64_t>(ceil_div(rows, GradientSums::kInFlight), most / (plan.x * across)));
  plan.y = std::max(across, (threads != 0 ? most : 128) / (plan.x * plan.z));
  plan.shared_bytes = (plan.x * plan.z + 1) * plan.y * int{sizeof(Pair<double>)};
  plan.blocks = ceil_div(plan.count, plan.y);
  return plan;
}

void choose_strategy(Plan& plan, int64_t resident, const Tuning& tuning) {
  constexpr int kPatience = 1000;  // about a millisecond
  plan.strategy = plan.slices <= resident && !tuning.two_pass ? Strategy::exchange : Strategy::two_pass;
  if (plan.slices == 1) plan.strategy = Strategy::whole;
  plan.blocks = plan.bundles * plan.slices;
  plan.async_copies = !tuning.plain_copies;
  plan.patience = tuning.impatient ? 1 : kPatience;
}

}  // namespace norma::gpu
