// The choice among the compiled variants of the column kernels.
#pragma once

#include "cuda/norm/columns/backward.cuh"
#include "cuda/norm/columns/forward.cuh"

namespace norma::gpu {

template <class In, class Job>
ColumnKernel<Job> ColumnKernels<In, Job>::find(const Job& job) {
  const auto kernel = []<class Config>(Config /*variant*/) {
    if constexpr (Config::kBackward) {
      return columns_backward<Config>;
    } else {
      return columns_forward<Config>;
    }
  };
  if (job.weight_per_position) return kernel(ColumnVariant<In, Job, Centre::mean, true>{});
  return job.centred ? kernel(ColumnVariant<In, Job, Centre::mean>{}) : kernel(ColumnVariant<In, Job, Centre::zero>{});
}

}  // namespace norma::gpu
