// What the functions of norma::kernels do with their call. The package for PyTorch describes its calls itself.
#pragma once

#include <norma/kernels.hpp>

#include "core/norm/call.hpp"

namespace norma::kernels {

/// How the tensors of x's shape may lie in memory, in a plain norm. Other calls take any view of any tensor.
enum class Rows { contiguous, strided };
/// Which weights and residuals the workspace has to allow for.
enum class Weight { never, optional, always };
enum class Residual { never, optional };

NORMA_INTERNAL_API BufferSizes sizes_of(const detail::NormCall& call, Weight takes_weight,
                                        Residual takes_residual = Residual::never);
NORMA_INTERNAL_API void forward(detail::NormCall&& call, Rows rows, const AddNormResult& results, const Tensor& stats,
                                const Tensor& workspace);
/// The call's x is the pass's source, and stands in for any residual too. `given` has the gradients of the results.
NORMA_INTERNAL_API void backward(detail::NormCall&& call, Rows rows, const AddNormResult& given, const Tensor& stats,
                                 const RowNormGrads& grads, const Tensor& workspace);
NORMA_INTERNAL_API void write_moments(const detail::NormCall& call, const Tensor& stats, const Tensor& mean,
                                      const Tensor& variance);

}  // namespace norma::kernels
