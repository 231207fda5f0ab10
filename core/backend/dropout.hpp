// Dropout's mask is a pure function of a key and of each element's row-major index. So it is never stored, and it is
// the same on every device, in every dtype and in both layouts.
#pragma once

#include "core/backend/generate.hpp"
#include "core/backend/reduce.hpp"

namespace norma::backend {

/// out = x·scale where the mask keeps an element, and else 0.
struct Dropout {
  /// x and out are [outer, length, inner] by index, and [outer, inner, length] in memory. So `length` is the count of
  /// channels if they are last, and else 1.
  Around sizes;
  Array x, out;
  const RandomState* key;
  std::uint32_t last_dropped;  // an element is dropped if its random word is at most this
  double scale;
};

/// The elements that share one call of Philox.
inline constexpr int kMaskGroup = 8;

/// A bit for each element of a group, which is set if it is kept. Two elements share a word of Philox, each with
/// another half on top. The lower half decides once in 65,536 times, and gives the probability all 32 bits.
NORMA_INLINE unsigned kept_of_group(RandomState key, std::uint32_t last_dropped, int64_t group) {
  const std::array<std::uint64_t, 2> bits = philox(key, group);
  const auto pair = [&](std::uint64_t wide) {
    const auto word = static_cast<std::uint32_t>(wide);
    return (word > last_dropped ? 1U : 0U) | ((word << 16 | word >> 16) > last_dropped ? 2U : 0U);
  };
  return pair(bits[0]) | pair(bits[0] >> 32) << 2 | pair(bits[1]) << 4 | pair(bits[1] >> 32) << 6;
}

}  // namespace norma::backend
