#include "cuda/primitives/thread_group.cuh"

namespace norma::gpu {
namespace {

constexpr int kMostThreads = 512;

template <class T>
__global__ void __launch_bounds__(kMostThreads) softmax_kernel(const __grid_constant__ Softmax job, int team_size) {
  wait_for_earlier_kernels();
  ThreadGroup team(team_size, shared_memory());
  each_thread_group_task(team, job.rows,
                         [&](int64_t row, bool active) { SoftmaxRow<T, ThreadGroup>(job, row, team).write(active); });
}

NORMA_DEVICE Loss sum_over_block(Loss loss) {
  __syncthreads();  // an earlier team may still be reading the shared memory
  ThreadGroup block(blockDim.x, shared_memory());
  const Pair<double> total = block.sum(Pair<double>{loss.total, loss.rows});
  return {total.first, total.second};
}

/// A grid of one block writes the mean itself. In a larger one, each block leaves its part for mean_loss_kernel.
template <class T>
__global__ void __launch_bounds__(kMostThreads)
    loss_kernel(const __grid_constant__ Softmax job, int team_size, Loss* parts, Fault* fault) {
  wait_for_earlier_kernels();
  ThreadGroup team(team_size, shared_memory());
  Loss loss;
  each_thread_group_task(team, job.rows, [&](int64_t index, bool active) {
    const SoftmaxRow<T, ThreadGroup> row(job, index, team);
    if (active && team.rank() == 0) loss.add(row.loss(fault));
  });
  loss = sum_over_block(loss);
  if (threadIdx.x == 0) gridDim.x == 1 ? loss.store_mean(job) : void(parts[blockIdx.x] = loss);
}

__global__ void mean_loss_kernel(const __grid_constant__ Softmax job, const Loss* parts, int64_t count) {
  wait_for_earlier_kernels();
  Loss loss;
  for (int64_t i = threadIdx.x; i < count; i += blockDim.x) loss.add(parts[i]);
  loss = sum_over_block(loss);
  if (threadIdx.x == 0) loss.store_mean(job);
}

/// One element for each thread of a short row, and eight in a long one.
int thread_group_size_for_row(int64_t width) {
  return width <= 32 ? thread_group_size_for(width, 32) : std::max(32, thread_group_size_for(width / 8, kMostThreads));
}

template <class T>
void mean_loss(Queue& queue, const Softmax& job) {
  constexpr int64_t kElementsOfOneBlock = 16 * kMostThreads, kMostParts = 1 << 14;
  const Grid one_block = grid_of_thread_groups(1, kMostThreads);
  int team = thread_group_size_for_row(job.width);
  Grid grid = grid_of_thread_groups(job.rows, team);
  if (job.rows * job.width <= kElementsOfOneBlock) {
    team = std::min({team, 32, kMostThreads / thread_group_size_for(job.rows, kMostThreads)});
    grid = one_block;
  }
  grid.blocks = std::min(grid.blocks, kMostParts);
  Loss* parts = queue.scratch<Loss>(grid.blocks > 1 ? grid.blocks : 0);
  launch(queue, loss_kernel<T>, grid, job, team, parts, queue.context().fault());
  if (grid.blocks > 1) launch(queue, mean_loss_kernel, one_block, job, parts, grid.blocks);
}

}  // namespace

void softmax(Queue& queue, const Softmax& job) {
  with_float_type(job.x.dtype, [&](auto type) {
    if (job.op == SoftmaxOp::cross_entropy) return mean_loss<decltype(type)>(queue, job);
    const int team = thread_group_size_for_row(job.width);
    launch(queue, softmax_kernel<decltype(type)>, grid_of_thread_groups(job.rows, team), job, team);
  });
}

}  // namespace norma::gpu
