// One pass of a convolution, for a library such as cuDNN or oneDNN.
#pragma once

#include "core/backend/window.hpp"

namespace norma::backend {

/// Each pass writes one of the three tensors from the other two.
enum class ConvolutionPass { forward, input_grad, weight_grad };

/// `image` is [samples, channels, y.input, x.input], `weight` is [outputs, channels / groups, y.kernel, x.kernel], and
/// `result` is [samples, outputs, y.count, x.count]. All are dense and not empty. They have one dtype, except that the
/// weight's gradient has the wide one.
struct Convolution {
  ConvolutionPass pass;
  int64_t samples, channels, outputs, groups;
  WindowAxis y, x;
  bool channels_last;  // axis 1 of all three tensors is innermost in memory
  Array image, weight, result;
  Array bias = {};  // [outputs], of any floating-point dtype, which the forward pass adds
};

}  // namespace norma::backend
