// Convolutions and pooling, with PyTorch's layouts. x is [batch, channels, length] or [batch, channels, height, width],
// or one sample with no batch axis.
#pragma once

#include <cstdint>
#include <norma/export.hpp>
#include <norma/tensor.hpp>
#include <optional>

namespace norma {

/// A height and a width, or one number for both.
struct NORMA_API Size2 {
  constexpr Size2(std::int64_t both) : height(both), width(both) {}
  constexpr Size2(std::int64_t height, std::int64_t width) : height(height), width(width) {}
  std::int64_t height, width;
};

template <class Size>
struct ConvOptions {
  Size stride = 1;
  Size padding = 0;  // zeros, on both sides
  Size dilation = 1;
  std::int64_t groups = 1;
};
using Conv1dOptions = ConvOptions<std::int64_t>;
using Conv2dOptions = ConvOptions<Size2>;

/// weight is [out, in / groups, kernel].
[[nodiscard]] NORMA_API Tensor conv1d(const Tensor& x, const Tensor& weight, const Tensor& bias = {},
                                      const Conv1dOptions& options = {});
/// weight is [out, in / groups, kernel height, kernel width].
[[nodiscard]] NORMA_API Tensor conv2d(const Tensor& x, const Tensor& weight, const Tensor& bias = {},
                                      const Conv2dOptions& options = {});

template <class Size>
struct PoolOptions {
  std::optional<Size> stride = {};  // the kernel's size by default
  Size padding = 0;                 // at most half of the kernel
};
using Pool1dOptions = PoolOptions<std::int64_t>;
using Pool2dOptions = PoolOptions<Size2>;

// Padding is never the largest value, and a NaN always is. The first of equal values takes the gradient.
[[nodiscard]] NORMA_API Tensor max_pool1d(const Tensor& x, std::int64_t kernel, const Pool1dOptions& options = {});
[[nodiscard]] NORMA_API Tensor max_pool2d(const Tensor& x, Size2 kernel, const Pool2dOptions& options = {});
// Padding counts, as zeros.
[[nodiscard]] NORMA_API Tensor avg_pool1d(const Tensor& x, std::int64_t kernel, const Pool1dOptions& options = {});
[[nodiscard]] NORMA_API Tensor avg_pool2d(const Tensor& x, Size2 kernel, const Pool2dOptions& options = {});

}  // namespace norma
