#pragma once

#include "core/backend/scalar.hpp"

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

template <class A>
struct SumOf {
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

template <class A>
struct MaxOf {
  A best = 0;
  int64_t where = -1;

  NORMA_INLINE void add(A value, int64_t index) {
    const bool best_is_nan = std::isnan(static_cast<double>(best));
    const bool is_nan = std::isnan(static_cast<double>(value));
    const bool tie = value == best || (is_nan && best_is_nan);
    if (where < 0 || (tie ? index < where : is_nan || value > best)) *this = {value, index};
  }
  NORMA_INLINE void merge(const MaxOf& other) {
    if (other.where >= 0) add(other.best, other.where);
  }
  NORMA_INLINE void store(const Reduce& job, int64_t at) const {
    job.op == ReduceOp::argmax ? job.out.store(at, where) : job.out.store(at, best);
  }
};

}  // namespace norma::backend
