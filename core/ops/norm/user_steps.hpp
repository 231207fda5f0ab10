// The norms with steps, on users' buffers. They run the functions of norms.hpp and copy the results.
#pragma once

#include <norma/kernels.hpp>

#include "core/ops/norm/describe.hpp"

namespace norma::kernels {

/// `sum` is written if there is a residual.
void row_steps_forward(std::string_view op, backend::Centre centre, const detail::RowNormInputs& inputs,
                       const Shape& normalized_shape, const AddNormResult& results, const RowNormOptions& options);

/// Takes the gradients of the results. With `adds`, inputs.x is the sum that the forward pass wrote.
void row_steps_backward(std::string_view op, backend::Centre centre, const detail::RowNormInputs& inputs, bool adds,
                        const Shape& normalized_shape, const AddNormResult& given, const RowNormGrads& grads,
                        RowNormOptions options);

void group_steps_forward(std::string_view op, const Tensor& x, int64_t groups, const Tensor& weight, const Tensor& bias,
                         Tensor y, const GroupNormOptions& options);
void group_steps_backward(std::string_view op, const Tensor& dy, Tensor x, int64_t groups, Tensor weight, Tensor bias,
                          const GroupNormGrads& grads, GroupNormOptions options);

}  // namespace norma::kernels
