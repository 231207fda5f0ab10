#include "cuda/primitives/launch.cuh"
#include "cuda/primitives/thread_group.cuh"

namespace norma::gpu {
namespace {

template <class T>
__global__ void gather_kernel(const __grid_constant__ Indexed job, int threads_per_row, Fault* fault) {
  wait_for_earlier_kernels();
  const ThreadGroup threads(threads_per_row);
  each_task(threads, job.sizes.outer * job.count, [&](int64_t row, bool active) {
    if (active) gather_row<T>(job, row, threads.rank(), threads.size(), fault);
  });
}

/// A warp owns up to 32 columns of the table rows whose number is its own modulo `owners`, a power of two. It reads
/// all the indices, 32 at a time, and adds in their order, so there are no atomics.
template <class T>
__global__ void scatter_add_kernel(const __grid_constant__ Indexed job, int owners) {
  wait_for_earlier_kernels();
  const ThreadGroup warp(kWarpSize);
  const Around sizes = job.sizes;
  const int64_t across = ceil_div(sizes.inner, kWarpSize);
  each_task(warp, sizes.outer * owners * across, [&](int64_t task, bool active) {
    const int64_t column = task % across * kWarpSize + warp.rank();
    const int64_t owner = task / across % owners;
    const int64_t outer = task / across / owners;
    for (int64_t first = 0; active && first < job.count; first += kWarpSize) {
      const int64_t own = first + warp.rank() < job.count ? job.indices.load<int64_t>(first + warp.rank()) : -1;
      unsigned found = __ballot_sync(kWholeWarp, own >= 0 && own < sizes.length && (own & (owners - 1)) == owner);
      for (; found != 0; found &= found - 1) {
        const int lane = __ffs(found) - 1;
        const int64_t index = __shfl_sync(kWholeWarp, own, lane);
        if (column >= sizes.inner) continue;
        job.table.as<Wide<T>>()[(outer * sizes.length + index) * sizes.inner + column] +=
            convert<Wide<T>>(job.picked.as<T>()[(outer * job.count + first + lane) * sizes.inner + column]);
      }
    }
  });
}

}  // namespace

void gather(Queue& queue, const Indexed& job) {
  const int threads_per_row = threads_for(job.sizes.inner / 2, 256);
  with_type(job.table.dtype, [&](auto type) {
    launch(queue, gather_kernel<decltype(type)>,
           starting_early(grid_of_thread_groups(job.sizes.outer * job.count, threads_per_row)), job, threads_per_row,
           queue.context().fault());
  });
}

void scatter_add(Queue& queue, const Indexed& job) {
  const int64_t warps = job.sizes.outer * ceil_div(job.sizes.inner, kWarpSize);
  const int owners = threads_for(std::min(job.sizes.length, 32 * queue.properties().sm_count / warps), 4096);
  with_float_type(job.picked.dtype, [&](auto type) {
    launch(queue, scatter_add_kernel<decltype(type)>, starting_early(grid_of_thread_groups(warps * owners, kWarpSize)),
           job, owners);
  });
}

}  // namespace norma::gpu
