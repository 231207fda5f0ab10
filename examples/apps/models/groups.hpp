#pragma once

#include <algorithm>
#include <cstdint>

namespace example {

/// For a GroupNorm: up to 8 groups, of at least 8 channels each.
inline std::int64_t group_count(std::int64_t channels) {
  std::int64_t groups = std::clamp<std::int64_t>(channels / 8, 1, 8);
  while (channels % groups != 0) --groups;
  return groups;
}

}  // namespace example
