// The choice among the compiled variants of the column kernels.
#pragma once

#include "cuda/norm/columns/backward.cuh"
#include "cuda/norm/columns/forward.cuh"

namespace norma::gpu {

template <class In, class Job>
ColumnKernel<Job> ColumnKernels<In, Job>::find(const Job& job) {
  if (job.weight_per_position) return columns<ColumnVariant<In, Job, Centre::mean, true>>;
  if (job.centred) return columns<ColumnVariant<In, Job, Centre::mean>>;
  return columns<ColumnVariant<In, Job, Centre::zero>>;
}

}  // namespace norma::gpu
