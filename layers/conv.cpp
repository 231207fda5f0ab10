#include <norma/nn/conv.hpp>

#include "core/base/fail.hpp"
#include "layers/initial.hpp"

namespace norma::nn {

template <class Size>
Conv<Size>::Conv(std::int64_t in, std::int64_t out, Size kernel, const ConvConfig<Size>& config)
    : options_{config.stride, config.padding, config.dilation, config.groups} {
  constexpr bool kFlat = std::is_integral_v<Size>;
  const char* name = kFlat ? "Conv1d" : "Conv2d";
  const std::int64_t groups = config.groups;
  if (groups < 1 || in < 0 || out < 0 || in % groups != 0 || out % groups != 0) {
    fail("{}: got {} inputs, {} outputs and {} groups, but needs 1 or more groups that divide both", name, in, out,
         groups);
  }
  const Size2 sides = kernel;
  if (const std::int64_t least = std::min(sides.height, sides.width); least < 1) {
    fail("{}: the kernel's size is {}, but needs to be 1 or more", name, least);
  }
  const Shape shape = kFlat ? Shape(out, in / groups, sides.width) : Shape(out, in / groups, sides.height, sides.width);
  const std::int64_t fan = shape.with(0, 1).numel();
  weight = detail::initial_uniform(shape, fan);
  if (config.bias) bias = detail::initial_uniform(out, fan);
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

template class Conv<std::int64_t>;
template class Conv<Size2>;

}  // namespace norma::nn
