#include "core/backend/im2col.hpp"
#include "cuda/primitives/launch.cuh"

namespace norma::gpu {
namespace {

template <class T, class Index>
__global__ void window_kernel(const __grid_constant__ Windows job) {
  wait_for_earlier_kernels();
  const int64_t workers = job.planes() * job.positions();
  for (int64_t worker = global_thread(); worker < workers; worker += global_threads())
    window_op_as_worker<T>(job, Index(worker));
}

}  // namespace

void window_op(Queue& queue, const Windows& job) {
  with_float_type(job.image.dtype, [&]<class T>(T /*type*/) {
    launch(queue, job.is_small() ? window_kernel<T, int> : window_kernel<T, int64_t>,
           starting_early(grid_for(job.planes() * job.positions())), job);
  });
}

}  // namespace norma::gpu
