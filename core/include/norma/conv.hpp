// Convolutions and pooling, with PyTorch's layouts.
//
// x is a floating-point tensor of shape [batch, channels, length] or [batch, channels, height, width], or one sample
// with no batch axis. An axis of size n gives (n + 2·padding − dilation·(kernel − 1) − 1) / stride + 1 outputs, rounded
// down. If the kernel does not fit the padded input, the function throws Error.
//
// A batch that is channels last, as `Tensor::channels_last` makes it, gives a result and a gradient in that layout.
#pragma once

#include <cstdint>
#include <norma/export.hpp>
#include <norma/tensor.hpp>
#include <optional>

namespace norma {

/// A height and a width, or one number for both.
struct NORMA_API Size2 {
  /// A square.
  constexpr Size2(std::int64_t both) : height(both), width(both) {}
  /// A rectangle, written as `{height, width}`.
  constexpr Size2(std::int64_t height, std::int64_t width) : height(height), width(width) {}
  /// The sizes along the second last axis and the last one.
  std::int64_t height, width;
};

/// The options of a convolution. `Size` is an integer in one dimension and a Size2 in two.
template <class Size>
struct ConvOptions {
  Size stride = 1;          ///< The distance between windows.
  Size padding = 0;         ///< The number of zeros that are added on each side.
  Size dilation = 1;        ///< The distance between the taps of the kernel.
  std::int64_t groups = 1;  ///< Splits the input and output channels into this many independent convolutions.
};

/// The options of `conv1d`.
using Conv1dOptions = ConvOptions<std::int64_t>;

/// The options of `conv2d`.
using Conv2dOptions = ConvOptions<Size2>;

/// The cross-correlation of x with `weight` [out, in / groups, kernel], plus an optional `bias` [out]. The result has
/// `out` channels, and the dtype that `matmul` would give.
[[nodiscard]] NORMA_API Tensor conv1d(const Tensor& x, const Tensor& weight, const Tensor& bias = {},
                                      const Conv1dOptions& options = {});

/// The same as `conv1d` in two dimensions. `weight` is [out, in / groups, kernel height, kernel width].
[[nodiscard]] NORMA_API Tensor conv2d(const Tensor& x, const Tensor& weight, const Tensor& bias = {},
                                      const Conv2dOptions& options = {});

/// The options of a transposed convolution, which are those of the convolution that leads from its result to its input.
template <class Size>
struct ConvTransposeOptions {
  Size stride = 1;          ///< The distance in the result between the windows of neighbouring inputs.
  Size padding = 0;         ///< The number of outputs that are cut from each side.
  Size output_padding = 0;  ///< The number of outputs that are added at the end, below the stride or the dilation.
  Size dilation = 1;        ///< The distance between the taps of the kernel.
  std::int64_t groups = 1;  ///< Splits the input and output channels into this many independent convolutions.
};

/// The options of `conv_transpose1d`.
using ConvTranspose1dOptions = ConvTransposeOptions<std::int64_t>;

/// The options of `conv_transpose2d`.
using ConvTranspose2dOptions = ConvTransposeOptions<Size2>;

/// The gradient of `conv1d` with respect to its input, for x as the result's gradient, plus an optional `bias` [out].
/// `weight` is [in, out / groups, kernel]. An axis of size n gives (n − 1)·stride − 2·padding + dilation·(kernel − 1) +
/// output_padding + 1 outputs.
[[nodiscard]] NORMA_API Tensor conv_transpose1d(const Tensor& x, const Tensor& weight, const Tensor& bias = {},
                                                const ConvTranspose1dOptions& options = {});

/// The same as `conv_transpose1d` in two dimensions. `weight` is [in, out / groups, kernel height, kernel width].
[[nodiscard]] NORMA_API Tensor conv_transpose2d(const Tensor& x, const Tensor& weight, const Tensor& bias = {},
                                                const ConvTranspose2dOptions& options = {});

/// The options of pooling. `Size` is an integer in one dimension and a Size2 in two.
template <class Size>
struct PoolOptions {
  std::optional<Size> stride = {};  ///< The distance between windows, by default the kernel's size.
  Size padding = 0;                 ///< The padding on each side, at most half of the kernel's size.
};

/// The options of `max_pool1d` and `avg_pool1d`.
using Pool1dOptions = PoolOptions<std::int64_t>;

/// The options of `max_pool2d` and `avg_pool2d`.
using Pool2dOptions = PoolOptions<Size2>;

/// The largest value in each window of each channel. Padding is never the largest value, and a NaN always is. The first
/// of equal values takes the gradient.
[[nodiscard]] NORMA_API Tensor max_pool1d(const Tensor& x, std::int64_t kernel, const Pool1dOptions& options = {});

/// The same as `max_pool1d` in two dimensions.
[[nodiscard]] NORMA_API Tensor max_pool2d(const Tensor& x, Size2 kernel, const Pool2dOptions& options = {});

/// The mean of each window of each channel. Padding counts as zeros.
[[nodiscard]] NORMA_API Tensor avg_pool1d(const Tensor& x, std::int64_t kernel, const Pool1dOptions& options = {});

/// The same as `avg_pool1d` in two dimensions.
[[nodiscard]] NORMA_API Tensor avg_pool2d(const Tensor& x, Size2 kernel, const Pool2dOptions& options = {});

}  // namespace norma
