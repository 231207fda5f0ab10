// Checks each norm's arguments, and states it as a case of backend::Norm. `op` is a literal, for messages.
#pragma once

#include "core/ops/norm/run.hpp"

namespace norma::detail {

NormCall describe_row_norm(std::string_view op, bool centred, const Tensor& x, const Tensor& residual,
                           const Shape& normalized_shape, const Tensor& weight, const Tensor& bias,
                           const RowNormOptions& options);
NormCall describe_l2_norm(std::string_view op, backend::Divisor divisor, const Tensor& x, const L2NormOptions& options);
/// g may be undefined, for a caller that needs only the sizes.
NormCall describe_weight_norm(std::string_view op, const Tensor& v, const Tensor& g, const WeightNormOptions& options);
NormCall describe_group_norm(std::string_view op, const Tensor& x, int64_t groups, const Tensor& weight,
                             const Tensor& bias, const GroupNormOptions& options);

}  // namespace norma::detail
