// Clipping many gradients by their joint L2 norm.
#pragma once

#include <span>

#include "core/backend/scalar.hpp"

namespace norma::backend {

/// The work is cut into chunks of this size, each within one gradient. They are numbered through all gradients.
inline constexpr int kClipChunkBytes = 16 << 10;

/// One gradient, which is not empty.
struct ClipTarget {
  Array grad;
  int64_t count;
  int64_t first_chunk;
};

/// Writes the joint norm of the gradients, and the factor that clips them. Squares are added in f64, because the
/// gradients that need clipping are the ones whose squares overflow.
struct Clip {
  std::span<const ClipTarget> targets;
  double max_norm;
  Array norm;
  double* factor;
};

/// A norm of NaN leaves the gradients as they are.
NORMA_INLINE double clip_factor(double norm, double max_norm) { return norm > max_norm ? max_norm / (norm + 1e-6) : 1; }

/// The number of the chunk after the target's last.
inline int64_t end_chunk(const ClipTarget& target) {
  return target.first_chunk + ceil_div(target.count * size_of(target.grad.dtype), kClipChunkBytes);
}

/// One chunk of one of `count` targets, as a target of its own. nvcc miscompiles std::upper_bound in a kernel.
NORMA_INLINE ClipTarget clip_chunk(const ClipTarget* targets, int count, int64_t chunk) {
  int index = 0;
  for (int last = count - 1; index < last;) {
    const int middle = (index + last + 1) / 2;
    chunk < targets[middle].first_chunk ? last = middle - 1 : index = middle;
  }
  const ClipTarget& target = targets[index];
  const int64_t length = kClipChunkBytes / static_cast<int>(size_of(target.grad.dtype));
  const int64_t start = (chunk - target.first_chunk) * length, rest = target.count - start;
  return {target.grad + start, rest < length ? rest : length, chunk};
}

}  // namespace norma::backend
