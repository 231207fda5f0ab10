// The column kernel whose blocks each take one slice and end.
#pragma once

#include "cuda/norm/columns/sums.cuh"

namespace norma::gpu {

/// The slice is a whole tile, or this is one of two passes.
template <class Config, class Job>
__global__ void __launch_bounds__(kIsBackward<Job> ? kMaxSliceThreads : 1024, 1)
    column_slice(const __grid_constant__ ColumnParams<Job> params) {
  using In = typename Config::In;
  const ColumnPlan& plan = params.plan;
  const BlockTask task = params.template task<Config>(blockIdx.x);
  const LocatedSlice slice = locate<Config>(params, task);
  const Tables<Config> tables(plan, 0);
  char* const stage = shared_memory() + plan.stages.stages_offset;
  params.start([&] { copy_packs<In>(params, slice, stage, threadIdx.x, plan.threads); });
  commit_copies();
  tables.load(params, slice, threadIdx.x, plan.threads);
  const Share<Config, Job> share(params, slice, tables, stage, ThreadPlace(plan.tiling, threadIdx.x));
  wait_for_all_copies();
  __syncthreads();

  if (params.phase != Phase::apply) {
    auto sums = sum_slice(share);
    const GroupLanes lanes(plan.tiling, slice);
    if (params.phase == Phase::reduce) {
      const int64_t row = slice.first_row + lanes.index();
      if (lanes.leads) static_cast<decltype(sums)*>(params.partials)[row * plan.slices + task.slice] = sums;
      return;
    }
    if (lanes.leads) finish_group(params, slice, tables, lanes.index(), sums, true);
    __syncthreads();
  }
  write_share(share);
}

}  // namespace norma::gpu
