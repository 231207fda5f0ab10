#include "cuda/norm/plan/rules.hpp"

namespace norma::gpu {

int partial_bytes(const Problem& problem) {
  return with_wide_float_type(problem.norm.x_dtype, [&]<class Acc>(Acc /*type*/) {
    return static_cast<int>(problem.pass.backward ? sizeof(GradSums<Acc>) : sizeof(Moments<Acc>));
  });
}

int shared_bytes_for_each(const DeviceProperties& device, int blocks) {
  const int share = device.shared_per_sm / blocks / kSharedAllocationUnit * kSharedAllocationUnit;
  return std::min(device.shared_per_block, share - device.shared_reserved);
}

int64_t resident_blocks(const DeviceProperties& device, int resident_threads, const Plan& plan) {
  if (plan.shared_bytes > device.shared_per_block) return 0;
  const int by_memory =
      device.shared_per_sm / round_up(plan.shared_bytes + device.shared_reserved, kSharedAllocationUnit);
  return int64_t{device.sm_count} * std::min({device.blocks_per_sm, resident_threads / plan.threads, by_memory});
}

bool fits_cluster(const Problem& problem, int64_t slices) {
  const auto& [norm, pass, device, tuning] = problem;
  // A stream that has only a part of the GPU, and so no cooperative launch, may have no room for a cluster.
  return device.code_version >= 90 && device.cooperative && slices <= kExchangePolicy.max_cluster &&
         !tuning.before_hopper && !tuning.force_timeout;
}

ParameterSums plan_parameter_sums(const Problem& problem, int64_t rows, int64_t inner, int threads) {
  constexpr ParameterSumPolicy policy;
  const Norm& norm = problem.norm;
  ParameterSums sums{.rows = rows, .count = norm.weight_per_group ? norm.groups : norm.all_channels(), .inner = inner};
  sums.x = pow2_ceil(std::min<int64_t>(inner, kWarpSize));
  const bool is_narrow =
      rows > policy.many_rows && sums.count * sums.x < int64_t{policy.threads_per_sm} * problem.device.sm_count;
  const int across = std::max(1, (is_narrow ? policy.narrow_threads_across : kWarpSize) / sums.x);
  const int most_threads = threads != 0 ? pow2_floor(threads) : kMaxThreads;
  sums.z = pow2_ceil(std::min<int64_t>(ceil_div(rows, ParameterSums::kInFlight), most_threads / (sums.x * across)));
  sums.y = std::max(across, (threads != 0 ? most_threads : policy.threads) / (sums.x * sums.z));
  sums.shared_bytes = (sums.x * sums.z + 1) * sums.y * int{sizeof(GradSums<double>)};
  sums.blocks = ceil_div(sums.count, sums.y);
  return sums;
}

}  // namespace norma::gpu
