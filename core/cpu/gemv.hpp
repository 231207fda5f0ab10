// The products of one 16-bit matrix with a few vectors, which take as long as it takes to read the matrix.
#pragma once

#include "core/backend/gemm.hpp"

namespace norma::cpu {

/// out[count, side] = vectors[count, k] · matrix[k, side]
struct Gemv {
  std::int64_t count, side, k;
  const float* vectors;
  backend::Matrix matrix;
  float* out;
};

bool has_avx2();
/// Only for a processor that has AVX2.
void gemv(const Gemv& job);

}  // namespace norma::cpu
