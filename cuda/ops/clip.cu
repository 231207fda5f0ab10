// Gradient clipping in two launches. In the first, each block adds up the squares of its chunks. In the second, each
// block adds up those sums, all in the same order, and scales its chunks. The gradients' descriptions travel as the
// kernels' arguments, so a list that is too long for those takes two launches for each batch.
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
  bool is_in_place;
  ClipTarget targets[Capacity];
};

/// A thread's share of a chunk. It is the same at any alignment, and so is the order of the sum.
template <class T>
class ChunkShare {
 public:
  static constexpr int V = kPackBytes / sizeof(T);

  NORMA_DEVICE explicit ChunkShare(const ClipTarget& chunk) : count_(static_cast<int>(chunk.count)) {
    const T* grad = chunk.grad.as<T>();
    const auto addresses = reinterpret_cast<std::uintptr_t>(grad) | reinterpret_cast<std::uintptr_t>(chunk.out);
    has_packs_ = count_ % V == 0 && addresses % kPackBytes == 0;
    if (has_packs_) {
      each_element<kClipPacks>(
          [&](int p) { packs_[p] = start(p) < count_ ? load_raw<T, V>(grad + start(p)) : Raw<T, V>{}; });
      return;
    }
    each_element<kClipPacks>([&](int p) {
      const auto pack = make_pack<V>([&](int e) { return start(p) + e < count_ ? grad[start(p) + e] : T{}; });
      memcpy(&packs_[p], &pack, kPackBytes);
    });
  }

  NORMA_DEVICE void add_squares_to(double& total) const {
    each_element<kClipPacks>([&](int p) {
      const auto values = widen<Wide<T>, T, V>(packs_[p]);
      each_element<V>([&](int e) { total = fma(double{values[e]}, double{values[e]}, total); });
    });
  }

  NORMA_DEVICE void store_scaled(T* out, Wide<T> factor) const {
    each_element<kClipPacks>([&](int p) {
      if (start(p) >= count_) return;
      auto values = widen<Wide<T>, T, V>(packs_[p]);
      each_element<V>([&](int e) { values[e] *= factor; });
      if (has_packs_) return store_pack(out + start(p), values);
      each_element<V>([&](int e) {
        if (start(p) + e < count_) out[start(p) + e] = convert<T>(values[e]);
      });
    });
  }

 private:
  NORMA_DEVICE static int start(int pack) { return (pack * kClipThreads + static_cast<int>(threadIdx.x)) * V; }

  Raw<T, V> packs_[kClipPacks];
  int count_;
  bool has_packs_;
};

template <int Capacity>
__global__ void __launch_bounds__(kClipThreads, kClipBlocksPerSm)
    clip_sum_kernel(const __grid_constant__ ClipBatch<Capacity> batch, double* sums) {
  wait_for_earlier_kernels();
  double total = 0;
  for (int64_t index = batch.first_chunk + blockIdx.x; index < batch.end_chunk; index += gridDim.x) {
    const ClipTarget chunk = clip_chunk(batch.targets, batch.size, index);
    with_float_type(chunk.grad.dtype, [&](auto type) { ChunkShare<decltype(type)>(chunk).add_squares_to(total); });
  }
  total = ThreadGroup(kClipThreads, shared_memory()).sum(total);
  if (threadIdx.x == 0) sums[blockIdx.x] = total;
}

template <int Capacity>
__global__ void __launch_bounds__(kClipThreads, kClipBlocksPerSm)
    clip_scale_kernel(const __grid_constant__ ClipBatch<Capacity> batch, const double* sums, int sum_count,
                      double max_norm, Array norm_out) {
  wait_for_earlier_kernels();
  double total = 0;
  for (int i = threadIdx.x; i < sum_count; i += kClipThreads) total += sums[i];
  const double norm = sqrt(ThreadGroup(kClipThreads, shared_memory()).sum(total));
  if (global_thread() == 0) norm_out.store_float(0, norm);
  const double factor = clip_factor(norm, max_norm);
  if (factor == 1 && batch.is_in_place) return;
  // Backwards, to start with what L2 still holds.
  for (int64_t index = batch.end_chunk - 1 - blockIdx.x; index >= batch.first_chunk; index -= gridDim.x) {
    const ClipTarget chunk = clip_chunk(batch.targets, batch.size, index);
    if (factor == 1 && chunk.out == chunk.grad.data) continue;
    with_float_type(chunk.grad.dtype, [&](auto type) {
      using T = decltype(type);
      ChunkShare<T>(chunk).store_scaled(static_cast<T*>(chunk.out), static_cast<Wide<T>>(factor));
    });
  }
}

template <int Capacity>
void clip_in_batches(Queue& queue, const Clip& job) {
  const int64_t most_blocks = queue.properties().sm_count * kClipBlocksPerSm;
  const auto for_each_batch = [&](auto run) {
    for (std::size_t first = 0; first < job.targets.size(); first += Capacity) {
      const auto targets = job.targets.subspan(first, std::min<std::size_t>(Capacity, job.targets.size() - first));
      ClipBatch<Capacity> batch{targets[0].first_chunk, end_chunk(targets.back()), 0, true, {}};
      for (const ClipTarget& target : targets) {
        batch.targets[batch.size++] = target;
        batch.is_in_place = batch.is_in_place && target.out == target.grad.data;
      }
      const int64_t blocks = std::min(batch.end_chunk - batch.first_chunk, most_blocks);
      run(batch, starting_early({blocks, kClipThreads, kThreadGroupSharedBytes}));
    }
  };
  double* sums = queue.scratch<double>(ceil_div<int64_t>(std::ssize(job.targets), Capacity) * most_blocks);
  int sum_count = 0;
  for_each_batch([&](const ClipBatch<Capacity>& batch, const Grid& grid) {
    launch(queue, clip_sum_kernel<Capacity>, grid, batch, sums + sum_count);
    sum_count += static_cast<int>(grid.blocks);
  });
  for_each_batch([&](const ClipBatch<Capacity>& batch, const Grid& grid) {
    launch(queue, clip_scale_kernel<Capacity>, grid, batch, sums, sum_count, job.max_norm, job.norm);
  });
}

}  // namespace

void clip(Queue& queue, const Clip& job) {
  job.targets.size() <= kFewGradients ? clip_in_batches<kFewGradients>(queue, job)
                                      : clip_in_batches<kManyGradients>(queue, job);
}

}  // namespace norma::gpu
