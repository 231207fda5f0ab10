#pragma once

#include "core/tensor/tensor_impl.hpp"

namespace norma::detail {

/// The job that applies `op` along the last axis of the contiguous tensor x.
inline backend::Softmax softmax_job(backend::SoftmaxOp op, const Tensor& x, const Tensor& out, const Tensor& dy) {
  return {op, x.shape().with(-1, 1).numel(), x.size(-1), array_of(x), array_of(out), array_of(dy)};
}

}  // namespace norma::detail
