// The gradients' norm in two launches. In the first, each block adds up the squares of its chunks, and in the second
// one block adds up those sums. The gradients' descriptions travel as the kernel's arguments, in batches.
#include "core/backend/clip.hpp"
#include "cuda/primitives/launch.cuh"
#include "cuda/primitives/pack.cuh"
#include "cuda/primitives/thread_group.cuh"

namespace norma::gpu {
namespace {

constexpr int kClipThreads = 256, kClipBlocksPerSm = 4;
constexpr int kClipPacks = kClipChunkBytes / kPackBytes / kClipThreads;  // of each thread, all in flight at once

// Arguments are limited to 4 KB before CUDA 12.1, and to 32 KB since. Short ones launch faster.
constexpr int kFewGradients = 96;
constexpr int kManyGradients = CUDART_VERSION >= 12010 ? 800 : kFewGradients;

template <int Capacity>
struct ClipBatch {
  int64_t first_chunk, end_chunk;
  int size;
  ClipTarget targets[Capacity];
};

/// Adds the squares of a thread's share of a chunk. That is the same at any alignment, and so is the order of the sum.
template <class T>
NORMA_DEVICE void add_squares(double& total, const T* grad, int count) {
  constexpr int V = kPackBytes / sizeof(T);
  const auto start = [](int pack) { return (pack * kClipThreads + static_cast<int>(threadIdx.x)) * V; };
  Raw<T, V> packs[kClipPacks];
  if (count % V == 0 && are_aligned(kPackBytes, grad)) {
    each_element<kClipPacks>(
        [&](int p) { packs[p] = start(p) < count ? load_raw<T, V>(grad + start(p)) : Raw<T, V>{}; });
  } else {
    each_element<kClipPacks>([&](int p) {
      const auto pack = make_pack<V>([&](int e) { return start(p) + e < count ? grad[start(p) + e] : T{}; });
      memcpy(&packs[p], &pack, kPackBytes);
    });
  }
  each_element<kClipPacks>([&](int p) {
    const auto values = widen<Wide<T>, T, V>(packs[p]);
    each_element<V>([&](int e) { total = fma(double{values[e]}, double{values[e]}, total); });
  });
}

template <int Capacity>
__global__ void __launch_bounds__(kClipThreads, kClipBlocksPerSm)
    clip_sum_kernel(const __grid_constant__ ClipBatch<Capacity> batch, double* sums) {
  wait_for_earlier_kernels();
  double total = 0;
  for (int64_t index = batch.first_chunk + blockIdx.x; index < batch.end_chunk; index += gridDim.x) {
    const ClipTarget chunk = clip_chunk(batch.targets, batch.size, index);
    with_float_type(chunk.grad.dtype, [&]<class T>(T /*type*/) {
      add_squares(total, chunk.grad.as<T>(), static_cast<int>(chunk.count));
    });
  }
  total = ThreadGroup(kClipThreads, shared_memory()).sum(total);
  if (threadIdx.x == 0) sums[blockIdx.x] = total;
}

__global__ void clip_factor_kernel(const double* sums, int count, double max_norm, Array norm_out, double* factor) {
  wait_for_earlier_kernels();
  double total = 0;
  for (int i = threadIdx.x; i < count; i += kClipThreads) total += sums[i];
  const double norm = sqrt(ThreadGroup(kClipThreads, shared_memory()).sum(total));
  if (threadIdx.x != 0) return;
  norm_out.store_float(0, norm);
  *factor = clip_factor(norm, max_norm);
}

template <int Capacity>
void clip_in_batches(Queue& queue, const Clip& job) {
  const int64_t most_blocks = queue.properties().sm_count * kClipBlocksPerSm;
  double* sums = queue.scratch<double>(ceil_div<int64_t>(std::ssize(job.targets), Capacity) * most_blocks);
  int count = 0;
  for (std::size_t first = 0; first < job.targets.size(); first += Capacity) {
    const auto targets = job.targets.subspan(first, std::min<std::size_t>(Capacity, job.targets.size() - first));
    ClipBatch<Capacity> batch{targets[0].first_chunk, end_chunk(targets.back()), static_cast<int>(targets.size()), {}};
    std::ranges::copy(targets, batch.targets);
    const int64_t blocks = std::min(batch.end_chunk - batch.first_chunk, most_blocks);
    launch(queue, clip_sum_kernel<Capacity>, {blocks, kClipThreads, kThreadGroupSharedBytes}, batch, sums + count);
    count += static_cast<int>(blocks);
  }
  launch(queue, clip_factor_kernel, {1, kClipThreads, kThreadGroupSharedBytes}, sums, count, job.max_norm, job.norm,
         job.factor);
}

}  // namespace

void clip(Queue& queue, const Clip& job) {
  job.targets.size() <= kFewGradients ? clip_in_batches<kFewGradients>(queue, job)
                                      : clip_in_batches<kManyGradients>(queue, job);
}

}  // namespace norma::gpu
