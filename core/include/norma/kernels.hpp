// The five norms with no tape, copy or allocation, for engines that own their memory.
//
// Every tensor is contiguous, and those of x's shape, `stats` and `workspace` start at a multiple of 16 bytes. No
// result overlaps another argument. y and dy have x's dtype; for rows of f32, out_dtype may also be f16 or bf16.
// A bias has its weight's dtype, and each gradient the shape and dtype of its tensor.
//
// A forward pass with an undefined `stats` is inference. A backward pass takes the arguments and the `stats` of its
// forward pass, with y in the place of x if that was memory_efficient. A workspace keeps nothing between calls.
#pragma once

#include <cstdint>
#include <norma/export.hpp>
#include <norma/norms.hpp>

namespace norma::kernels {

/// In bytes; both are opaque u8 tensors. The workspace is enough for both passes, with any parameters and gradients.
struct BufferSizes {
  std::int64_t stats, workspace;
};

// An undefined gradient is not computed.
struct RowNormGrads {
  Tensor dx = {}, dweight = {}, dbias = {};
};
using GroupNormGrads = RowNormGrads;
struct WeightNormGrads {
  Tensor dv = {}, dg = {};
};

NORMA_API BufferSizes layer_norm_sizes(const Tensor& x, const Shape& normalized_shape,
                                       const RowNormOptions& options = {});
NORMA_API void layer_norm_forward(const Tensor& x, const Shape& normalized_shape, const Tensor& weight,
                                  const Tensor& bias, Tensor y, Tensor stats, Tensor workspace,
                                  const RowNormOptions& options = {});
NORMA_API void layer_norm_backward(const Tensor& dy, const Tensor& x, const Shape& normalized_shape,
                                   const Tensor& weight, const Tensor& bias, const Tensor& stats,
                                   const RowNormGrads& grads, Tensor workspace, const RowNormOptions& options = {});

NORMA_API BufferSizes rms_norm_sizes(const Tensor& x, const Shape& normalized_shape,
                                     const RowNormOptions& options = {});
NORMA_API void rms_norm_forward(const Tensor& x, const Shape& normalized_shape, const Tensor& weight, Tensor y,
                                Tensor stats, Tensor workspace, const RowNormOptions& options = {});
NORMA_API void rms_norm_backward(const Tensor& dy, const Tensor& x, const Shape& normalized_shape, const Tensor& weight,
                                 const Tensor& stats, const RowNormGrads& grads, Tensor workspace,
                                 const RowNormOptions& options = {});

NORMA_API BufferSizes l2_norm_sizes(const Tensor& x, const L2NormOptions& options = {});
NORMA_API void l2_norm_forward(const Tensor& x, Tensor y, Tensor stats, Tensor workspace,
                               const L2NormOptions& options = {});
NORMA_API void l2_norm_backward(const Tensor& dy, const Tensor& x, const Tensor& stats, Tensor dx, Tensor workspace,
                                const L2NormOptions& options = {});

NORMA_API BufferSizes weight_norm_sizes(const Tensor& v, const WeightNormOptions& options = {});
NORMA_API void weight_norm_forward(const Tensor& v, const Tensor& g, Tensor w, Tensor stats, Tensor workspace,
                                   const WeightNormOptions& options = {});
NORMA_API void weight_norm_backward(const Tensor& dw, const Tensor& v, const Tensor& g, const Tensor& stats,
                                    const WeightNormGrads& grads, Tensor workspace,
                                    const WeightNormOptions& options = {});

NORMA_API BufferSizes group_norm_sizes(const Tensor& x, std::int64_t groups, const GroupNormOptions& options = {});
NORMA_API void group_norm_forward(const Tensor& x, std::int64_t groups, const Tensor& weight, const Tensor& bias,
                                  Tensor y, Tensor stats, Tensor workspace, const GroupNormOptions& options = {});
NORMA_API void group_norm_backward(const Tensor& dy, const Tensor& x, std::int64_t groups, const Tensor& weight,
                                   const Tensor& bias, const Tensor& stats, const GroupNormGrads& grads,
                                   Tensor workspace, const GroupNormOptions& options = {});

}  // namespace norma::kernels
