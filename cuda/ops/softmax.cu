#include "cuda/primitives/launch.cuh"
#include "cuda/primitives/thread_group.cuh"

namespace norma::gpu {
namespace {

constexpr int kMostThreads = 512;

template <class T>
__global__ void __launch_bounds__(kMostThreads)
    softmax_kernel(const __grid_constant__ Softmax job, int threads_per_row) {
  wait_for_earlier_kernels();
  ThreadGroup threads(threads_per_row, shared_memory());
  each_task(threads, job.rows,
            [&](int64_t row, bool active) { SoftmaxRow<T, ThreadGroup>(job, row, threads).write(active); });
}

NORMA_DEVICE Loss sum_over_block(Loss loss) {
  __syncthreads();  // an earlier reduction may still be reading the shared memory
  ThreadGroup block(blockDim.x, shared_memory());
  const auto [total, rows] = block.sum(SumAndCount<double>{loss.total, loss.rows});
  return {total, rows};
}

/// A grid of one block writes the mean itself. In a larger one, each block leaves its partial sum for mean_loss_kernel.
template <class T>
__global__ void __launch_bounds__(kMostThreads)
    loss_kernel(const __grid_constant__ Softmax job, int threads_per_row, Loss* partials, Fault* fault) {
  wait_for_earlier_kernels();
  ThreadGroup threads(threads_per_row, shared_memory());
  Loss loss;
  each_task(threads, job.rows, [&](int64_t index, bool active) {
    const SoftmaxRow<T, ThreadGroup> row(job, index, threads);
    if (active && threads.rank() == 0) loss.add(row.loss(fault));
  });
  loss = sum_over_block(loss);
  if (threadIdx.x == 0) gridDim.x == 1 ? loss.store_mean(job) : void(partials[blockIdx.x] = loss);
}

__global__ void mean_loss_kernel(const __grid_constant__ Softmax job, const Loss* partials, int64_t count) {
  wait_for_earlier_kernels();
  Loss loss;
  for (int64_t i = threadIdx.x; i < count; i += blockDim.x) loss.add(partials[i]);
  loss = sum_over_block(loss);
  if (threadIdx.x == 0) loss.store_mean(job);
}

/// One element for each thread of a short row, and eight in a long one.
int threads_for_row(int64_t width) {
  return width <= kWarpSize ? threads_for(width, kWarpSize) : std::max(kWarpSize, threads_for(width / 8, kMostThreads));
}

template <class T>
void mean_loss(Queue& queue, const Softmax& job) {
  constexpr int64_t kElementsOfOneBlock = 16 * kMostThreads, kMostPartials = 1 << 14;
  const Grid one_block = grid_of_thread_groups(1, kMostThreads);
  int threads_per_row = threads_for_row(job.width);
  Grid grid = grid_of_thread_groups(job.rows, threads_per_row);
  if (job.rows * job.width <= kElementsOfOneBlock) {
    threads_per_row = std::min({threads_per_row, kWarpSize, kMostThreads / threads_for(job.rows, kMostThreads)});
    grid = one_block;
  }
  grid.blocks = std::min(grid.blocks, kMostPartials);
  Loss* partials = queue.scratch<Loss>(grid.blocks > 1 ? grid.blocks : 0);
  launch(queue, loss_kernel<T>, starting_early(grid), job, threads_per_row, partials, queue.context().fault());
  if (grid.blocks > 1) launch(queue, mean_loss_kernel, starting_early(one_block), job, partials, grid.blocks);
}

}  // namespace

void softmax(Queue& queue, const Softmax& job) {
  with_float_type(job.x.dtype, [&](auto type) {
    if (job.op == SoftmaxOp::cross_entropy) return mean_loss<decltype(type)>(queue, job);
    const int threads_per_row = threads_for_row(job.width);
    launch(queue, softmax_kernel<decltype(type)>, starting_early(grid_of_thread_groups(job.rows, threads_per_row)), job,
           threads_per_row);
  });
}

}  // namespace norma::gpu
