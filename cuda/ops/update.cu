// An optimizer step for many parameters in one launch. Their descriptions travel as the kernel's arguments.
#include "cuda/runtime/launch.cuh"

namespace norma::gpu {
namespace {

constexpr int kThreads = 256;
constexpr int kElementsPerBlock = 4 * kThreads;

struct Batch {
  static constexpr int kCapacity = 48;  // arguments are limited to 4 KB
  int size = 0;
  UpdateTarget targets[kCapacity];
  int64_t block_ends[kCapacity];
};

__global__ void count_steps(const __grid_constant__ Batch batch) {
  wait_for_earlier_kernels();
  ++*batch.targets[threadIdx.x].step;
}

__global__ void update_kernel(const __grid_constant__ Batch batch, const UpdateRule rule, const double* lr) {
  wait_for_earlier_kernels();
  int index = 0;
  while (blockIdx.x >= batch.block_ends[index]) ++index;
  const UpdateTarget& target = batch.targets[index];
  const int64_t first = (blockIdx.x - (index > 0 ? batch.block_ends[index - 1] : 0)) * kElementsPerBlock;
  const int64_t last = min(target.count, first + kElementsPerBlock);
  with_float_type(target.parameter.dtype, [&](auto type) {
    const Updater<decltype(type)> updater(rule, target, *lr);
    for (int64_t i = first + threadIdx.x; i < last; i += kThreads) {
      rule.kind == UpdateRule::Kind::adamw ? updater.adamw(i) : updater.sgd(i);
    }
  });
}

}  // namespace

void update(Queue& queue, const UpdateRule& rule, const double* lr, std::span<const UpdateTarget> targets) {
  while (!targets.empty()) {
    Batch batch{};
    int64_t blocks = 0;
    for (; !targets.empty() && batch.size < Batch::kCapacity; targets = targets.subspan(1)) {
      blocks += ceil_div(targets[0].count, kElementsPerBlock);
      batch.targets[batch.size] = targets[0];
      batch.block_ends[batch.size++] = blocks;
    }
    launch(queue, count_steps, {1, dim3(batch.size)}, batch);
    launch(queue, update_kernel, {blocks, kThreads}, batch, rule, lr);
  }
}

}  // namespace norma::gpu
