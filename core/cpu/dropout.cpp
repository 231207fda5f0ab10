// Dropout: first the mask, with a bit for each element in row-major order, and then one pass in the order of memory.
#include <algorithm>
#include <cstring>

#include "core/cpu/convert.hpp"
#include "core/cpu/kernels.hpp"

HWY_BEFORE_NAMESPACE();
namespace norma::cpu::HWY_NAMESPACE {
namespace {

constexpr int64_t kMaskRun = 256;

HWY_NOINLINE void draw_mask(RandomState key, std::uint32_t last_dropped, int64_t first, int64_t last,
                            std::uint8_t* mask) {
  for (int64_t group = first; group < last; ++group) mask[group] = kept_of_group(key, last_dropped, group);
}

/// Sets `kept` for the `count` elements from `first` on in memory.
HWY_NOINLINE void read_mask(const std::uint8_t* mask, Around sizes, int64_t first, int64_t count, std::uint8_t* kept) {
  if (sizes.length == 1) {
    for (int64_t i = 0; i < count; i += kMaskGroup) {
      // Byte e gets bit e.
      static_assert(std::endian::native == std::endian::little);
      const std::uint64_t bytes = mask[(first + i) / kMaskGroup] * 0x0101010101010101U & 0x8040201008040201U;
      std::memcpy(kept + i, &bytes, sizeof bytes);
    }
    return;
  }
  for (int64_t i = 0, pixel = first / sizes.length, channel = first % sizes.length; i < count; ++pixel, channel = 0) {
    std::uint64_t index = (pixel / sizes.inner * sizes.length + channel) * sizes.inner + pixel % sizes.inner;
    for (const int64_t end = std::min(count, i + sizes.length - channel); i < end; ++i, index += sizes.inner) {
      kept[i] = mask[index / kMaskGroup] >> index % kMaskGroup & 1U;
    }
  }
}

template <class A>
void drop_run(const Dropout& job, const std::uint8_t* mask, int64_t first, int64_t count) {
  std::array<std::uint8_t, kMaskRun> kept;
  alignas(64) std::array<A, kMaskRun> buffer;
  read_mask(mask, job.sizes, first, count, kept.data());
  const A* x = widen(job.x + first, count, buffer.data());
  const auto scale = static_cast<A>(job.scale);
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) {
    const A scaled = x[i] * scale;
    buffer[i] = kept[i] != 0 ? scaled : 0;
  }
  narrow(buffer.data(), count, job.out + first);
}

}  // namespace

void dropout(const Dropout& job) {
  const int64_t count = job.sizes.outer * job.sizes.length * job.sizes.inner, groups = ceil_div(count, kMaskGroup);
  const Scratch<std::uint8_t> mask(groups);
  parallel_for(groups, groups * 32,
               [&](int64_t first, int64_t last) { draw_mask(*job.key, job.last_dropped, first, last, mask.data()); });
  const auto drop = job.x.dtype == DType::f64 ? drop_run<double> : drop_run<float>;
  parallel_for(ceil_div(count, kMaskRun), count * 8, [&](int64_t first, int64_t last) {
    for (int64_t at = first * kMaskRun; at < last * kMaskRun; at += kMaskRun) {
      drop(job, mask.data(), at, std::min(kMaskRun, count - at));
    }
  });
}

}  // namespace norma::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
