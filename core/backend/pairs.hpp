// Element-wise work on the pairs (i, i + pairs) of each row, whose two halves a and b meet in one formula.
#pragma once

#include <array>

#include "core/backend/scalar.hpp"

namespace norma::backend {

enum class PairOp {
  rotate,       // out = (a·cos − b·sin, b·cos + a·sin)
  rotate_back,  // the same with −sin, which is its gradient
  swiglu,       // out = silu(a)·b, of half the width
  swiglu_grad,  // out = (da, db)
};

/// Dense rows along three axes, the innermost first.
struct StridedRows {
  Array values = {};
  std::array<int64_t, 3> strides = {};
};

struct Pairs {
  PairOp op;
  std::array<int64_t, 3> sizes;
  int64_t pairs;
  StridedRows x, out;
  StridedRows cos = {}, sin = {};  // f32
  StridedRows dy = {};
};

}  // namespace norma::backend
