#pragma once

#include <algorithm>
#include <bit>

#include "core/backend/scalar.hpp"

namespace norma::backend {

/// The least length from `length` on that a library's plan is built for. They are the powers of two up to 64, the
/// multiples of 64 up to 1024, and eight in each doubling from there. So lengths that vary share a few plans.
inline int64_t planned_length(int64_t length) {
  const auto count = static_cast<std::uint64_t>(length);
  if (count <= 64) return static_cast<int64_t>(std::bit_ceil(count));
  const auto step = static_cast<int64_t>(std::max<std::uint64_t>(std::bit_floor(count) / 8, 64));
  return ceil_div(length, step) * step;
}

}  // namespace norma::backend
