// Where a norm starts on a GPU.
#include "cuda/norm/columns/run.cuh"
#include "cuda/norm/rows/run.cuh"

namespace norma::gpu {

Tuning& tuning() {
  thread_local Tuning overrides;
  return overrides;
}

void norm_forward(Queue& queue, const NormForward& job) {
  job.channels_last ? run_columns(queue, job) : run_rows(queue, job);
}
void norm_backward(Queue& queue, const NormBackward& job) {
  job.channels_last ? run_columns(queue, job) : run_rows(queue, job);
}

}  // namespace norma::gpu
