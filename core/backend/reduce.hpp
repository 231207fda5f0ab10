#pragma once

#include "core/backend/map.hpp"

namespace norma::backend {

/// A contiguous tensor seen around one axis, as [outer, length, inner].
struct Around {
  int64_t outer = 1, length = 1, inner = 1;
};

enum class ReduceOp { sum, max, argmax };

/// out[o, i] = op over in[o, :, i]. A sum is divided by `divisor`.
struct Reduce {
  ReduceOp op;
  Around sizes;
  Array in, out;
  double divisor = 1;
};

/// dx = slope(in, x), for `multiply` or an activation's `_grad`, and the sums of dx. All three are contiguous, and dx
/// may be absent.
struct SlopeSums : Reduce {
  MapOp slope;
  Array x, dx;
};

template <class A>
struct SumOf {
  using Value = A;
  A total = 0;

  NORMA_INLINE void add(A value, int64_t /*index*/) {
    using Ring = std::conditional_t<std::is_integral_v<A>, std::uint64_t, A>;
    total = A(Ring(total) + Ring(value));
  }
  NORMA_INLINE void merge(const SumOf& other) { add(other.total, 0); }
  NORMA_INLINE void store(const Reduce& job, int64_t at) const {
    job.divisor == 1 ? job.out.store(at, total) : job.out.store(at, static_cast<double>(total) / job.divisor);
  }
};

/// Whether `value` takes the place of `best`. A NaN counts as the largest value.
template <class A>
NORMA_INLINE bool exceeds(A value, A best) {
  if constexpr (std::is_integral_v<A>) {
    return value > best;
  } else {
    return !(value <= best) & !std::isnan(best);
  }
}

template <class A>
struct MaxOf {
  using Value = A;
  A best = std::is_integral_v<A> ? std::numeric_limits<A>::min() : -std::numeric_limits<A>::infinity();

  NORMA_INLINE void add(A value, int64_t /*index*/) { best = exceeds(value, best) ? value : best; }
  NORMA_INLINE void merge(const MaxOf& other) { add(other.best, 0); }
  NORMA_INLINE void store(const Reduce& job, int64_t at) const { job.out.store(at, best); }
};

/// The first index of the largest value. Each accumulator is given its elements in the order of their indices.
template <class A>
struct ArgmaxOf {
  using Value = A;
  A best = MaxOf<A>{}.best;
  int64_t where = 0;  // right also if no element exceeds the lowest value

  NORMA_INLINE void add(A value, int64_t index) {
    where = exceeds(value, best) ? index : where;
    best = exceeds(value, best) ? value : best;
  }
  NORMA_INLINE void merge(const ArgmaxOf& other) {
    if (exceeds(other.best, best) || (!exceeds(best, other.best) && other.where < where)) *this = other;
  }
  NORMA_INLINE void store(const Reduce& job, int64_t at) const { job.out.store(at, where); }
};

/// Calls `visit` with the empty accumulator of `op`. Sums run in Total, and comparisons in A.
template <class Total, class A, class Visit>
void with_accumulator(ReduceOp op, Visit&& visit) {
  if (op == ReduceOp::sum) return visit(SumOf<Total>{});
  op == ReduceOp::max ? visit(MaxOf<A>{}) : visit(ArgmaxOf<A>{});
}

}  // namespace norma::backend
