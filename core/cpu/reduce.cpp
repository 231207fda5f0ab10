// Sums and maxima over one axis, in a fixed order. Compiled once for each of Highway's targets, the loops become that
// target's vectors.
#include <hwy/highway.h>

#include <algorithm>
#include <array>
#include <vector>

#include "core/cpu/kernels.hpp"

HWY_BEFORE_NAMESPACE();
namespace norma::cpu::HWY_NAMESPACE {
namespace {

constexpr int64_t kColumns = 2048;  // side by side in one task: long runs of memory, whose totals stay in the L1 cache
constexpr int64_t kRunChunk = 1 << 14, kColumnChunk = 1 << 11;  // along the reduced axis in one task
constexpr int64_t kInterleaved = 32;  // independent chains for a contiguous run, so that it vectorises

template <class Accumulator, class T, class A = typename Accumulator::Value>
void reduce_run(const T* in, int64_t first, int64_t last, Accumulator& result) {
  std::array<Accumulator, kInterleaved> chains = {};
  for (; first + kInterleaved <= last; first += kInterleaved) {
    prefetch(in + first, kAheadBytes, kInterleaved * sizeof(T));
    // Without this, GCC 12 vectorises the outer loop, and its AVX2 code loses half of a sum of bytes.
#pragma omp simd
    for (int64_t i = 0; i < kInterleaved; ++i) chains[i].add(convert<A>(in[first + i]), first + i);
  }
  for (; first < last; ++first) result.add(convert<A>(in[first]), first);
  for (const Accumulator& chain : chains) result.merge(chain);
}

/// Indices would keep the loop from vectorising, so this finds the largest value first, and then its place.
template <class A, class T>
void reduce_run(const T* in, int64_t first, int64_t last, ArgmaxOf<A>& result) {
  constexpr int64_t kPiece = 512;
  int64_t best_piece = first;
  MaxOf<A> all;
  for (int64_t piece = first; piece < last; piece += kPiece) {
    MaxOf<A> largest;
    reduce_run(in, piece, std::min(last, piece + kPiece), largest);
    if (exceeds(largest.best, all.best)) best_piece = piece;
    all.merge(largest);
  }
  while (exceeds(all.best, convert<A>(in[best_piece]))) ++best_piece;
  result.add(all.best, best_piece);
}

/// Adds each value to its column's total, and fetches what lies `ahead` bytes later.
template <class Accumulator, class T, class A = typename Accumulator::Value>
void add_row(const T* HWY_RESTRICT row, int64_t columns, int64_t index, int64_t ahead,
             Accumulator* HWY_RESTRICT totals) {
  int64_t first = 0;
  for (; first + kInterleaved <= columns; first += kInterleaved) {
    prefetch(row + first, ahead, kInterleaved * sizeof(T));
#pragma omp simd
    for (int64_t i = 0; i < kInterleaved; ++i) totals[first + i].add(convert<A>(row[first + i]), index);
  }
  for (; first < columns; ++first) totals[first].add(convert<A>(row[first]), index);
}

/// It is out of line because it has code for each dtype of the result.
template <class Accumulator>
HWY_NOINLINE void store_totals(const Reduce& job, const Accumulator* totals, int64_t first, int64_t count) {
  for (int64_t i = 0; i < count; ++i) totals[i].store(job, first + i);
}

template <class Accumulator, class T, class A = typename Accumulator::Value>
void reduce_with(const Reduce& job) {
  const Around sizes = job.sizes;
  const int64_t chunk_length = sizes.inner == 1 ? kRunChunk : kColumnChunk;
  const int64_t chunks = std::max<int64_t>(ceil_div(sizes.length, chunk_length), 1);
  const int64_t blocks = ceil_div(sizes.inner, kColumns);
  const int64_t outputs = sizes.outer * sizes.inner;
  const int64_t ahead =
      ceil_div<int64_t>(kAheadBytes, std::min(kColumns, sizes.inner) * sizeof(T)) * sizes.inner * sizeof(T);
  std::vector<Accumulator> partials(chunks > 1 ? outputs * chunks : 0);

  parallel_for(sizes.outer * blocks * chunks, outputs * sizes.length * 4,
               [&](int64_t first_task, int64_t last_task) HWY_ATTR {
                 std::vector<Accumulator> totals(std::min(kColumns, sizes.inner));
                 for (int64_t task = first_task; task < last_task; ++task) {
                   const int64_t chunk = task % chunks;
                   const int64_t column = task / chunks % blocks * kColumns;
                   const int64_t outer = task / chunks / blocks;
                   const int64_t columns = std::min(kColumns, sizes.inner - column);
                   const int64_t last = std::min(sizes.length, (chunk + 1) * chunk_length);
                   const T* in = job.in.as<T>() + outer * sizes.length * sizes.inner + (sizes.length > 0 ? column : 0);
                   std::fill_n(totals.begin(), columns, Accumulator{});
                   if (sizes.inner == 1) {
                     reduce_run(in, chunk * chunk_length, last, totals[0]);
                   } else {
                     for (int64_t j = chunk * chunk_length; j < last; ++j) {
                       add_row(in + j * sizes.inner, columns, j, ahead, totals.data());
                     }
                   }
                   const int64_t at = outer * sizes.inner + column;
                   if (chunks == 1) store_totals(job, totals.data(), at, columns);
                   for (int64_t i = 0; chunks > 1 && i < columns; ++i) partials[(at + i) * chunks + chunk] = totals[i];
                 }
               });

  for (int64_t at = 0; chunks > 1 && at < outputs; ++at) {
    Accumulator total;
    for (int64_t chunk = 0; chunk < chunks; ++chunk) total.merge(partials[at * chunks + chunk]);
    store_totals(job, &total, at, 1);
  }
}

}  // namespace

void reduce(const Reduce& job) {
  with_type(job.in.dtype, [&]<class T>(T /*type*/) {
    constexpr bool kIsFloat = !std::is_integral_v<T> && !std::is_same_v<T, Bool>;
    using Total = std::conditional_t<kIsFloat, double, int64_t>;
    using A = std::conditional_t<kIsFloat, Wide<T>, int64_t>;
    with_accumulator<Total, A>(job.op,
                               [&]<class Accumulator>(Accumulator /*empty*/) { reduce_with<Accumulator, T>(job); });
  });
}

}  // namespace norma::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
