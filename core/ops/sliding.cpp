#include "core/ops/sliding.hpp"

#include <climits>

namespace norma::detail {
namespace {

backend::WindowAxis checked(std::string_view op, const Shape& shape, backend::WindowAxis axis) {
  const auto require = [&](std::string_view name, int64_t value, int64_t least) {
    if (value < least || value > INT_MAX) fail("{}: {} is {}, but needs to be in [{}, 2^31)", op, name, value, least);
  };
  require("the kernel's size", axis.kernel, 1);
  require("stride", axis.stride, 1);
  require("padding", axis.padding, 0);
  require("dilation", axis.dilation, 1);
  const int64_t span = (axis.kernel - 1) * axis.dilation + 1;
  if (const int64_t least = std::max<int64_t>(span - 2 * axis.padding, 1); axis.input < least) {
    fail("{}: x has shape {}, but a kernel that spans {} with padding {} needs a size of {} or more where it has {}",
         op, shape, span, axis.padding, least, axis.input);
  }
  axis.count = (axis.input - span + 2 * axis.padding) / axis.stride + 1;
  return axis;
}

}  // namespace

Sliding::Sliding(std::string_view op, const Tensor& input, int axes, Size2 kernel, const Conv2dOptions& options)
    : axes(axes) {
  require_floating(op, "x", input);
  shape = input.shape();
  if (shape.rank() != axes + 1 && shape.rank() != axes + 2) {
    fail("{}: x has shape {}, but needs [batch, channels, {}], with or without the batch", op, shape,
         axes == 1 ? "length" : "height, width");
  }
  if (shape.rank() == axes + 2) samples = shape[0];
  channels = shape[-axes - 1];
  const auto along = [&](int axis, int64_t Size2::*side) {
    return checked(op, shape,
                   {shape[axis], kernel.*side, options.stride.*side, options.padding.*side, options.dilation.*side});
  };
  if (axes == 2) y = along(-2, &Size2::height);
  x = along(-1, &Size2::width);
  if (y.kernel * x.kernel > INT_MAX)
    fail("{}: the kernel is {} by {}, but needs fewer than 2^31 taps", op, y.kernel, x.kernel);
}

Shape Sliding::result(int64_t result_channels) const {
  const Shape sized = shape.with(-axes - 1, result_channels).with(-1, x.count);
  return axes == 2 ? sized.with(-2, y.count) : sized;
}

void Sliding::run(backend::WindowOp op, const Tensor& image, const Tensor& windows, const Tensor& chosen) const {
  if (windows.numel() == 0) return;
  backend_of(image).window_op(
      {op, samples, channels, y, x, array_of(image), array_of(windows), array_of(chosen).as<std::int32_t>()});
}

}  // namespace norma::detail
