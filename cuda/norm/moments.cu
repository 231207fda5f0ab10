// The mean and the variance that a norm has measured.
#include "core/backend/moments.hpp"
#include "cuda/primitives/launch.cuh"

namespace norma::gpu {
namespace {

template <class Acc>
__global__ void moments_kernel(const __grid_constant__ NormMoments job) {
  wait_for_earlier_kernels();
  for (int64_t row = global_thread(); row < job.rows(); row += global_threads()) write_moments<Acc>(job, row);
}

}  // namespace

void norm_moments(Queue& queue, const NormMoments& job) {
  launch(queue, job.x_dtype == DType::f64 ? moments_kernel<double> : moments_kernel<float>,
         starting_early(grid_for(job.rows())), job);
}

}  // namespace norma::gpu
