// Sorting. Both back ends sort unsigned keys, so neither has a comparison for each dtype.
#pragma once

#include <cstring>

#include "core/backend/scalar.hpp"

namespace norma::backend {

/// Writes the first `kept` indices of the stable order of each row of in [rows, length] to indices [rows, kept].
struct Sort {
  int64_t rows, length, kept;
  bool descending;
  Array in;
  int64_t* indices;

  NORMA_INLINE int key_bits() const { return 8 * size_of(in.dtype); }
};

/// An unsigned number of T's width that rises with the value. The two zeros are equal, and every NaN is the largest.
template <class T>
NORMA_INLINE std::uint64_t ascending_key(T value) {
  constexpr std::uint64_t kSign = std::uint64_t{1} << (8 * sizeof(T) - 1);
  if constexpr (std::is_same_v<T, Bool> || std::is_unsigned_v<T>) {
    return convert<std::uint64_t>(value);
  } else if constexpr (std::is_integral_v<T>) {
    return kSign + static_cast<std::uint64_t>(value);
  } else {
    std::conditional_t<sizeof(T) == 8, std::uint64_t, std::conditional_t<sizeof(T) == 4, std::uint32_t, std::uint16_t>>
        bits = 0;
    std::memcpy(&bits, &value, sizeof(T));
    const std::uint64_t magnitude = bits & (kSign - 1);
    if (std::isnan(convert<Wide<T>>(value))) return kSign + (kSign - 1);
    return bits == magnitude ? kSign + magnitude : kSign - magnitude;
  }
}

/// The key of in[row, index], which has `key_bits()` bits. The job's order is that of rising keys.
NORMA_INLINE std::uint64_t sort_key(const Sort& job, int64_t row, int64_t index) {
  const std::uint64_t key = with_type(
      job.in.dtype, [&](auto type) { return ascending_key(job.in.as<decltype(type)>()[row * job.length + index]); });
  return job.descending ? (~std::uint64_t{0} >> (64 - job.key_bits())) - key : key;
}

}  // namespace norma::backend
