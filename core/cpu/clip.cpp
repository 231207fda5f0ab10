#include <algorithm>
#include <array>
#include <numeric>
#include <vector>

#include "core/cpu/gemv.hpp"
#include "core/cpu/kernels.hpp"

namespace norma::cpu {
namespace {

/// Each lane is a chain of additions of its own, so vectors of any width give the same bits.
template <class T>
NORMA_INLINE double sum_of_squares_in_f64(const T* values, int64_t count) {
  constexpr int kLanes = 32;
  std::array<double, kLanes> lanes = {};
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) {
    prefetch(values + i, kAheadBytes, kLanes * sizeof(T));
#pragma omp simd
    for (int lane = 0; lane < kLanes; ++lane) {
      const auto value = convert<double>(values[i + lane]);
      lanes[lane] += value * value;
    }
  }
  double total = std::accumulate(lanes.begin(), lanes.end(), 0.0);
  for (; i < count; ++i) total += convert<double>(values[i]) * convert<double>(values[i]);
  return total;
}

NORMA_INLINE double squares_of_chunk(const ClipTarget& chunk) {
  if (chunk.grad.dtype == DType::f64) return sum_of_squares_in_f64(chunk.grad.as<double>(), chunk.count);
  if (chunk.grad.dtype == DType::bf16) return sum_of_squares_in_f64(chunk.grad.as<BF16>(), chunk.count);
  // The compiler does not know the instructions for f16.
  std::array<float, kClipChunkBytes / 2> widened;
  const Array values = chunk.grad.dtype == DType::f32 ? chunk.grad : Array{widened.data(), DType::f32};
  if (values.data != chunk.grad.data) kernels().map(copy_rows(chunk.grad, 0, 1, chunk.count, values));
  return sum_of_squares_in_f64(values.as<float>(), chunk.count);
}

// With two f64 to a vector, the conversions are slower than memory.
#ifdef __x86_64__
[[gnu::target("avx2")]]
#endif
double
squares_with_avx2(const ClipTarget& chunk) {
  return squares_of_chunk(chunk);
}

}  // namespace

void clip(const Clip& job) {
  const int64_t chunks = end_chunk(job.targets.back());
  std::vector<double> squares(chunks);
  parallel_for(chunks, chunks * kClipChunkBytes, [&](int64_t first, int64_t last) {
    for (int64_t chunk = first; chunk < last; ++chunk) {
      const ClipTarget part = clip_chunk(job.targets.data(), static_cast<int>(job.targets.size()), chunk);
      squares[chunk] = has_avx2() ? squares_with_avx2(part) : squares_of_chunk(part);
    }
  });
  const double norm = std::sqrt(std::accumulate(squares.begin(), squares.end(), 0.0));
  job.norm.store_float(0, norm);
  *job.factor = clip_factor(norm, job.max_norm);
}

}  // namespace norma::cpu
