#include "core/ops/sliding.hpp"

#include <climits>

#include "core/base/trace.hpp"

namespace norma::detail {
namespace {

void require_steps(std::string_view op, const backend::WindowAxis& axis) {
  const auto require = [&](std::string_view name, int64_t value, int64_t least) {
    if (value < least || value > INT_MAX) fail("{}: {} is {}, but needs to be in [{}, 2^31)", op, name, value, least);
  };
  require("the kernel's size", axis.kernel, 1);
  require("stride", axis.stride, 1);
  require("padding", axis.padding, 0);
  require("dilation", axis.dilation, 1);
}

backend::WindowAxis with_windows(std::string_view op, const Shape& shape, backend::WindowAxis axis) {
  if (const int64_t least = std::max<int64_t>(axis.span() - 2 * axis.padding, 1); axis.input < least) {
    fail("{}: x has shape {}, but a kernel that spans {} with padding {} needs a size of {} or more where it has {}",
         op, shape, axis.span(), axis.padding, least, axis.input);
  }
  axis.count = axis.all_windows();
  return axis;
}

/// For a transposed convolution, whose x has one position for each window.
backend::WindowAxis with_image(std::string_view op, const Shape& shape, backend::WindowAxis axis, int64_t extra) {
  if (const int64_t limit = std::max(axis.stride, axis.dilation); extra < 0 || extra >= limit) {
    fail("{}: output_padding is {}, but needs to be in [0, {}), below the stride or the dilation", op, extra, limit);
  }
  axis.count = axis.input;
  if (axis.count < 1 || axis.count > INT_MAX) {
    fail("{}: x has shape {}, but needs a size in [1, 2^31) where it has {}", op, shape, axis.count);
  }
  axis.input = (axis.count - 1) * axis.stride + axis.span() - 2 * axis.padding + extra;
  if (axis.input < 1) {
    fail("{}: x has shape {}, and padding {} leaves a size of {}, but the result needs 1 or more", op, shape,
         axis.padding, axis.input);
  }
  return axis;
}

}  // namespace

Sliding::Sliding(std::string_view op, const Tensor& input, int axes, Size2 kernel, const Conv2dOptions& options,
                 std::optional<Size2> output_padding)
    : axes(axes) {
  require_floating(op, "x", input);
  shape = input.shape();
  if (shape.rank() != axes + 1 && shape.rank() != axes + 2) {
    fail("{}: x has shape {}, but needs [batch, channels, {}], with or without the batch", op, shape,
         axes == 1 ? "length" : "height, width");
  }
  if (shape.rank() == axes + 2) {
    samples = shape[0];
    layout = layout_of(input);
  }
  channels = shape[-axes - 1];
  const auto along = [&](int axis, int64_t Size2::*side) {
    const backend::WindowAxis given = {shape[axis], kernel.*side, options.stride.*side, options.padding.*side,
                                       options.dilation.*side};
    require_steps(op, given);
    return output_padding ? with_image(op, shape, given, *output_padding.*side) : with_windows(op, shape, given);
  };
  if (axes == 2) y = along(-2, &Size2::height);
  x = along(-1, &Size2::width);
  if (y.kernel * x.kernel > INT_MAX)
    fail("{}: the kernel is {} by {}, but needs fewer than 2^31 taps", op, y.kernel, x.kernel);
}

Shape Sliding::sized(int64_t planes, int64_t height, int64_t width) const {
  const Shape sequence = shape.with(-axes - 1, planes).with(-1, width);
  return axes == 2 ? sequence.with(-2, height) : sequence;
}

void Sliding::run(backend::WindowOp op, const Tensor& image, const Tensor& windows, const Tensor& chosen) const {
  if (windows.numel() == 0) return;
  backend::Windows job = {op, samples,         channels,          y,
                          x,  array_of(image), array_of(windows), array_of(chosen).as<std::int32_t>()};
  if (job.pools()) {
    job.channels_last = layout == Layout::channels_last;
    backend::note_path("windows");
  }
  backend_of(image).window_op(job);
}

}  // namespace norma::detail
