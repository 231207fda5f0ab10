// The five norms, and BatchNorm, as differentiable functions.
//
// Inputs and parameters may each have any floating-point dtype. The statistics are f32, or f64 for f64 input, and a
// variance divides by the number of elements. Each function throws Error if a shape or a device does not match, or if
// eps is negative or not finite. docs/guide/norms.md has the accuracy and the limits.
#pragma once

#include <cstdint>
#include <norma/activation.hpp>
#include <norma/export.hpp>
#include <norma/tensor.hpp>
#include <optional>

namespace norma {

/// The options of LayerNorm and RMSNorm, which normalise over the last axes. Those from `scale` on add steps, in this
/// order: the norm with its weight and bias, the scale and the shift, the activation, the gate, and the rotation. The
/// result is still rounded once.
struct RowNormOptions {
  /// A constant that is added under the square root. The default is 1e-5 for LayerNorm. For RMSNorm it is 2^-23, or
  /// 2^-52 for f64.
  std::optional<double> eps = {};
  /// Makes the scale weight + weight_offset, where there is a weight. Gemma uses 1.
  double weight_offset = 0;
  /// The dtype of the result, by default x's.
  std::optional<DType> out_dtype = {};
  /// Makes the backward pass work from the result, so that x can be freed. That loses accuracy where the bias is far
  /// larger than the weight: in bf16, the weight's gradient is useless at weight 0.001 and bias 1. Where the scale is
  /// zero, the backward pass reports an Error.
  bool memory_efficient = false;
  /// Multiplies the result by 1 + scale. It has x's rank, with size 1 on the axes that share it.
  Tensor scale = {};
  /// Is added after that. Its shape is as `scale`'s.
  Tensor shift = {};
  /// Multiplies the result by silu(gate). It has x's shape.
  Tensor gate = {};
  /// Normalises x · silu(gate) instead. With a residual, the gate multiplies the sum.
  bool gate_first = false;
  /// The function that is applied after the scale and the shift.
  Activation activation = Activation::none;
  /// Makes the sum residual + branch_scale · x, in `add_layer_norm` and `add_rms_norm`. Its shape is as `scale`'s,
  /// or it is a vector along the normalised axis.
  Tensor branch_scale = {};
  /// Rounds the normalised value to x's dtype before it meets the weight, as Llama does.
  bool round_before_weight = false;
  /// Normalises over this one axis, whose size is then `normalized_shape`, and not over the last ones.
  std::optional<int> dim = {};
  /// With `sin`, rotates the result as `ops::rotary` does.
  Tensor cos = {};
  /// Neither it nor `cos` gets a gradient, and the call throws Error if one needs it.
  Tensor sin = {};
};

/// (x − mean) / sqrt(var + eps) · weight + bias, over the last axes of x, whose sizes are `normalized_shape`. `weight`
/// and `bias` have that shape, or are undefined. The result has x's shape.
[[nodiscard]] NORMA_API Tensor layer_norm(const Tensor& x, const Shape& normalized_shape, const Tensor& weight = {},
                                          const Tensor& bias = {}, const RowNormOptions& options = {});

/// x / sqrt(mean(x²) + eps) · weight, over the last axes of x, whose sizes are `normalized_shape`. `weight` has that
/// shape, or is undefined. The result has x's shape.
[[nodiscard]] NORMA_API Tensor rms_norm(const Tensor& x, const Shape& normalized_shape, const Tensor& weight = {},
                                        const RowNormOptions& options = {});

/// The two results of a norm that is fused with a residual connection. Both are differentiable.
struct AddNormResult {
  Tensor out;  ///< The norm of `sum`.
  Tensor sum;  ///< x + residual, rounded to the residual's dtype.
};

/// Computes x + residual and its `layer_norm` in one operation. `residual` has x's shape.
[[nodiscard]] NORMA_API AddNormResult add_layer_norm(const Tensor& x, const Tensor& residual,
                                                     const Shape& normalized_shape, const Tensor& weight = {},
                                                     const Tensor& bias = {}, const RowNormOptions& options = {});

/// Computes x + residual and its `rms_norm` in one operation. `residual` has x's shape.
[[nodiscard]] NORMA_API AddNormResult add_rms_norm(const Tensor& x, const Tensor& residual,
                                                   const Shape& normalized_shape, const Tensor& weight = {},
                                                   const RowNormOptions& options = {});

/// The options of `l2_norm` and `normalize`.
struct L2NormOptions {
  int dim = -1;                         ///< The axis along which the length is taken.
  std::optional<double> eps = {};       ///< By default 1e-6 for `l2_norm`, and 1e-12 for `normalize`.
  std::optional<DType> out_dtype = {};  ///< The dtype of the result, by default x's.
};

/// x / sqrt(Σx² + eps), where the sum runs along one axis.
[[nodiscard]] NORMA_API Tensor l2_norm(const Tensor& x, const L2NormOptions& options = {});

/// x / max(sqrt(Σx²), eps), where the sum runs along one axis. This is PyTorch's `normalize` with p = 2.
[[nodiscard]] NORMA_API Tensor normalize(const Tensor& x, const L2NormOptions& options = {});

/// The options of `weight_norm`.
struct WeightNormOptions {
  /// There is one norm for each index of this axis, taken over all other axes. `std::nullopt` takes one norm of the
  /// whole tensor. PyTorch writes that as -1, which here is the last axis.
  std::optional<int> dim = 0;
};

/// g · v / ‖v‖, in v's shape and dtype. g has one element for each norm, and is either flat or of v's rank with ones on
/// the other axes. A slice of v that is all zeros gives zeros.
[[nodiscard]] NORMA_API Tensor weight_norm(const Tensor& v, const Tensor& g, const WeightNormOptions& options = {});

/// The options of `group_norm`.
struct GroupNormOptions {
  /// A constant that is added to the variance.
  double eps = 1e-5;
  /// An optional boolean tensor of x's shape without the channel axis. True marks padding, which is left out of the
  /// statistics.
  Tensor padding_mask = {};
  /// Makes the result 0 at padding, where x and the result's gradient are then ignored. Otherwise, padding is
  /// normalised with the statistics of the valid positions.
  bool zero_padding = false;
  /// Takes x as [N, ..., C] instead of [N, C, ...].
  bool channels_last = false;
  /// The function that is applied after the weight and the bias, and after the scale and the shift.
  Activation activation = Activation::none;
  /// Multiplies the result by 1 + scale. It is [N, C].
  Tensor scale = {};
  /// Is added after that. It is [N, C] too.
  Tensor shift = {};
};

/// (x − mean) / sqrt(var + eps) · weight + bias, over the channels and positions of each group in each sample. x is
/// [N, C, ...], and `groups` divides C. `weight` and `bias` are [C], or are undefined. The result has x's shape and
/// dtype, and keeps the layout of `Tensor::channels_last`.
[[nodiscard]] NORMA_API Tensor group_norm(const Tensor& x, std::int64_t groups, const Tensor& weight = {},
                                          const Tensor& bias = {}, const GroupNormOptions& options = {});

/// The options of `batch_norm`.
struct BatchNormOptions {
  bool training = true;   ///< Whether it uses the batch's statistics and updates the running ones, or uses those.
  double momentum = 0.1;  ///< The share of this batch in the running statistics, in [0, 1].
  double eps = 1e-5;      ///< A constant that is added to the variance.
  Activation activation = Activation::none;  ///< The function that is applied last.
  Tensor residual = {};  ///< Is added after the weight and the bias, as in a ResNet. It has x's shape.
};

/// (x − mean) / sqrt(var + eps) · weight + bias, over the samples and positions of each channel. x is [N, C, ...] in
/// either layout, which the result keeps, and the other tensors are [C]. In training, the running statistics are
/// updated in place, with the unbiased variance, and are f32 or f64. They may also both be undefined.
[[nodiscard]] NORMA_API Tensor batch_norm(const Tensor& x, Tensor running_mean, Tensor running_var,
                                          const Tensor& weight = {}, const Tensor& bias = {},
                                          const BatchNormOptions& options = {});

}  // namespace norma
