// The products of one 16-bit matrix with a few vectors, which take as long as it takes to read the matrix.
// The matrix is widened in registers, and the sums are f32.
#include <algorithm>

#include "core/cpu/kernels.hpp"
#include "core/cpu/norm/pack.hpp"

HWY_BEFORE_NAMESPACE();
namespace norma::cpu::HWY_NAMESPACE {
namespace {

/// out[count, side] = vectors[count, k] · matrix[k, side]
struct Gemv {
  int64_t count, side, k;
  const float* vectors;
  Matrix matrix;
  float* out;
};

using GemvTag = hn::CappedTag<float, 8>;  // with wider vectors, a large matrix in rows of k is read more slowly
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

/// One product of a batch. With few columns, it computes the transpose, bᵀ·aᵀ.
template <class T>
void gemm_as_gemv(const Gemm& job, int64_t index) {
  const bool transposes = job.m > job.n;
  Matrix few = transposes ? job.b : job.a, matrix = transposes ? job.a : job.b;
  for (Matrix* operand : {&few, &matrix}) {
    operand->values = operand->values + index * operand->batch_stride;
    operand->transposed = operand->transposed != transposes;
  }
  const int64_t count = std::min(job.m, job.n), side = std::max(job.m, job.n);
  const Scratch<float> vectors(count * job.k), products(count * side);
  Map widen = copy_rows(few.values, few.pitch, count, job.k, {vectors.data(), DType::f32});
  if (few.transposed) widen.in[0].strides = {few.pitch, 1};
  cpu_backend().map(widen);

  const Gemv product{count, side, job.k, vectors.data(), matrix, products.data()};
  parallel_for(ceil_div(side, kGemvLine), side * job.k * 2, [&](int64_t first, int64_t last) {
    gemv_range<T>(product, first * kGemvLine, std::min(last * kGemvLine, side));
  });

  Map finish = copy_rows({products.data(), DType::f32}, side, count, side, job.out + index * job.m * job.n);
  if (transposes) finish.out.strides = {count, 1};
  if (job.bias) {
    finish.op = MapOp::add;
    finish.in[1] = {job.bias, {transposes ? 0 : 1, transposes ? 1 : 0}};
  }
  cpu_backend().map(finish);
}

}  // namespace

/// Takes a 16-bit product with so few rows, or columns, that an f32 copy of the other operand would take most of the
/// time. Returns false for any other, and for a target that cannot load 16-bit vectors.
bool gemv(const Gemm& job) {
  constexpr int64_t kMostVectors = 8, kShortestSide = 32;
  if (std::min(job.m, job.n) > kMostVectors || std::max(job.m, job.n) < kShortestSide) return false;
  return with_float_type(job.dtype, [&]<class T>(T /*type*/) {
    if constexpr (kHalfVectors && sizeof(T) == 2) {
      parallel_for(job.batch, shared_bytes(job), [&](int64_t first, int64_t last) {
        for (int64_t index = first; index < last; ++index) gemm_as_gemv<T>(job, index);
      });
      return true;
    }
    return false;
  });
}

}  // namespace norma::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
