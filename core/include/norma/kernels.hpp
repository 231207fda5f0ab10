// The five norms, and BatchNorm, on buffers that the caller owns, for engines that manage their own memory.
//
// These functions record nothing on a tape and copy no argument. On a GPU they allocate nothing, and on the CPU they
// take scratch memory from the caching allocator. The formulas and options are those of `<norma/norms.hpp>`.
//
// Every tensor is contiguous, and `stats`, `workspace` and the tensors of x's shape start at a multiple of 16 bytes. No
// result overlaps another argument. y and dy have x's dtype, except that for rows of f32, `out_dtype` may be f16 or
// bf16. A bias has its weight's dtype, and each gradient has the shape and dtype of its tensor. A call that breaks one
// of these rules throws Error.
//
// A forward pass fills `stats` for its backward pass, and for inference `stats` may be undefined. A backward pass takes
// the arguments and the `stats` of its forward pass, with y in the place of x under `memory_efficient`. It overwrites
// the gradients and does not add to them. A workspace keeps nothing between calls.
//
// Two kinds of call may take temporaries from the caching allocator on any device. One is a LayerNorm or RMSNorm in
// which a tensor of x's shape is strided. It copies such tensors, unless a GPU can take x, and with it dy and dx, as
// views: these have up to four axes, and contiguous rows that start at multiples of 16 bytes. The other is BatchNorm,
// or a norm with a step: one of the row norms' options from `scale` on, or GroupNorm's scale, shift or ReLU. That kind
// takes any strides and addresses but not `memory_efficient`, and uses no workspace. Where the device fuses it, it
// writes its results in place. Otherwise it copies them, and its backward pass repeats the forward pass.
#pragma once

#include <cstdint>
#include <norma/export.hpp>
#include <norma/norms.hpp>

namespace norma::kernels {

/// The sizes in bytes of the two u8 tensors that a norm needs. Their contents are opaque.
struct BufferSizes {
  std::int64_t stats;      ///< The statistics that the forward pass leaves for the backward pass.
  std::int64_t workspace;  ///< Enough for either pass, with any parameters and gradients.
};

/// The tensors that a backward pass writes. A gradient that is left undefined is not computed.
struct RowNormGrads {
  Tensor dx = {};             ///< The gradient of x.
  Tensor dweight = {};        ///< The gradient of the weight.
  Tensor dbias = {};          ///< The gradient of the bias, which RMSNorm does not have.
  Tensor dscale = {};         ///< The gradient of the option `scale`.
  Tensor dshift = {};         ///< The gradient of the option `shift`.
  Tensor dgate = {};          ///< The gradient of the option `gate`.
  Tensor dresidual = {};      ///< The gradient of the residual, in a call with `branch_scale` or in BatchNorm.
  Tensor dbranch_scale = {};  ///< The gradient of the option `branch_scale`.
  Tensor branch = {};         ///< The forward pass's x, which is read for `dbranch_scale` and not written.
};

/// The tensors that `group_norm_backward` and `batch_norm_backward` write.
using GroupNormGrads = RowNormGrads;

/// The tensors that `weight_norm_backward` writes. A gradient that is left undefined is not computed.
struct WeightNormGrads {
  Tensor dv = {};  ///< The gradient of v.
  Tensor dg = {};  ///< The gradient of g.
};

/// The buffers that LayerNorm needs for x's shape, dtype and device. It does not read x's elements.
NORMA_API BufferSizes layer_norm_sizes(const Tensor& x, const Shape& normalized_shape,
                                       const RowNormOptions& options = {});

/// Writes `layer_norm(x, normalized_shape, weight, bias, options)` to y.
NORMA_API void layer_norm_forward(const Tensor& x, const Shape& normalized_shape, const Tensor& weight,
                                  const Tensor& bias, Tensor y, Tensor stats, Tensor workspace,
                                  const RowNormOptions& options = {});

/// Writes the gradients of LayerNorm to `grads`, given the gradient dy of its result.
NORMA_API void layer_norm_backward(const Tensor& dy, const Tensor& x, const Shape& normalized_shape,
                                   const Tensor& weight, const Tensor& bias, const Tensor& stats,
                                   const RowNormGrads& grads, Tensor workspace, const RowNormOptions& options = {});

/// Writes the two results of `add_layer_norm` to y and `sum`. `residual` and `sum` have x's dtype, and the buffers are
/// those of `layer_norm_sizes`.
NORMA_API void add_layer_norm_forward(const Tensor& x, const Tensor& residual, const Shape& normalized_shape,
                                      const Tensor& weight, const Tensor& bias, Tensor y, Tensor sum, Tensor stats,
                                      Tensor workspace, const RowNormOptions& options = {});

/// As `layer_norm_backward` of `sum`, but adds the sum's gradient `dsum`, which may be undefined, to dx. Without
/// `branch_scale`, the residual's gradient is dx too.
NORMA_API void add_layer_norm_backward(const Tensor& dy, const Tensor& dsum, const Tensor& sum,
                                       const Shape& normalized_shape, const Tensor& weight, const Tensor& bias,
                                       const Tensor& stats, const RowNormGrads& grads, Tensor workspace,
                                       const RowNormOptions& options = {});

/// The buffers that RMSNorm needs for x's shape, dtype and device.
NORMA_API BufferSizes rms_norm_sizes(const Tensor& x, const Shape& normalized_shape,
                                     const RowNormOptions& options = {});

/// Writes `rms_norm(x, normalized_shape, weight, options)` to y.
NORMA_API void rms_norm_forward(const Tensor& x, const Shape& normalized_shape, const Tensor& weight, Tensor y,
                                Tensor stats, Tensor workspace, const RowNormOptions& options = {});

/// Writes the gradients of RMSNorm to `grads`, given the gradient dy of its result.
NORMA_API void rms_norm_backward(const Tensor& dy, const Tensor& x, const Shape& normalized_shape, const Tensor& weight,
                                 const Tensor& stats, const RowNormGrads& grads, Tensor workspace,
                                 const RowNormOptions& options = {});

/// As `add_layer_norm_forward`, for RMSNorm.
NORMA_API void add_rms_norm_forward(const Tensor& x, const Tensor& residual, const Shape& normalized_shape,
                                    const Tensor& weight, Tensor y, Tensor sum, Tensor stats, Tensor workspace,
                                    const RowNormOptions& options = {});

/// As `add_layer_norm_backward`, for RMSNorm.
NORMA_API void add_rms_norm_backward(const Tensor& dy, const Tensor& dsum, const Tensor& sum,
                                     const Shape& normalized_shape, const Tensor& weight, const Tensor& stats,
                                     const RowNormGrads& grads, Tensor workspace, const RowNormOptions& options = {});

/// The buffers that `l2_norm` and `normalize` need for x's shape, dtype and device.
NORMA_API BufferSizes l2_norm_sizes(const Tensor& x, const L2NormOptions& options = {});

/// Writes `l2_norm(x, options)` to y.
NORMA_API void l2_norm_forward(const Tensor& x, Tensor y, Tensor stats, Tensor workspace,
                               const L2NormOptions& options = {});

/// Writes the gradient of x to dx, given the gradient dy of the result.
NORMA_API void l2_norm_backward(const Tensor& dy, const Tensor& x, const Tensor& stats, Tensor dx, Tensor workspace,
                                const L2NormOptions& options = {});

/// Writes `normalize(x, options)` to y.
NORMA_API void normalize_forward(const Tensor& x, Tensor y, Tensor stats, Tensor workspace,
                                 const L2NormOptions& options = {});

/// As `l2_norm_backward`, for `normalize`.
NORMA_API void normalize_backward(const Tensor& dy, const Tensor& x, const Tensor& stats, Tensor dx, Tensor workspace,
                                  const L2NormOptions& options = {});

/// The buffers that WeightNorm needs for v's shape, dtype and device.
NORMA_API BufferSizes weight_norm_sizes(const Tensor& v, const WeightNormOptions& options = {});

/// Writes `weight_norm(v, g, options)` to w.
NORMA_API void weight_norm_forward(const Tensor& v, const Tensor& g, Tensor w, Tensor stats, Tensor workspace,
                                   const WeightNormOptions& options = {});

/// Writes the gradients of WeightNorm to `grads`, given the gradient dw of its result.
NORMA_API void weight_norm_backward(const Tensor& dw, const Tensor& v, const Tensor& g, const Tensor& stats,
                                    const WeightNormGrads& grads, Tensor workspace,
                                    const WeightNormOptions& options = {});

/// The buffers that GroupNorm needs for x's shape, dtype and device.
NORMA_API BufferSizes group_norm_sizes(const Tensor& x, std::int64_t groups, const GroupNormOptions& options = {});

/// Writes `group_norm(x, groups, weight, bias, options)` to y.
NORMA_API void group_norm_forward(const Tensor& x, std::int64_t groups, const Tensor& weight, const Tensor& bias,
                                  Tensor y, Tensor stats, Tensor workspace, const GroupNormOptions& options = {});

/// Writes the gradients of GroupNorm to `grads`, given the gradient dy of its result.
NORMA_API void group_norm_backward(const Tensor& dy, const Tensor& x, std::int64_t groups, const Tensor& weight,
                                   const Tensor& bias, const Tensor& stats, const GroupNormGrads& grads,
                                   Tensor workspace, const GroupNormOptions& options = {});

/// Writes the mean and the biased variance that `group_norm_forward` has left in `stats`, as running statistics need
/// them. Both are [N, groups], of any floating-point dtype. It does not read x's elements, and writes nothing if there
/// are none. The options may have no step.
NORMA_API void group_norm_moments(const Tensor& x, std::int64_t groups, const Tensor& stats, Tensor mean,
                                  Tensor variance, const GroupNormOptions& options = {});

/// The buffers that BatchNorm needs for x's shape, layout, dtype and device.
NORMA_API BufferSizes batch_norm_sizes(const Tensor& x, const BatchNormOptions& options = {});

/// Writes `ops::batch_norm(x, running_mean, running_var, weight, bias, options)` to y, and updates the running
/// statistics as that does. x is [N, C, ...] in either layout.
NORMA_API void batch_norm_forward(const Tensor& x, Tensor running_mean, Tensor running_var, const Tensor& weight,
                                  const Tensor& bias, Tensor y, Tensor stats, Tensor workspace,
                                  const BatchNormOptions& options = {});

/// Writes the gradients of BatchNorm to `grads`, given the gradient dy of its result. It reads the running statistics
/// only outside training.
NORMA_API void batch_norm_backward(const Tensor& dy, const Tensor& x, const Tensor& running_mean,
                                   const Tensor& running_var, const Tensor& weight, const Tensor& bias,
                                   const Tensor& stats, const GroupNormGrads& grads, Tensor workspace,
                                   const BatchNormOptions& options = {});

}  // namespace norma::kernels
