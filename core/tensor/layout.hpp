// The two dense layouts of a tensor. Nothing here is recorded.
#pragma once

#include "core/tensor/tensor_impl.hpp"

namespace norma::detail {

enum class Layout { row_major, channels_last };

/// Channels last for a tensor that is dense in that order alone. Any other, or an undefined one, counts as row-major.
Layout layout_of(const Tensor& tensor);
/// Whether the tensor is dense in this layout. Below three axes, the two layouts are one.
bool has_layout(const Tensor& tensor, Layout layout);

[[nodiscard]] Tensor empty_in(Layout layout, const Shape& shape, const TensorOptions& options);
/// `tensor` itself if it has that layout and dtype, else such a copy. Undefined stays so.
[[nodiscard]] Tensor packed_in(Layout layout, const Tensor& tensor, DType dtype);

}  // namespace norma::detail
