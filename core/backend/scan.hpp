// Cumulative sums.
#pragma once

#include "core/backend/reduce.hpp"

namespace norma::backend {

/// out[o, j, i] is the sum of in[o, 0..j, i], or with `reverse` that of in[o, j.., i]. `in` and `out` may be one array.
struct Scan {
  Around sizes;
  bool reverse;
  Array in, out;

  /// Where the element is that comes `step`-th in the order of the sum.
  NORMA_INLINE int64_t offset(int64_t outer, int64_t step, int64_t column) const {
    return (outer * sizes.length + (reverse ? sizes.length - 1 - step : step)) * sizes.inner + column;
  }
};

/// Calls `visit` with the type that the sums run in. That of integers is unsigned, so that it may wrap around.
template <class Visit>
void with_total_type(const Scan& job, Visit&& visit) {
  is_floating(job.in.dtype) ? visit(double{}) : visit(std::uint64_t{});
}

}  // namespace norma::backend
