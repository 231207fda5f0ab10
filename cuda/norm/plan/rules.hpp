// The rules that the plans for rows and for columns share.
#pragma once

#include <algorithm>
#include <bit>

#include "cuda/norm/plan/plan.hpp"
#include "cuda/norm/plan/policy.hpp"

namespace norma::gpu {

/// The tuning's value if it has one, and else the rule's.
inline int tuned_or(int tuned, int64_t usual) { return tuned != 0 ? tuned : static_cast<int>(usual); }
inline int pow2_ceil(int64_t n) { return static_cast<int>(std::bit_ceil(static_cast<std::uint64_t>(n))); }
inline int pow2_floor(int64_t n) { return static_cast<int>(std::bit_floor(static_cast<std::uint64_t>(n))); }

inline int element_bytes(const Norm& norm) { return size_of(norm.x_dtype); }
/// The size of the type that arithmetic uses.
inline int wide_bytes(const Norm& norm) { return size_of(wide_dtype(norm.x_dtype)); }
/// The elements in a pack.
inline int pack_size(const Norm& norm) { return kPackBytes / element_bytes(norm); }

/// The loads on their way to each SM that hide the memory's latency.
inline int bytes_in_flight(const DeviceProperties& device) {
  return static_cast<int>(kMemoryPolicy.latency * device.bandwidth / device.sm_count);
}

/// The size of what a slice sends to the others.
int partial_bytes(const Problem& problem);

/// The shared memory that each of `blocks` blocks on an SM can have.
int shared_bytes_for_each(const DeviceProperties& device, int blocks);

/// The plan's blocks that the whole GPU holds at once, if the registers of an SM allow `resident_threads`.
int64_t resident_blocks(const DeviceProperties& device, int resident_threads, const Plan& plan);

/// Whether the short-lived blocks of so many slices should be a cluster.
bool fits_cluster(const Problem& problem, int64_t slices);

/// `threads` are those of a block, if another kernel has decided that.
ParameterSums plan_parameter_sums(const Problem& problem, int64_t rows, int64_t inner, int threads = 0);

/// The plan with the fields that follow from its slices. `resident` is 0 if it has no room for an exchange.
template <class AnyPlan>
AnyPlan with_strategy(AnyPlan plan, int64_t resident, const Tuning& tuning) {
  plan.strategy = plan.slices <= resident && !tuning.two_pass ? Strategy::multi_block : Strategy::two_pass;
  if (plan.slices == 1) plan.strategy = Strategy::single_block;
  plan.blocks = plan.group_batches * plan.slices;
  plan.by_neighbours = FastDivisor(plan.strategy == Strategy::multi_block ? plan.slices : plan.group_batches);
  plan.async_copies = !tuning.plain_copies;
  plan.exchange.max_polls = tuning.force_timeout ? 1 : kExchangePolicy.max_polls;
  return plan;
}

}  // namespace norma::gpu
