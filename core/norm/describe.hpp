// Checks each norm's arguments, and states it as a NormCall. `op` is a literal, for messages.
#pragma once

#include "core/norm/call.hpp"

namespace norma::detail {

/// All but x may be undefined. It holds references, so it lives only for the call that it is written in.
struct NormInputs {
  const Tensor& x;
  const Tensor &weight = {}, &bias = {}, &residual = {};
};

/// By default x's.
NORMA_INTERNAL_API DType checked_out_dtype(std::string_view op, std::optional<DType> out_dtype, const Tensor& x);
bool has_steps(const RowNormOptions& options);

NORMA_INTERNAL_API NormCall describe_row_norm(std::string_view op, backend::Centre centre, const NormInputs& inputs,
                                              const Shape& normalized_shape, const RowNormOptions& options);
NORMA_INTERNAL_API NormCall describe_l2_norm(std::string_view op, backend::Divisor divisor, const Tensor& x,
                                             const L2NormOptions& options);
/// g may be undefined, for a caller that needs only the sizes.
NORMA_INTERNAL_API NormCall describe_weight_norm(std::string_view op, const Tensor& v, const Tensor& g,
                                                 const WeightNormOptions& options);
NORMA_INTERNAL_API NormCall describe_group_norm(std::string_view op, const NormInputs& inputs, int64_t groups,
                                                const GroupNormOptions& options);
NORMA_INTERNAL_API NormCall describe_batch_norm(std::string_view op, const NormInputs& inputs,
                                                const Tensor& running_mean, const Tensor& running_var,
                                                const BatchNormOptions& options);

}  // namespace norma::detail
