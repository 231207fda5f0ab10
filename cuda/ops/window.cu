#include "core/backend/im2col.hpp"
#include "core/backend/pooling.hpp"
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

/// A thread's lanes are whole vectors of 16 bytes, in the values and in the chosen taps.
template <class T, class Index>
using PoolingLanes = PoolingPacks<T, sizeof(T) == 2 ? 8 : 4, Index, kPackBytes>;

template <class T, class Index>
__global__ void pooling_kernel(const __grid_constant__ PoolingLanes<T, Index> pooling) {
  wait_for_earlier_kernels();
  for (int64_t pack = global_thread(); pack < pooling.packs(); pack += global_threads())
    pooling.write_pack(Index(pack));
}

template <class T, class Index>
void start_windows(Queue& queue, const Windows& job) {
  if (job.pools()) {
    const PoolingLanes<T, Index> pooling(job);
    return launch(queue, pooling_kernel<T, Index>, starting_early(grid_for(pooling.packs())), pooling);
  }
  launch(queue, window_kernel<T, Index>, starting_early(grid_for(job.planes() * job.positions())), job);
}

}  // namespace

void window_op(Queue& queue, const Windows& job) {
  with_float_type(job.image.dtype, [&]<class T>(T /*type*/) {
    job.is_small() ? start_windows<T, int>(queue, job) : start_windows<T, int64_t>(queue, job);
  });
}

}  // namespace norma::gpu
