// Convolutions and transposed ones. Each is one of three passes, and the gradient of a pass is the other two.
#include "core/ops/conv.hpp"

#include <climits>
#include <norma/ops.hpp>

#include "core/autograd/pass.hpp"
#include "core/base/trace.hpp"
#include "core/ops/broadcast.hpp"
#include "core/ops/gemm.hpp"
#include "core/ops/views.hpp"
#include "core/tensor/by_products.hpp"
#include "core/tensor/map.hpp"

namespace norma {

using namespace detail;

namespace {

/// The pass by the device's library, or an undefined tensor if that has no kernel for it.
Tensor convolve_by_library(const Convolution& c, int written, Operands operands, const Tensor& bias) {
  // A transposed convolution's output padding can make room for windows that it does not have.
  if (c.samples == 0 || c.weight.numel() == 0 || c.y.count != c.y.all_windows() || c.x.count != c.x.all_windows())
    return {};
  const Device device = operands[others_than(written)[0]].device();
  operands[written] =
      empty_in(c.layout, c.shape_of(written), {written == kWeight ? backend::wide_dtype(c.dtype) : c.dtype, device});
  using enum backend::ConvolutionPass;
  const Tensor shift = written == kResult ? packed(bias) : Tensor();
  const bool ran = backend::backend_of(device).convolve(
      {std::array{input_grad, weight_grad, forward}[written], c.samples, c.channels, c.outputs, c.groups, c.y, c.x,
       c.layout == Layout::channels_last, array_of(operands[kImage]), array_of(operands[kWeight]),
       array_of(operands[kResult]), array_of(shift)});
  return ran ? operands[written] : Tensor();
}

/// Whether the windows are side by side, and a GPU does better with a matrix product than with its library.
bool has_patches(const Convolution& c, Device device) {
  const auto is_tiled = [](const backend::WindowAxis& axis) {
    return axis.stride == axis.span() && axis.span() == axis.kernel && axis.padding == 0;
  };
  return device.is_cuda() && c.groups == 1 && is_tiled(c.y) && is_tiled(c.x) && c.weight.numel() > 0 && c.samples > 0 &&
         c.samples * c.y.count * c.x.count <= INT_MAX;
}

/// With one tap and the channels last, each pass is a product of its operands as they lie in memory.
bool is_product(const Convolution& c, Device device) {
  return c.layout == Layout::channels_last && c.y.kernel * c.x.kernel == 1 && has_patches(c, device);
}

Tensor convolve_as_product(const Convolution& c, int written, const Operands& operands, const Tensor& bias,
                           const Tensor& total) {
  backend::note_path("GEMM");
  const auto rows = [](const Tensor& tensor) { return tensor.defined() ? as_rows(channels_to_back(tensor)) : tensor; };
  const Tensor x = rows(operands[kImage]), weight = rows(operands[kWeight]), y = rows(operands[kResult]);
  GemmGroup gemms(c.dtype, operands[others_than(written)[0]].device());
  Tensor out;
  if (written == kResult) out = gemms.add(x, transposed(weight), packed(bias, c.dtype), c.dtype);
  if (written == kImage) out = gemms.add(y, weight, {}, c.dtype, rows(total));
  if (written == kWeight) out = gemms.add(transposed(y), x, {}, DType::f32);
  gemms.run();
  return channels_to_front(out.reshape(channels_to_back(c.shape_of(written))));
}

/// The shape in which a bias broadcasts to an image or a result.
Shape bias_shape(const Convolution& c, const Tensor& x) {
  return c.axes == 1 ? Shape(x.size(-2), 1) : Shape(x.size(-3), 1, 1);
}

/// One pass, on operands that have the convolution's layout and dtype. Only an image or a result has a bias. With
/// `is_gradient`, what it writes may stay in the wide dtype, since the tape converts it. A product adds to `total`.
Tensor run_convolution(const Convolution& c, int written, const Operands& operands, const Tensor& bias,
                       bool is_gradient, const Tensor& total) {
  Tensor sums = is_product(c, operands[others_than(written)[0]].device())
                    ? convolve_as_product(c, written, operands, bias, total)
                    : convolve_by_library(c, written, operands, bias);
  if (!sums.defined()) sums = convolve_by_im2col(c, written, operands, bias);
  if (written != kImage) return sums;
  Tensor image = packed_in(c.layout, sums, is_gradient ? sums.dtype() : c.dtype);
  if (bias.defined()) map_into(image.impl(), MapOp::add, c.dtype, {sums, bias.detach().reshape(bias_shape(c, sums))});
  return image;
}

/// `input` in the convolution's layout and dtype. A copy is recorded, but only a second derivative goes through it.
Tensor as_convolution_operand(std::string_view op, const Convolution& c, const Tensor& input) {
  if (!input.defined() || (input.dtype() == c.dtype && has_layout(input, c.layout))) return input;
  Tensor copy = has_layout(input, c.layout) ? rounded_by_product(input, c.dtype) : Tensor();
  return record_unary(op, copy.defined() ? std::move(copy) : packed_in(c.layout, input, c.dtype), input,
                      std::identity());
}

/// A recorded pass. `inputs[written]` is undefined.
Tensor convolution_pass(std::string_view op, const Convolution& c, int written, const Operands& inputs,
                        const Tensor& bias, bool is_gradient, const Tensor& total = {}) {
  Operands operands;
  for (const int i : {kImage, kWeight, kResult}) operands[i] = as_convolution_operand(op, c, inputs[i]);
  Tensor out = run_convolution(c, written, operands, bias, is_gradient, total);
  note_work(out.impl(), inputs[kImage], inputs[kWeight], inputs[kResult], bias, c.y, c.x, c.groups);
  if (!is_recorded(inputs[kImage], inputs[kWeight], inputs[kResult], bias)) return out;
  // Each input is kept only for the gradient of the other.
  std::array<Saved, 3> saved;
  for (const int i : others_than(written)) {
    if (is_recorded(inputs[third_of(written, i)])) saved[i] = save_operand(inputs[i], operands[i]);
  }
  auto backward = [op, c, written, saved](const BackwardContext& context) mutable {
    const Tensor dy = as_convolution_operand(op, c, context.grads[0]);
    std::vector<Tensor> grads(4);
    // The weight's gradient comes first, since it frees the larger operand.
    for (const int i : {kWeight, kImage, kResult}) {
      if (!context.needs(i)) continue;
      Operands read;
      read[written] = dy;
      read[third_of(written, i)] = take(context, saved[third_of(written, i)]);
      const bool adds = i == kImage && is_product(c, dy.device());
      grads[i] = convolution_pass(op, c, i, read, {}, /*is_gradient=*/true,
                                  adds ? context.pass->claim_total(context.edges[i], c.dtype, c.layout) : Tensor());
    }
    if (context.needs(3)) grads[3] = sum_to(dy, bias_shape(c, dy)).reshape(dy.size(-c.axes - 1));
    return grads;
  };
  return record_one(op, std::move(out), {inputs[kImage], inputs[kWeight], inputs[kResult], bias}, std::move(backward),
                    kTwiceDifferentiable);
}

/// Each patch is a row of one matrix product.
Tensor convolve_patches(const Convolution& c, const Tensor& x, const Tensor& weight, const Tensor& bias) {
  Tensor covered = x;
  for (const auto& [axis, windows] : {std::pair(-1, c.x), std::pair(-2, c.y)}) {
    if (windows.input % windows.kernel != 0) covered = covered.slice(axis, 0, windows.count * windows.kernel);
  }
  const Tensor patches = covered.reshape({c.samples, c.channels, c.y.count, c.y.kernel, c.x.count, c.x.kernel})
                             .permute({0, 2, 4, 1, 3, 5})
                             .to(c.dtype)
                             .reshape({c.samples, c.y.count * c.x.count, -1});
  const Tensor y = linear(patches, weight.reshape({c.outputs, -1}), bias);
  backend::note_path("GEMM");
  if (c.layout == Layout::row_major) return y.transpose(1, 2).reshape(c.result_shape(c.outputs));
  return recorded_channels_to_front(y.reshape(channels_to_back(c.result_shape(c.outputs))));
}

/// With an `output_padding`, the convolution is transposed: x is in the result's place, and the image is written.
Tensor convolve(std::string_view op, int axes, const Tensor& x, const Tensor& weight, const Tensor& bias,
                const Conv2dOptions& options, std::optional<Size2> output_padding = {}) {
  const backend::Trace trace(op);
  const DType dtype = common_dtype(op, "weight", weight, x);
  const bool transposes = output_padding.has_value();
  if (weight.rank() != axes + 2) {
    fail("{}: weight has shape {}, but needs [{} / groups, {}]", op, weight.shape(), transposes ? "in, out" : "out, in",
         axes == 1 ? "kernel" : "kernel height, kernel width");
  }
  const int64_t groups = options.groups, outputs = weight.size(0);
  const Sliding sliding(op, x, axes, {weight.size(-2), weight.size(-1)}, options, output_padding);
  Convolution c = {sliding, weight.shape(), outputs, groups, dtype};
  if (transposes && outputs != c.channels) {
    fail("{}: x has shape {} and weight {}, but the weight needs {} on axis 0", op, x.shape(), weight.shape(),
         c.channels);
  }
  if (groups < 1 || outputs % groups != 0 || c.channels % groups != 0) {
    fail("{}: groups is {}, but needs to divide x's {} channels{}", op, groups, c.channels,
         transposes ? "" : fmt::format(" and the weight's {} outputs", outputs));
  }
  if (!transposes && weight.size(1) != c.channels / groups) {
    fail("{}: x has shape {} and weight {}, but with groups = {} the weight needs {} on axis 1", op, x.shape(),
         weight.shape(), groups, c.channels / groups);
  }
  if (std::max(outputs, weight.shape().with(0, 1).numel()) > INT_MAX) {
    fail("{}: weight has shape {}, but needs fewer than 2^31 on axis 0, and values for each", op, weight.shape());
  }
  c.channels = Shape(weight.size(1), groups).numel();
  if (bias.defined()) {
    common_dtype(op, "bias", bias, x);
    if (const int64_t size = transposes ? c.channels : outputs; bias.shape() != Shape(size))
      fail("{}: bias has shape {}, but weight {} needs [{}]", op, bias.shape(), weight.shape(), size);
  }
  // The library reads whole packs of channels in place. It would copy any other x too, and pad its channels.
  const bool is_read_in_place = c.layout == Layout::channels_last && c.channels % 8 == 0;
  if (!transposes && c.y.kernel * c.x.kernel > 1 && !is_read_in_place && has_patches(c, x.device()))
    return convolve_patches(c, x, weight, bias);
  const Operands inputs = transposes ? Operands{Tensor(), weight, x} : Operands{x, weight, Tensor()};
  return convolution_pass(op, c, transposes ? kImage : kResult, inputs, bias, /*is_gradient=*/false);
}

template <class Options>
Conv2dOptions as_conv2d_options(const Options& options) {
  return {options.stride, options.padding, options.dilation, options.groups};
}

}  // namespace

Tensor conv1d(const Tensor& x, const Tensor& weight, const Tensor& bias, const Conv1dOptions& options) {
  return convolve("conv1d", 1, x, weight, bias, as_conv2d_options(options));
}

Tensor conv2d(const Tensor& x, const Tensor& weight, const Tensor& bias, const Conv2dOptions& options) {
  return convolve("conv2d", 2, x, weight, bias, options);
}

Tensor conv_transpose1d(const Tensor& x, const Tensor& weight, const Tensor& bias,
                        const ConvTranspose1dOptions& options) {
  return convolve("conv_transpose1d", 1, x, weight, bias, as_conv2d_options(options), Size2(options.output_padding));
}

Tensor conv_transpose2d(const Tensor& x, const Tensor& weight, const Tensor& bias,
                        const ConvTranspose2dOptions& options) {
  return convolve("conv_transpose2d", 2, x, weight, bias, as_conv2d_options(options), options.output_padding);
}

}  // namespace norma
