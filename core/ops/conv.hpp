#pragma once

#include "core/ops/sliding.hpp"

namespace norma::detail {

/// A convolution ties three tensors, and each of its passes writes one from the other two. The forward pass writes the
/// result. The other two read the result's gradient in its place, and write the image's or the weight's.
inline constexpr int kImage = 0, kWeight = 1, kResult = 2;
using Operands = std::array<Tensor, 3>;
inline std::array<int, 2> others_than(int operand) { return {(operand + 1) % 3, (operand + 2) % 3}; }
inline int third_of(int first, int second) { return kImage + kWeight + kResult - first - second; }

struct Convolution : Sliding {
  Shape weight;
  int64_t outputs, groups;
  DType dtype;  // of the products

  Shape shape_of(int operand) const {
    return operand == kWeight ? weight : (operand == kImage ? image_shape() : result_shape(outputs));
  }
};

/// One pass, which is not recorded. The operands that it reads have the products' dtype. A result has that dtype, the
/// convolution's layout and the bias. An image or a weight is contiguous and has the wide dtype.
[[nodiscard]] Tensor convolve_by_im2col(const Convolution& convolution, int written, const Operands& operands,
                                        const Tensor& bias);

}  // namespace norma::detail
