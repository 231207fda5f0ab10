// The small structs that the norms add up and hand on. Each has two fields of one type, so that one shuffle and one
// exchange serve them all.
#pragma once

#include "core/backend/scalar.hpp"

namespace norma::backend {

/// Σx over some elements, and how many they are.
template <class A>
struct SumAndCount {
  A sum, count;
};

/// Σd and Σd², where d is the deviation of x from some centre.
template <class A>
struct DeviationSums {
  A sum, squares;
};

/// Σg and Σg·x̂. Along a group, with g = dy·γ, they lead to DxTerms. Along a channel, with g = dy, they are dβ and dγ.
template <class A>
struct GradSums {
  A g, g_x_hat;
};

/// With g = dy·γ, dx = r·(g − offset − x̂·slope). For LayerNorm, offset is mean(g) and slope is mean(g·x̂).
template <class A>
struct DxTerms {
  A offset, slope;
};

/// The field-by-field sum of two of these structs.
template <class Sums>
NORMA_INLINE Sums add_fields(const Sums& a, const Sums& b) {
  const auto [a0, a1] = a;
  const auto [b0, b1] = b;
  return {a0 + b0, a1 + b1};
}

/// The same struct with fields of another precision.
template <class To, template <class> class Sums, class From>
NORMA_INLINE Sums<To> convert_fields(const Sums<From>& sums) {
  const auto [first, second] = sums;
  return {To(first), To(second)};
}

}  // namespace norma::backend
