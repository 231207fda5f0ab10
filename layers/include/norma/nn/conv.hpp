// Convolutions and transposed convolutions as layers.
#pragma once

#include <norma/conv.hpp>
#include <norma/export.hpp>
#include <norma/nn/module.hpp>

namespace norma::nn {

/// The options of a convolution layer. `Size` is an integer in one dimension and a Size2 in two.
template <class Size>
struct ConvConfig {
  Size stride = 1;          ///< The distance between windows.
  Size padding = 0;         ///< The number of zeros that are added on each side.
  Size dilation = 1;        ///< The distance between the taps of the kernel.
  std::int64_t groups = 1;  ///< Splits the input and output channels into this many independent convolutions.
  bool bias = true;         ///< Whether the layer has a bias.
};

/// The options of a transposed convolution layer. `Size` is an integer in one dimension and a Size2 in two.
template <class Size>
struct ConvTransposeConfig {
  Size stride = 1;          ///< The distance in the result between the windows of neighbouring inputs.
  Size padding = 0;         ///< The number of outputs that are cut from each side.
  Size output_padding = 0;  ///< The number of outputs that are added at the end, below the stride or the dilation.
  Size dilation = 1;        ///< The distance between the taps of the kernel.
  std::int64_t groups = 1;  ///< Splits the input and output channels into this many independent convolutions.
  bool bias = true;         ///< Whether the layer has a bias.
};

/// A convolution layer, used as Conv1d, Conv2d, ConvTranspose1d or ConvTranspose2d. The weight and the bias start
/// uniform in ±1/sqrt(n), where n is the number of inputs of one output, or if it is transposed, of outputs of one
/// input.
template <class Size, bool Transposed = false>
class NORMA_API Conv : public Module {
  using Config = std::conditional_t<Transposed, ConvTransposeConfig<Size>, ConvConfig<Size>>;

 public:
  /// Maps `in` channels to `out` channels. Throws Error unless `config.groups` divides both.
  Conv(std::int64_t in, std::int64_t out, Size kernel, const Config& config = {});
  /// Visits `weight` and `bias`.
  void visit(Visitor& visitor) override;
  /// Returns the convolution of x with the layer's parameters.
  [[nodiscard]] Tensor operator()(const Tensor& x) const { return with_weight(x, weight); }
  /// Applies the layer with another weight in the place of its own, as WeightNorm does.
  [[nodiscard]] Tensor with_weight(const Tensor& x, const Tensor& weight) const;

  Tensor weight;  ///< Its shape is [out, in / groups, kernel...], or if transposed [in, out / groups, kernel...].
  Tensor bias;    ///< Its shape is [out]. It is undefined in a layer without a bias.

 private:
  Config config_;
};
extern template class Conv<std::int64_t>;
extern template class Conv<Size2>;
extern template class Conv<std::int64_t, true>;
extern template class Conv<Size2, true>;

/// The options of Conv1d.
using Conv1dConfig = ConvConfig<std::int64_t>;

/// The options of Conv2d.
using Conv2dConfig = ConvConfig<Size2>;

/// A convolution layer for [batch, channels, length].
using Conv1d = Conv<std::int64_t>;

/// A convolution layer for [batch, channels, height, width].
using Conv2d = Conv<Size2>;

/// The options of ConvTranspose1d.
using ConvTranspose1dConfig = ConvTransposeConfig<std::int64_t>;

/// The options of ConvTranspose2d.
using ConvTranspose2dConfig = ConvTransposeConfig<Size2>;

/// A transposed convolution layer for [batch, channels, length].
using ConvTranspose1d = Conv<std::int64_t, true>;

/// A transposed convolution layer for [batch, channels, height, width].
using ConvTranspose2d = Conv<Size2, true>;

}  // namespace norma::nn
