// The two dense layouts of a tensor. Nothing here is recorded.
#pragma once

#include <span>

#include "core/tensor/tensor_impl.hpp"

namespace norma::detail {

enum class Layout { row_major, channels_last };

/// The layout that results of this tensor get. It is channels last if the tensor descends from `channels_last()` and
/// still has axis 1 innermost, as its slices do, so the tensor need not be dense. An undefined one counts as row-major.
Layout layout_of(const Tensor& tensor);
/// The layout of a result of this shape, from the operands that broadcast to it. Those that are null do not count.
Layout layout_for(const Shape& shape, std::span<const Tensor* const> operands);
Strides strides_in(Layout layout, const Shape& shape);
/// Whether the tensor is dense in this layout. Below three axes, the two layouts are one.
bool has_layout(const Tensor& tensor, Layout layout);

[[nodiscard]] Tensor empty_in(Layout layout, const Shape& shape, const TensorOptions& options);
[[nodiscard]] Tensor copy_in(Layout layout, const Tensor& tensor, const TensorOptions& options);
/// `tensor` itself if it has that layout and dtype, else such a copy. Undefined stays so.
[[nodiscard]] Tensor packed_in(Layout layout, const Tensor& tensor, DType dtype);

/// [N, C, ...] as [N, ..., C].
Shape channels_to_back(const Shape& shape);
/// A view of [N, C, ...] as [N, ..., C], which is contiguous if the tensor is dense with its channels last.
[[nodiscard]] Tensor channels_to_back(const Tensor& tensor);
/// The inverse, whose results keep their channels last.
[[nodiscard]] Tensor channels_to_front(const Tensor& tensor);

}  // namespace norma::detail
