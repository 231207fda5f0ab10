#include <algorithm>
#include <array>
#include <numeric>
#include <vector>

#include "core/cpu/kernels.hpp"

namespace norma::cpu {
namespace {

/// Each lane is a chain of additions of its own, so the compiler may use vectors without changing the order.
template <class A>
double sum_of_squares_in_f64(const A* values, int64_t count) {
  constexpr int kLanes = 16;
  std::array<double, kLanes> lanes = {};
  const auto square = [&](int64_t i) { return static_cast<double>(values[i]) * values[i]; };
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) {
    if constexpr (std::is_same_v<A, float>) prefetch(values + i, kAheadBytes, kCacheLine);
#pragma GCC unroll 16
    for (int lane = 0; lane < kLanes; ++lane) lanes[lane] += square(i + lane);
  }
  double total = std::accumulate(lanes.begin(), lanes.end(), 0.0);
  for (; i < count; ++i) total += square(i);
  return total;
}

double squares_of_chunk(const ClipTarget& chunk) {
  if (chunk.grad.dtype == DType::f64) return sum_of_squares_in_f64(chunk.grad.as<double>(), chunk.count);
  if (chunk.grad.dtype == DType::f32) return sum_of_squares_in_f64(chunk.grad.as<float>(), chunk.count);
  std::array<float, kClipChunkBytes / 2> widened;
  kernels().map(copy_rows(chunk.grad, 0, 1, chunk.count, {widened.data(), DType::f32}));
  return sum_of_squares_in_f64(widened.data(), chunk.count);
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

  const double factor = clip_factor(norm, job.max_norm);
  for (const ClipTarget& target : job.targets) {
    if (factor == 1 && target.out == target.grad.data) continue;
    Map scale = copy_rows(target.grad, 0, 1, target.count, {target.out, target.grad.dtype});
    scale.op = MapOp::multiply;
    scale.in[1].value = factor;
    kernels().map(scale);
  }
}

}  // namespace norma::cpu
