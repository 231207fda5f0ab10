// The mean and the variance that a norm has measured.
#include "core/backend/moments.hpp"
#include "cuda/norm/columns/run.cuh"
#include "cuda/primitives/launch.cuh"

namespace norma::gpu {
namespace {

template <class Acc>
__global__ void moments_kernel(const __grid_constant__ NormMoments job) {
  wait_for_earlier_kernels();
  for (int64_t row = global_thread(); row < job.rows(); row += global_threads())
    job.targets.write(Stats<Acc, true>::load(job.stats, row, job), row, job);
}

}  // namespace

void norm_moments(Queue& queue, const NormMoments& job) {
  if (job.x != nullptr && job.channels_last) return run_columns(queue, job, job.targets);
  if (job.x != nullptr) norm_forward(queue, job);
  launch(queue, job.x_dtype == DType::f64 ? moments_kernel<double> : moments_kernel<float>,
         starting_early(grid_for(job.rows())), job);
}

}  // namespace norma::gpu
