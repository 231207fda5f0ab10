// Attention as one kernel, which keeps the scores on the chip.
#pragma once

#include <array>

#include "core/backend/scalar.hpp"

namespace norma::backend {

/// A tensor [batch, heads, length, width] whose rows are dense and aligned to 16 bytes. It may be absent.
struct Heads {
  Array values = {};
  std::array<int64_t, 4> sizes = {}, strides = {};
};

/// What decides whether a device's fused kernel may take a call.
struct AttentionKind {
  int64_t queries, width, value_width;
  int64_t group = 1;  // the heads that share a key head
  bool has_bias = false, has_dropout = false, has_backward = false;
  int64_t keys = 0;
  bool causal = false;
};

/// out = dropout(softmax(q·kᵀ·scale + bias))·v in f16 or bf16, or with a `dout`, the gradients of q, k and v.
struct Attention {
  Heads q, k, v, out;
  Heads stats;  // f32 and contiguous, of width 1: the logarithm of each query's Σexp, which backward reads
  Heads bias;   // f32, with size 1 on the axes that share it
  double scale;
  bool causal;
  double dropout;
  Array seed;  // one i64, if there is dropout
  Heads dout = {}, dq = {}, dk = {}, dv = {};
};

}  // namespace norma::backend
