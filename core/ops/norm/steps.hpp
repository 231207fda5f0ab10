// The steps that models put before and after a norm, made of other operations.
#pragma once

#include "core/ops/norm/describe.hpp"

namespace norma::detail {

/// Whether the options ask for more than the kernels do.
bool has_steps(const RowNormOptions& options);
bool has_steps(const GroupNormOptions& options);

[[nodiscard]] AddNormResult row_norm_with_steps(std::string_view op, backend::Centre centre,
                                                const RowNormInputs& inputs, const Shape& normalized_shape,
                                                const RowNormOptions& options);
[[nodiscard]] Tensor group_norm_with_steps(const Tensor& x, int64_t groups, const Tensor& weight, const Tensor& bias,
                                           const GroupNormOptions& options);

[[nodiscard]] Tensor activated(const Tensor& y, Activation activation);

}  // namespace norma::detail
