// LayerNorm over an axis that is not the last, such as the channels of [N, C, H, W], with no transposed copy.
#pragma once

#include "core/ops/norm/describe.hpp"

namespace norma::detail {

/// Nothing, unless x is on a GPU, the axis is strided in memory, and `dim` is the only step among the options.
[[nodiscard]] std::optional<Tensor> layer_norm_over_axis(const RowNormInputs& inputs, const Shape& normalized_shape,
                                                         const RowNormOptions& options);

}  // namespace norma::detail
