// The compiled variants of the column kernels, and the choice among them.
#pragma once

#include "cuda/norm/columns/persistent.cuh"
#include "cuda/norm/columns/short_lived.cuh"

namespace norma::gpu {

template <class In, class Job>
ColumnKernel<Job> ColumnKernels<In, Job>::find(const Job& job, const ColumnPlan& plan) {
  using Centred = ColumnVariant<In, Centre::mean>;
  using Uncentred = ColumnVariant<In, Centre::zero>;
  if (job.weight_per_position) return column_slice<ColumnVariant<In, Centre::mean, true>, Job>;
  if (plan.strategy == Strategy::multi_block)
    return job.centred ? column_ring<Centred, Job> : column_ring<Uncentred, Job>;
  return job.centred ? column_slice<Centred, Job> : column_slice<Uncentred, Job>;
}

}  // namespace norma::gpu
