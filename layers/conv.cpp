#include <norma/nn/conv.hpp>

#include "core/base/fail.hpp"
#include "layers/initial.hpp"

namespace norma::nn {

/// A transposed convolution's weight has the inputs on axis 0. As in PyTorch, the other axes set the initial range.
template <class Size, bool Transposed>
Conv<Size, Transposed>::Conv(std::int64_t in, std::int64_t out, Size kernel, const Config& config) : config_(config) {
  constexpr bool kFlat = std::is_integral_v<Size>;
  const std::string name = fmt::format("Conv{}{}d", Transposed ? "Transpose" : "", kFlat ? 1 : 2);
  const std::int64_t groups = config.groups;
  if (groups < 1 || in < 0 || out < 0 || in % groups != 0 || out % groups != 0) {
    fail("{}: got {} inputs, {} outputs and {} groups, but needs 1 or more groups that divide both", name, in, out,
         groups);
  }
  const Size2 sides = kernel;
  if (const std::int64_t least = std::min(sides.height, sides.width); least < 1) {
    fail("{}: the kernel's size is {}, but needs to be 1 or more", name, least);
  }
  Shape shape = Transposed ? Shape(in, out / groups) : Shape(out, in / groups);
  if (!kFlat) shape.push_back(sides.height);
  shape.push_back(sides.width);
  const std::int64_t fan = shape.with(0, 1).numel();
  weight = detail::initial_uniform(shape, fan);
  if (config.bias) bias = detail::initial_uniform(out, fan);
}

template <class Size, bool Transposed>
void Conv<Size, Transposed>::visit(Visitor& visitor) {
  if (weight.defined()) visitor.parameter("weight", weight);
  if (bias.defined()) visitor.parameter("bias", bias);
}

template <class Size, bool Transposed>
Tensor Conv<Size, Transposed>::with_weight(const Tensor& x, const Tensor& weight) const {
  const Config& c = config_;
  if constexpr (Transposed && std::is_integral_v<Size>) {
    return conv_transpose1d(x, weight, bias, {c.stride, c.padding, c.output_padding, c.dilation, c.groups});
  } else if constexpr (Transposed) {
    return conv_transpose2d(x, weight, bias, {c.stride, c.padding, c.output_padding, c.dilation, c.groups});
  } else if constexpr (std::is_integral_v<Size>) {
    return conv1d(x, weight, bias, {c.stride, c.padding, c.dilation, c.groups});
  } else {
    return conv2d(x, weight, bias, {c.stride, c.padding, c.dilation, c.groups});
  }
}

template class Conv<std::int64_t>;
template class Conv<Size2>;
template class Conv<std::int64_t, true>;
template class Conv<Size2, true>;

}  // namespace norma::nn
