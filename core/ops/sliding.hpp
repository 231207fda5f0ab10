#pragma once

#include <norma/conv.hpp>

#include "core/tensor/tensor_impl.hpp"

namespace norma::detail {

/// The checked geometry of a convolution or a pooling, on a batch of images. A sequence is an image of height 1.
struct Sliding {
  /// `axes` is 1 or 2. With 1, the heights of the sizes are passed over.
  Sliding(std::string_view op, const Tensor& input, int axes, Size2 kernel, const Conv2dOptions& options);

  /// The result's shape, with as many axes as the input has.
  Shape result(int64_t result_channels) const;
  /// A job for these samples and windows.
  void run(backend::WindowOp op, const Tensor& image, const Tensor& windows, const Tensor& chosen = {}) const;

  Shape shape;  // of the input
  int axes;
  int64_t samples = 1, channels = 0;
  backend::WindowAxis y = {1, 1, 1, 0, 1, 0, 1}, x = y;
};

}  // namespace norma::detail
