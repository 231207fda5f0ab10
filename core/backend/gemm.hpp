#pragma once

#include "core/backend/reduce.hpp"

namespace norma::backend {

/// A row-major matrix, or the transpose of one.
struct Matrix {
  Array values;
  bool transposed;
  int64_t pitch, batch_stride;
};

/// No size is zero, and each fits an int.
struct GemmSizes {
  int64_t batch, m, n, k;
};

/// out[batch, m, n] = a[batch, m, k] · b[batch, k, n] + bias[n].
struct Gemm : GemmSizes {
  /// Of a, b and bias. If it has 16 bits, `out` may be f32, and so may they where Backend::rounds_operands says so.
  DType dtype;
  Matrix a, b;
  Array out;
  Array bias = {};
  /// [m], the sums of a's rows: a bias's gradient. Only for one transposed matrix whose pitch is m, and no bias.
  Array row_sums = {};
  /// The product is added to what `out` holds. Only without a bias, and where Backend::adds_to_result says so.
  bool adds = false;
};

/// A product's row sums as a job of their own.
inline Reduce row_sums_of(const Gemm& job) { return {ReduceOp::sum, {1, job.k, job.m}, job.a.values, job.row_sums}; }

}  // namespace norma::backend

namespace norma::gpu {
/// What `allow_tf32` has set.
bool is_tf32_allowed();
}  // namespace norma::gpu
