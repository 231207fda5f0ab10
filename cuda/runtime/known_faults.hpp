// The jobs that cuDNN and cuBLAS cannot do, or get wrong, on some GPUs. These are plain functions of the GPU's compute
// capability, such as 90, so the tests have them without a GPU.
#pragma once

#include <algorithm>

#include "core/backend/attention.hpp"
#include "core/backend/gemm.hpp"

namespace norma::gpu {

/// On sm_12x, cuBLAS 13.1 to 13.6 may misread a batch whose matrices overlap or interleave, or are all the same one.
inline bool cublas_misreads_batch(const backend::Matrix& matrix, int64_t batch, int64_t rows, int64_t columns,
                                  int compute_capability) {
  return compute_capability / 10 == 12 && batch > 1 &&
         matrix.batch_stride < (matrix.transposed ? columns : rows) * matrix.pitch;
}

namespace cudnn {

/// Attention's kernels have their samples and heads on axes of the grid that end here.
inline constexpr int64_t kMostHeadsOfALaunch = 65535;

/// The backward pass has to be a deterministic one. `version` is cuDNN's, such as 91900.
inline bool takes_attention(const backend::AttentionKind& kind, int compute_capability, int version) {
  const int major = compute_capability / 10;
  const int64_t widest = std::max(kind.width, kind.value_width);
  if (version == 0 || major < 8 || widest > 256 || kind.group > kMostHeadsOfALaunch) return false;
  if (kind.has_dropout && version >= 91100 && version < 91400) return false;  // its heuristics fail
  if (major >= 10 && kind.queries == 1 && version >= 91900) return false;     // a wrong result: pytorch#193893

  const bool is_sm100_family = major == 10 || major == 11;
  if (is_sm100_family) {
    // These are in the frontend's sdpa/fwd/backend_guard.py: a wrong result, and a misaligned access.
    if (kind.width <= 128 && kind.value_width > 128 && version >= 92301 && version < 92900) return false;
    if (kind.has_bias && version >= 92800) return false;
  }
  if (!kind.has_backward) return true;
  // The empty half of the last tile of keys scores 0, which gives NaN beside scores below −88: pytorch#196678.
  if (major == 9 && version >= 92000 && kind.keys % 128 == 64 && (kind.has_bias || !kind.causal)) return false;
  if (is_sm100_family && (kind.has_dropout || version < 91800)) return false;
  if (widest <= 128 || major == 9) return true;
  return major == 10 && ((kind.width == 192 && kind.value_width == 128) ||
                         (kind.width == 256 && kind.value_width == 256 && version >= 92300));
}

}  // namespace cudnn
}  // namespace norma::gpu
