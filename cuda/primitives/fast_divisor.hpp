// A GPU has no instruction for integer division, and takes about twenty others.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

#include "core/backend/scalar.hpp"

namespace norma::gpu {

/// Divides numbers below 2³¹ with one multiplication (Granlund and Montgomery, 1994).
class FastDivisor {
 public:
  FastDivisor() = default;
  explicit FastDivisor(std::int64_t divisor) {
    const auto bounded = static_cast<std::uint64_t>(std::clamp<std::int64_t>(divisor, 1, std::int64_t{1} << 31));
    shift_ = static_cast<unsigned>(std::bit_width(bounded - 1));
    factor_ = static_cast<unsigned>((((std::uint64_t{1} << shift_) - bounded) << 32) / bounded + 1);
  }

  NORMA_INLINE unsigned quotient_of(unsigned n) const {
    return (static_cast<unsigned>(std::uint64_t{n} * factor_ >> 32) + n) >> shift_;
  }

 private:
  unsigned shift_ = 0, factor_ = 1;
};

}  // namespace norma::gpu
