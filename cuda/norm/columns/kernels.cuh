// The column kernel, whose blocks each take one slice and end, and the choice among its compiled variants.
#pragma once

#include "cuda/norm/columns/sums.cuh"
#include "cuda/norm/exchange.cuh"

namespace norma::gpu {

template <class Config, class Job>
__global__ void __launch_bounds__(resident_column_threads(kIsBackward<Job>), 1)
    column_slice(const __grid_constant__ ColumnParams<Job> params) {
  const ColumnPlan& plan = params.plan;
  SliceExchange<Config, ColumnParams<Job>> exchange(params, shared_memory() + plan.shared_memory.partials_offset);
  exchange.run([&](BlockTask task) {
    const Slice slice = locate<Config>(params, task);
    const Tables<Config> tables(plan);
    params.start([&] { copy_packs<typename Config::In>(params, slice); });
    commit_copies();
    tables.load(params, slice);
    const Share<Config, Job> share(params, slice, tables);
    wait_for_all_copies();
    look_ahead<Config>(params);
    __syncthreads();

    if (params.phase != Phase::apply) {
      auto sums = sum_slice(share);
      const GroupLanes lanes(plan.tiling, slice);
      if (!exchange.complete({slice.first_row, slice.groups, lanes.index(), lanes.leads}, lanes, sums)) return false;
      if (lanes.leads) finish_group(params, slice, tables, lanes.index(), sums, task.slice == 0);
      __syncthreads();
    }
    write_share(share);
    return true;
  });
}

template <class In, class Job>
NormKernel<Job, ColumnPlan> ColumnKernels<In, Job>::find(const Job& job) {
  if (job.weight_per_position) return column_slice<ColumnVariant<In, Centre::mean, true>, Job>;
  return job.centred ? column_slice<ColumnVariant<In, Centre::mean>, Job>
                     : column_slice<ColumnVariant<In, Centre::zero>, Job>;
}

}  // namespace norma::gpu
