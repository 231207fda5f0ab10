// Where a norm starts on a GPU.
#include "cuda/norm/columns/run.cuh"
#include "cuda/norm/rows/run.cuh"
#include "cuda/primitives/launch.cuh"

namespace norma::gpu {
namespace {

template <class Acc>
__global__ void moments_kernel(const __grid_constant__ NormForward job, const MomentTargets targets) {
  wait_for_earlier_kernels();
  for (int64_t row = global_thread(); row < job.rows(); row += global_threads())
    targets.write(Stats<Acc, true>::load(job.stats, row, job), row, job);
}

}  // namespace

Tuning& tuning() {
  thread_local Tuning overrides;
  return overrides;
}

bool norm(Queue& queue, const NormJob& job) {
  if (job.has(JobRole::sum) && job.channels_last) {
    job.is_backward() ? run_columns(queue, job.backward()) : run_columns(queue, job.forward(), job.moments);
    return true;
  }
  if (job.has(JobRole::sum) && !run_rows(queue, job)) return false;
  if (job.moments.mean) {
    launch(queue, job.x_dtype == DType::f64 ? moments_kernel<double> : moments_kernel<float>, grid_for(job.rows()),
           job.forward(), job.moments);
  }
  return true;
}

}  // namespace norma::gpu
