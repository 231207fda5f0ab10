// Sums and maxima over one axis, in a fixed order. A long axis is cut into chunks, which a second launch merges.
#include "cuda/runtime/team.cuh"

namespace norma::gpu {
namespace {

constexpr int kThreads = 256;

/// A block is [z: outer, y: along the axis, x: inner]. `read(accumulator, offset, j)` takes in one element.
/// With more than one chunk, the results go to `partials`, which is [outer, chunk, inner].
template <class Accumulator, class Read>
NORMA_DEVICE void reduce_axis(const Reduce& job, Around sizes, int64_t chunks, Accumulator* partials, Read read) {
  wait_for_earlier_kernels();
  auto* shared = reinterpret_cast<Accumulator*>(shared_memory()) +
                 (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
  const int64_t across = ceil_div(sizes.inner, blockDim.x);
  const int64_t tasks = ceil_div(sizes.outer, blockDim.z) * chunks * across;
  const int64_t chunk_length = ceil_div(sizes.length, chunks);
  for (int64_t task = blockIdx.x; task < tasks; task += gridDim.x) {
    const int64_t inner = task % across * blockDim.x + threadIdx.x;
    const int64_t chunk = task / across % chunks;
    const int64_t outer = task / across / chunks * blockDim.z + threadIdx.z;
    const bool active = inner < sizes.inner && outer < sizes.outer;
    const int64_t last = active ? min(sizes.length, (chunk + 1) * chunk_length) : 0;
    Accumulator total;
#pragma unroll 4
    for (int64_t j = chunk * chunk_length + threadIdx.y; j < last; j += blockDim.y) {
      read(total, (outer * sizes.length + j) * sizes.inner + inner, j);
    }
    for (unsigned half = blockDim.y / 2; half > 0; half /= 2) {
      if (threadIdx.y >= half && threadIdx.y < 2 * half) *shared = total;
      __syncthreads();
      if (threadIdx.y < half) total.merge(shared[half * blockDim.x]);
    }
    __syncthreads();
    if (!active || threadIdx.y != 0) continue;
    if (chunks == 1) {
      total.store(job, outer * sizes.inner + inner);
    } else {
      partials[(outer * chunks + chunk) * sizes.inner + inner] = total;
    }
  }
}

template <class Accumulator, class A, class T>
__global__ void reduce_elements(const __grid_constant__ Reduce job, int64_t chunks, Accumulator* partials) {
  reduce_axis(job, job.sizes, chunks, partials,
              [&](Accumulator& total, int64_t at, int64_t j) { total.add(convert<A>(job.in.as<T>()[at]), j); });
}

template <class Accumulator>
__global__ void reduce_partials(const __grid_constant__ Reduce job, Around sizes, const Accumulator* partials) {
  reduce_axis<Accumulator>(job, sizes, 1, nullptr,
                           [&](Accumulator& total, int64_t at, int64_t /*j*/) { total.merge(partials[at]); });
}

Grid grid_over(Around sizes, int accumulator_bytes) {
  const int x = team_for(sizes.inner, sizes.length > 8 ? 32 : kThreads);
  const int y = team_for(sizes.length / 4, kThreads / x);
  const int z = team_for(sizes.outer, std::min(64, kThreads / (x * y)));
  return {ceil_div(sizes.inner, x) * ceil_div(sizes.outer, z), dim3(x, y, z), kThreads * accumulator_bytes};
}

template <class Accumulator, class A, class T>
void reduce_with(Queue& queue, const Reduce& job) {
  Grid grid = grid_over(job.sizes, sizeof(Accumulator));
  // Enough chunks to fill the GPU, and to keep each thread's chain of sums short.
  const int64_t chain = ceil_div(job.sizes.length, grid.threads.y);
  const int64_t to_fill = std::min(chain / 32, ceil_div<int64_t>(16 * queue.facts().processors, grid.blocks));
  const int64_t chunks = std::max<int64_t>({1, to_fill, ceil_div(chain, 256)});
  const Around merged{job.sizes.outer, chunks, job.sizes.inner};
  auto* partials = queue.scratch<Accumulator>(chunks > 1 ? merged.outer * chunks * merged.inner : 0);
  grid.blocks *= chunks;
  launch(queue, reduce_elements<Accumulator, A, T>, grid, job, chunks, partials);
  if (chunks > 1)
    launch(queue, reduce_partials<Accumulator>, grid_over(merged, sizeof(Accumulator)), job, merged, partials);
}

}  // namespace

void reduce(Queue& queue, const Reduce& job) {
  with_type(job.in.dtype, [&](auto type) {
    using T = decltype(type);
    using A = std::conditional_t<std::is_integral_v<T> || std::is_same_v<T, Bool>, int64_t, Wide<T>>;
    job.op == ReduceOp::sum ? reduce_with<SumOf<A>, A, T>(queue, job) : reduce_with<MaxOf<A>, A, T>(queue, job);
  });
}

}  // namespace norma::gpu
