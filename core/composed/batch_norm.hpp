// BatchNorm as its layer needs it.
#pragma once

#include <norma/norms.hpp>

namespace norma::detail {

/// `batch_norm`, which in training also adds 1 to `counter`, if that is defined.
[[nodiscard]] Tensor counting_batch_norm(const Tensor& x, const Tensor& running_mean, const Tensor& running_var,
                                         const Tensor& counter, const Tensor& weight, const Tensor& bias,
                                         const BatchNormOptions& options);

}  // namespace norma::detail
