// Windows that slide over the planes of an image.
#pragma once

#include <algorithm>

#include "core/backend/scalar.hpp"

namespace norma::backend {

/// Tap t of window w lies at w·stride + t·dilation - padding of the input. A job covers `count` windows from `first`
/// on.
template <class Index>
struct AxisOf {
  Index input, kernel, stride, padding, dilation;
  Index first, count;

  /// Where a tap of the job's first window lies.
  NORMA_INLINE Index origin(Index tap) const { return first * stride + tap * dilation - padding; }
  /// The elements from a window's first tap to its last.
  NORMA_INLINE Index span() const { return (kernel - 1) * dilation + 1; }
  NORMA_INLINE Index all_windows() const { return (input - span() + 2 * padding) / stride + 1; }

  template <class Other>
  NORMA_INLINE AxisOf<Other> as() const {
    return {Other(input), Other(kernel), Other(stride), Other(padding), Other(dilation), Other(first), Other(count)};
  }
};
using WindowAxis = AxisOf<int64_t>;

enum class WindowOp { im2col, col2im, max, max_grad, mean, mean_grad, take };

/// `image` is [samples, channels, y.input, x.input], and `windows` has the same floating-point dtype.
///   im2col      copies each tap into windows[channel, tap, sample, y, x], and leaves those in the padding as they are
///   col2im      goes the other way, and adds to the image
///   max, mean   write windows[sample, channel, y, x], and max notes the tap that it took in `chosen`
///   *_grad      go the other way, and overwrite the whole image, which need not have been cleared
///   take        writes the windows from the taps in `chosen`; it is the gradient of max_grad
struct Windows {
  WindowOp op;
  int64_t samples, channels;
  WindowAxis y, x;
  Array image, windows;
  std::int32_t* chosen = nullptr;
  bool channels_last = false;  // only in pooling: axis 1 of all three tensors is innermost in memory

  NORMA_INLINE bool pools() const { return op != WindowOp::im2col && op != WindowOp::col2im; }
  NORMA_INLINE bool writes_image() const {
    return op == WindowOp::max_grad || op == WindowOp::mean_grad || op == WindowOp::col2im;
  }
  NORMA_INLINE int64_t planes() const { return samples * channels; }
  NORMA_INLINE int64_t taps() const { return y.kernel * x.kernel; }
  NORMA_INLINE int64_t positions() const { return y.count * x.count; }

  /// Whether every index fits an int, whose arithmetic is several times as fast on a GPU.
  bool is_small() const {
    const auto padded = [](const WindowAxis& axis) { return double(axis.input + 2 * axis.padding); };
    return double(planes()) * std::max(padded(y) * padded(x), double(positions()) * double(taps())) < 0x1p30;
  }
};

}  // namespace norma::backend
