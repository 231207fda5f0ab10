#include "core/backend/dropout.hpp"
#include "cuda/primitives/launch.cuh"
#include "cuda/primitives/pack.cuh"

namespace norma::gpu {
namespace {

constexpr int kPacks = 4;  // for each thread

/// `is_kept(e)` says whether element e of the pack stays.
template <class T, int V, class IsKept>
NORMA_DEVICE void store_kept(const Dropout& job, int64_t at, const Raw<T, V>& raw, IsKept is_kept) {
  using A = Wide<T>;
  const auto x = widen<A, T, V>(raw);
  const auto scale = static_cast<A>(job.scale);
  store_pack(job.out.as<T>() + at, make_pack<V>([&](int e) { return is_kept(e) ? x[e] * scale : A{0}; }));
}

/// For aligned row-major tensors. The masks are computed while the loads are in flight.
template <class T>
__global__ void __launch_bounds__(kDefaultThreads) dropout_kernel(const __grid_constant__ Dropout job, int64_t count) {
  constexpr int V = kPackBytes / sizeof(T), kStep = kDefaultThreads * V;
  const int64_t first = int64_t{blockIdx.x} * (kPacks * kStep) + threadIdx.x * V;
  wait_for_earlier_kernels();
  const RandomState key = *job.key;
  const auto x = make_pack<kPacks>([&](int p) {
    return first + p * kStep + V <= count ? load_raw<T, V>(job.x.as<T>() + first + p * kStep) : Raw<T, V>{};
  });
  each_element<kPacks>([&](int p) {
    const int64_t at = first + p * kStep;
    if (at >= count) return;
    const unsigned kept =
        kept_of_group(key, job.last_dropped, std::uint64_t(at) / kMaskGroup) >> (threadIdx.x * V % kMaskGroup);
    if (at + V <= count) return store_kept<T, V>(job, at, x[p], [&](int e) { return (kept >> e & 1) != 0; });
#pragma unroll 1
    for (int e = 0; at + e < count; ++e) {
      store_kept<T, 1>(job, at + e, load_raw<T, 1>(job.x.as<T>() + at + e), [&](int) { return (kept >> e & 1) != 0; });
    }
  });
}

/// With the channels last, the elements of a mask's group are a pixel apart. So a thread takes V channels of as many
/// pixels. With V = 1, this serves any sizes and alignment.
template <class T, int V>
__global__ void __launch_bounds__(kDefaultThreads) dropout_of_pixels_kernel(const __grid_constant__ Dropout job) {
  const int64_t channels = job.sizes.length, pixels = job.sizes.inner;
  const std::uint64_t across = channels / V, down = ceil_div(pixels, kMaskGroup);
  wait_for_earlier_kernels();
  const RandomState key = *job.key;
  for (std::uint64_t task = global_thread(); task < job.sizes.outer * down * across; task += global_threads()) {
    const int64_t channel = task % across * V, pixel = task / across % down * kMaskGroup, sample = task / across / down;
    const int64_t first = (sample * pixels + pixel) * channels + channel;
    const auto x = make_pack<kMaskGroup>(
        [&](int p) { return pixel + p < pixels ? load_raw<T, V>(job.x.as<T>() + first + p * channels) : Raw<T, V>{}; });
    std::uint64_t kept = 0;  // a byte for each channel
#pragma unroll 2
    for (int e = V - 1; e >= 0; --e) {
      const std::uint64_t index = (sample * channels + channel + e) * pixels + pixel;
      unsigned bits = kept_of_group(key, job.last_dropped, index / kMaskGroup);
      if (index % kMaskGroup != 0) bits |= kept_of_group(key, job.last_dropped, index / kMaskGroup + 1) << kMaskGroup;
      kept = kept << kMaskGroup | (bits >> index % kMaskGroup & kAll<kMaskGroup>);
    }
    each_element<kMaskGroup>([&](int p) {
      if (pixel + p >= pixels) return;
      store_kept<T, V>(job, first + p * channels, x[p], [&](int e) { return (kept >> (e * kMaskGroup + p) & 1) != 0; });
    });
  }
}

}  // namespace

void dropout(Queue& queue, const Dropout& job) {
  const auto [samples, channels, pixels] = job.sizes;
  const int64_t count = samples * channels * pixels, groups = samples * channels * ceil_div(pixels, kMaskGroup);
  const bool aligned = are_aligned(kPackBytes, job.x.data, job.out.data);
  with_float_type(job.x.dtype, [&, channels = channels](auto type) {
    using T = decltype(type);
    constexpr int V = kPackBytes / sizeof(T);
    if (aligned && channels == 1) {
      launch(queue, dropout_kernel<T>, grid_for(ceil_div(count, V * kPacks)), job, count);
    } else if (aligned && channels % V == 0) {
      launch(queue, dropout_of_pixels_kernel<T, V>, grid_for(groups / V), job);
    } else {
      launch(queue, dropout_of_pixels_kernel<T, 1>, grid_for(groups), job);
    }
  });
}

}  // namespace norma::gpu
