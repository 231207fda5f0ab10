// Recorded changes of layout.
#pragma once

#include "core/tensor/layout.hpp"

namespace norma::detail {

[[nodiscard]] Tensor recorded_copy(std::string_view name, Layout layout, const Tensor& x, const TensorOptions& options);

/// x with its channels last. It is a view if axis 1 is innermost already or is broadcast, so it need not be dense.
[[nodiscard]] Tensor with_channels_last(const Tensor& x);

/// `channels_to_back` and `channels_to_front`.
[[nodiscard]] Tensor recorded_channels_to_back(const Tensor& x);
[[nodiscard]] Tensor recorded_channels_to_front(const Tensor& x);

}  // namespace norma::detail
