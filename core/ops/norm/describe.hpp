// Checks each norm's arguments, and states it as a case of backend::Norm. `op` is a literal, for messages.
#pragma once

#include "core/ops/norm/run.hpp"

namespace norma::detail {

/// All but x may be undefined. It holds references, so it lives only for the call that it is written in.
struct RowNormInputs {
  const Tensor& x;
  const Tensor &weight = {}, &bias = {}, &residual = {};
};

/// Checks an optional floating-point argument on x's device, whose shape is fixed by `rule`.
void check_beside(std::string_view op, std::string_view name, const Tensor& tensor, const Tensor& x,
                  std::string_view rule, const Shape& shape);
/// Of LayerNorm or RMSNorm, for the dtype that is normalised.
double default_eps(backend::Centre centre, DType dtype);

NORMA_INTERNAL_API NormCall describe_row_norm(std::string_view op, backend::Centre centre, const RowNormInputs& inputs,
                                              const Shape& normalized_shape, const RowNormOptions& options);
NORMA_INTERNAL_API NormCall describe_l2_norm(std::string_view op, backend::Divisor divisor, const Tensor& x,
                                             const L2NormOptions& options);
/// g may be undefined, for a caller that needs only the sizes.
NORMA_INTERNAL_API NormCall describe_weight_norm(std::string_view op, const Tensor& v, const Tensor& g,
                                                 const WeightNormOptions& options);
NORMA_INTERNAL_API NormCall describe_group_norm(std::string_view op, const Tensor& x, int64_t groups,
                                                const Tensor& weight, const Tensor& bias,
                                                const GroupNormOptions& options);

}  // namespace norma::detail
