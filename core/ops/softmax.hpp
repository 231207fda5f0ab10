#pragma once

#include <norma/create.hpp>

#include "core/tensor/tensor_impl.hpp"

namespace norma::detail {

/// Room for the RowStatistics of each row along the last axis of x.
inline Tensor empty_row_statistics(const Tensor& x) {
  return empty({x.shape().with(-1, 1).numel(), 2}, {backend::wide_dtype(x.dtype()), x.device()});
}

/// The job that applies `op` along the last axis of the contiguous tensor x.
inline backend::Softmax softmax_job(backend::SoftmaxOp op, const Tensor& x, const Tensor& out, const Tensor& dy,
                                    const Tensor& statistics) {
  return {op,           x.shape().with(-1, 1).numel(), x.size(-1), array_of(x), array_of(out),
          array_of(dy), array_of(statistics)};
}

}  // namespace norma::detail
