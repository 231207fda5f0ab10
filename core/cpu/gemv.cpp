// The matrix is widened in registers, and the sums are f32.
#include "core/cpu/gemv.hpp"

#ifdef __x86_64__
// One target, because older ones cannot load 16-bit vectors and memory is slower than this one.
#define HWY_COMPILE_ONLY_STATIC
#define HWY_BASELINE_TARGETS HWY_AVX2
#include <algorithm>

#include "core/cpu/norm/pack.hpp"

HWY_BEFORE_NAMESPACE();
namespace norma::cpu::HWY_NAMESPACE {
namespace {

using GemvTag = hn::ScalableTag<float>;
constexpr int64_t kGemvLanes = hn::MaxLanes(GemvTag());
constexpr int64_t kGemvLine = kCacheLine / 2;

/// Asks for the line at this column in each of the `count` rows that follow the `count` from `at` on.
HWY_INLINE void prefetch_next_rows(const void* at, int count, int64_t pitch) {
  for (int r = count; r < 2 * count; ++r) prefetch(at, r * pitch * 2, 1);
}

/// Where k runs along the rows in memory: the dot products of four rows, from `first` on, with Count vectors.
template <int Count, class T>
HWY_NOINLINE void dot_rows(const Gemv& job, int64_t first, int64_t first_vector) {
  constexpr int kRows = 4;
  const GemvTag d;
  const int64_t length = job.k, pitch = job.matrix.pitch;
  const float* vectors = job.vectors + first_vector * length;
  std::array<const T*, kRows> rows;
  for (int r = 0; r < kRows; ++r) rows[r] = job.matrix.values.as<T>() + std::min(first + r, job.side - 1) * pitch;
  auto sums = Pack<GemvTag, kRows * Count>::all(0).vectors;
  int64_t k = 0;
  for (; k + kGemvLanes <= length; k += kGemvLanes) {
    if (k % kGemvLine == 0 && first_vector == 0) prefetch_next_rows(rows[0] + k, kRows, pitch);
#pragma GCC unroll 4
    for (int r = 0; r < kRows; ++r) {
      const auto values = load_wide(d, rows[r] + k);
#pragma GCC unroll 4
      for (int v = 0; v < Count; ++v) {
        sums[v * kRows + r] = hn::MulAdd(values, hn::LoadU(d, vectors + v * length + k), sums[v * kRows + r]);
      }
    }
  }
  std::array<float, std::size_t{kRows} * Count> totals;
#pragma GCC unroll 16
  for (int i = 0; i < kRows * Count; ++i) totals[i] = hn::GetLane(hn::SumOfLanes(d, sums[i]));
  for (int v = 0; v < Count; ++v) {
    for (int r = 0; r < kRows && first + r < job.side; ++r) {
      float total = totals[v * kRows + r];
      for (int64_t i = k; i < length; ++i) total += to_float(rows[r][i]) * vectors[v * length + i];
      job.out[(first_vector + v) * job.side + first + r] = total;
    }
  }
}

/// Where k runs across the rows in memory: adds multiples of Rows rows, from row k on, to some columns of the results.
template <int Rows, class T>
HWY_NOINLINE void add_rows(const Gemv job, int64_t k, int64_t first, int64_t last) {
  const GemvTag d;
  const int64_t pitch = job.matrix.pitch;
  const T* rows = job.matrix.values.as<T>() + k * pitch;
  int64_t column = first;
  for (; column + kGemvLanes <= last; column += kGemvLanes) {
    if (column % kGemvLine == 0) prefetch_next_rows(rows + column, Rows, pitch);
    const auto values =
        Pack<GemvTag, Rows>::generate([&](int r) NORMA_IN_LOOP { return load_wide(d, rows + r * pitch + column); });
    for (int64_t v = 0; v < job.count; ++v) {
      float* out = job.out + v * job.side + column;
      auto sum = hn::LoadU(d, out);
#pragma GCC unroll 8
      for (int r = 0; r < Rows; ++r) sum = hn::MulAdd(values[r], hn::Set(d, job.vectors[v * job.k + k + r]), sum);
      hn::StoreU(sum, d, out);
    }
  }
  for (; column < last; ++column) {
    for (int64_t v = 0; v < job.count; ++v) {
      float& sum = job.out[v * job.side + column];
      for (int r = 0; r < Rows; ++r) sum += to_float(rows[r * pitch + column]) * job.vectors[v * job.k + k + r];
    }
  }
}

template <class T>
void gemv_range(const Gemv& job, int64_t first, int64_t last) {
  if (job.matrix.transposed) {
    for (int64_t row = first; row < last; row += 4) {
      int64_t v = 0;
      for (; v + 2 <= job.count; v += 2) dot_rows<2, T>(job, row, v);
      if (v < job.count) dot_rows<1, T>(job, row, v);
    }
    return;
  }
  constexpr int64_t kColumns = 8192;  // the sums of so many stay in the cache
  constexpr int kRows = 8;
  for (; first < last; first += kColumns) {
    const int64_t end = std::min(first + kColumns, last);
    for (int64_t v = 0; v < job.count; ++v) std::fill_n(job.out + v * job.side + first, end - first, 0.0F);
    int64_t k = 0;
    for (; k + kRows <= job.k; k += kRows) add_rows<kRows, T>(job, k, first, end);
    for (; k < job.k; ++k) add_rows<1, T>(job, k, first, end);
  }
}

}  // namespace
}  // namespace norma::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

bool norma::cpu::has_avx2() {
  static const bool found = (hwy::SupportedTargets() & HWY_AVX2) != 0;
  return found;
}

void norma::cpu::gemv(const Gemv& job) {
  constexpr int64_t kLine = HWY_NAMESPACE::kGemvLine;
  const auto run =
      job.matrix.values.dtype == DType::f16 ? HWY_NAMESPACE::gemv_range<F16> : HWY_NAMESPACE::gemv_range<BF16>;
  parallel_for(ceil_div(job.side, kLine), job.side * job.k * 2,
               [&](int64_t first, int64_t last) { run(job, first * kLine, std::min(last * kLine, job.side)); });
}
#else
#include "core/base/fail.hpp"

bool norma::cpu::has_avx2() { return false; }
void norma::cpu::gemv(const Gemv& /*job*/) { fail("gemv: needs a processor with AVX2"); }
#endif
