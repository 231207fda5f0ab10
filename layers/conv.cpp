#include <norma/nn/conv.hpp>

#include "core/base/fail.hpp"
#include "layers/initial.hpp"

namespace norma::nn {
namespace {

/// A transposed convolution's weight has the inputs on axis 0. As in PyTorch, the other axes set the initial range.
template <class Layer, class Size, class Config>
void initialise_convolution(Layer& layer, bool transposed, std::int64_t in, std::int64_t out, Size kernel,
                            const Config& config) {
  constexpr bool kFlat = std::is_integral_v<Size>;
  const std::string name = fmt::format("Conv{}{}d", transposed ? "Transpose" : "", kFlat ? 1 : 2);
  const std::int64_t groups = config.groups;
  if (groups < 1 || in < 0 || out < 0 || in % groups != 0 || out % groups != 0) {
    fail("{}: got {} inputs, {} outputs and {} groups, but needs 1 or more groups that divide both", name, in, out,
         groups);
  }
  const Size2 sides = kernel;
  if (const std::int64_t least = std::min(sides.height, sides.width); least < 1) {
    fail("{}: the kernel's size is {}, but needs to be 1 or more", name, least);
  }
  Shape shape = transposed ? Shape(in, out / groups) : Shape(out, in / groups);
  if (!kFlat) shape.push_back(sides.height);
  shape.push_back(sides.width);
  const std::int64_t fan = shape.with(0, 1).numel();
  layer.weight = detail::initial_uniform(shape, fan);
  if (config.bias) layer.bias = detail::initial_uniform(out, fan);
}

}  // namespace

template <class Size>
Conv<Size>::Conv(std::int64_t in, std::int64_t out, Size kernel, const ConvConfig<Size>& config)
    : options_{config.stride, config.padding, config.dilation, config.groups} {
  initialise_convolution(*this, /*transposed=*/false, in, out, kernel, config);
}

template <class Size>
void Conv<Size>::visit(Visitor& visitor) {
  if (weight.defined()) visitor.parameter("weight", weight);
  if (bias.defined()) visitor.parameter("bias", bias);
}

template <class Size>
Tensor Conv<Size>::with_weight(const Tensor& x, const Tensor& weight) const {
  if constexpr (std::is_integral_v<Size>) {
    return conv1d(x, weight, bias, options_);
  } else {
    return conv2d(x, weight, bias, options_);
  }
}

template <class Size>
ConvTranspose<Size>::ConvTranspose(std::int64_t in, std::int64_t out, Size kernel,
                                   const ConvTransposeConfig<Size>& config)
    : options_{config.stride, config.padding, config.output_padding, config.dilation, config.groups} {
  initialise_convolution(*this, /*transposed=*/true, in, out, kernel, config);
}

template <class Size>
void ConvTranspose<Size>::visit(Visitor& visitor) {
  if (weight.defined()) visitor.parameter("weight", weight);
  if (bias.defined()) visitor.parameter("bias", bias);
}

template <class Size>
Tensor ConvTranspose<Size>::with_weight(const Tensor& x, const Tensor& weight) const {
  if constexpr (std::is_integral_v<Size>) {
    return ops::conv_transpose1d(x, weight, bias, options_);
  } else {
    return ops::conv_transpose2d(x, weight, bias, options_);
  }
}

template class Conv<std::int64_t>;
template class Conv<Size2>;
template class ConvTranspose<std::int64_t>;
template class ConvTranspose<Size2>;

}  // namespace norma::nn
