#include <algorithm>
#include <array>
#include <vector>

#include "core/cpu/kernels.hpp"

namespace norma::cpu {
namespace {

constexpr int64_t kColumns = 256;     // side by side in one task
constexpr int64_t kChunk = 1 << 14;   // along the reduced axis in one task
constexpr int64_t kInterleaved = 16;  // independent chains for a contiguous run, so that it vectorises

template <class Accumulator, class A, class T>
void reduce_run(const T* in, int64_t first, int64_t last, Accumulator& result) {
  std::array<Accumulator, kInterleaved> chains = {};
  for (; first + kInterleaved <= last; first += kInterleaved) {
    for (int64_t i = 0; i < kInterleaved; ++i) chains[i].add(convert<A>(in[first + i]), first + i);
  }
  for (; first < last; ++first) result.add(convert<A>(in[first]), first);
  for (const Accumulator& chain : chains) result.merge(chain);
}

template <class Accumulator, class A, class T>
void reduce_with(const Reduce& job) {
  const Around sizes = job.sizes;
  const int64_t chunks = std::max<int64_t>(ceil_div(sizes.length, kChunk), 1);
  const int64_t blocks = ceil_div(sizes.inner, kColumns);
  const int64_t outputs = sizes.outer * sizes.inner;
  std::vector<Accumulator> partials(chunks > 1 ? outputs * chunks : 0);

  parallel_for(sizes.outer * blocks * chunks, outputs * sizes.length * 4, [&](int64_t first_task, int64_t last_task) {
    std::array<Accumulator, kColumns> totals;
    for (int64_t task = first_task; task < last_task; ++task) {
      const int64_t chunk = task % chunks;
      const int64_t column = task / chunks % blocks * kColumns;
      const int64_t outer = task / chunks / blocks;
      const int64_t columns = std::min(kColumns, sizes.inner - column);
      const int64_t last = std::min(sizes.length, (chunk + 1) * kChunk);
      const T* in = job.in.as<T>() + outer * sizes.length * sizes.inner + (sizes.length > 0 ? column : 0);
      std::fill_n(totals.begin(), columns, Accumulator{});
      if (sizes.inner == 1) {
        reduce_run<Accumulator, A>(in, chunk * kChunk, last, totals[0]);
      } else {
        for (int64_t j = chunk * kChunk; j < last; ++j) {
          for (int64_t i = 0; i < columns; ++i) totals[i].add(convert<A>(in[j * sizes.inner + i]), j);
        }
      }
      for (int64_t i = 0; i < columns; ++i) {
        const int64_t at = outer * sizes.inner + column + i;
        chunks == 1 ? totals[i].store(job, at) : void(partials[at * chunks + chunk] = totals[i]);
      }
    }
  });

  for (int64_t at = 0; chunks > 1 && at < outputs; ++at) {
    Accumulator total;
    for (int64_t chunk = 0; chunk < chunks; ++chunk) total.merge(partials[at * chunks + chunk]);
    total.store(job, at);
  }
}

}  // namespace

void reduce(const Reduce& job) {
  with_type(job.in.dtype, [&]<class T>(T /*type*/) {
    using A = std::conditional_t<std::is_integral_v<T> || std::is_same_v<T, Bool>, int64_t, double>;
    job.op == ReduceOp::sum ? reduce_with<SumOf<A>, A, T>(job) : reduce_with<MaxOf<A>, A, T>(job);
  });
}

}  // namespace norma::cpu
