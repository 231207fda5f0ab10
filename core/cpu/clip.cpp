#include <algorithm>
#include <array>
#include <numeric>
#include <vector>

#include "core/cpu/convert.hpp"
#include "core/cpu/kernels.hpp"

HWY_BEFORE_NAMESPACE();
namespace norma::cpu::HWY_NAMESPACE {
namespace {

/// Each lane is a chain of additions of its own, so vectors of any width give the same bits.
template <class T>
double sum_of_squares_in_f64(const T* values, int64_t count) {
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

double squares_of_chunk(const ClipTarget& chunk) {
  if (chunk.grad.dtype == DType::f64) return sum_of_squares_in_f64(chunk.grad.as<double>(), chunk.count);
  if (chunk.grad.dtype == DType::bf16) return sum_of_squares_in_f64(chunk.grad.as<BF16>(), chunk.count);
  // The compiler does not know the instructions for f16.
  std::array<float, kClipChunkBytes / 2> widened;
  return sum_of_squares_in_f64(widen(chunk.grad, chunk.count, widened.data()), chunk.count);
}

}  // namespace

void clip(const Clip& job) {
  const int64_t chunks = end_chunk(job.targets.back());
  std::vector<double> squares(chunks);
  parallel_for(chunks, chunks * kClipChunkBytes, [&](int64_t first, int64_t last) {
    for (int64_t chunk = first; chunk < last; ++chunk) {
      squares[chunk] = squares_of_chunk(clip_chunk(job.targets.data(), static_cast<int>(job.targets.size()), chunk));
    }
  });
  const double norm = std::sqrt(std::accumulate(squares.begin(), squares.end(), 0.0));
  job.norm.store_float(0, norm);
  *job.factor = clip_factor(norm, job.max_norm);
}

}  // namespace norma::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
