#pragma once

#include <norma/conv.hpp>

#include "core/tensor/layout.hpp"

namespace norma::detail {

/// The checked geometry of a convolution or a pooling, on a batch of images. A sequence is an image of height 1.
struct Sliding {
  /// `axes` is 1 or 2. With 1, the heights of the sizes are passed over. With an `output_padding`, the input is that of
  /// a transposed convolution: it has the size of the windows, and the image's size follows from it.
  Sliding(std::string_view op, const Tensor& input, int axes, Size2 kernel, const Conv2dOptions& options,
          std::optional<Size2> output_padding = {});

  // These have as many axes as the input has.
  Shape image_shape() const { return sized(channels, y.input, x.input); }
  Shape result_shape(int64_t result_channels) const { return sized(result_channels, y.count, x.count); }
  Shape sized(int64_t planes, int64_t height, int64_t width) const;

  /// A job for these samples and windows. Pooling has the input's layout, and goes to the device's library if it can.
  void run(backend::WindowOp op, const Tensor& image, const Tensor& windows, const Tensor& chosen = {}) const;

  Shape shape;  // of the input
  int axes;
  Layout layout = Layout::row_major;  // of the input, and so of the result and of their gradients
  int64_t samples = 1, channels = 0;
  backend::WindowAxis y = {1, 1, 1, 0, 1, 0, 1}, x = y;
};

}  // namespace norma::detail
