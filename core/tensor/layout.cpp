#include "core/tensor/layout.hpp"

#include <algorithm>
#include <norma/create.hpp>

namespace norma::detail {

Strides strides_in(Layout layout, const Shape& shape) {
  if (layout == Layout::row_major || shape.rank() < 3) return contiguous_strides(shape);
  Strides strides = contiguous_strides(shape.with(1, 1));
  for (int64_t& stride : strides) stride *= std::max<int64_t>(shape[1], 1);
  strides[1] = 1;
  return strides;
}

bool has_layout(const Tensor& tensor, Layout layout) {
  if (layout == Layout::row_major) return tensor.is_contiguous();
  const View& view = tensor.impl();
  const Strides dense = strides_in(layout, view.shape);
  for (int axis = 0; axis < view.shape.rank(); ++axis) {
    if (view.size(axis) != 1 && view.strides[axis] != dense[axis]) return tensor.numel() == 0;
  }
  return true;
}

Layout layout_of(const Tensor& tensor) {
  if (!tensor.defined()) return Layout::row_major;
  const View& view = tensor.impl();
  const bool is_last = view.keeps_channels_last && view.shape.rank() > 2 && view.strides[1] <= 1;
  return is_last ? Layout::channels_last : Layout::row_major;
}

Layout layout_for(const Shape& shape, std::span<const Tensor* const> operands) {
  const auto is_last = [&](const Tensor* operand) {
    return operand != nullptr && layout_of(*operand) == Layout::channels_last && operand->rank() == shape.rank();
  };
  if (std::ranges::none_of(operands, is_last)) return Layout::row_major;
  // Operands that are broadcast have a say only if all are.
  bool has_whole = false;
  for (const Tensor* operand : operands) {
    if (operand == nullptr || operand->shape() != shape) continue;
    if (is_last(operand)) return Layout::channels_last;
    has_whole = true;
  }
  return has_whole ? Layout::row_major : Layout::channels_last;
}

Tensor empty_in(Layout layout, const Shape& shape, const TensorOptions& options) {
  Tensor result = empty(shape, options);
  if (layout == Layout::row_major || shape.rank() < 3) return result;
  result.impl().strides = strides_in(layout, shape);
  result.impl().keeps_channels_last = true;
  return result;
}

Tensor copy_in(Layout layout, const Tensor& tensor, const TensorOptions& options) {
  if (layout == Layout::row_major || tensor.rank() < 3) return copy_of(tensor, options);
  return channels_to_front(copy_of(channels_to_back(tensor), options));
}

Tensor packed_in(Layout layout, const Tensor& tensor, DType dtype) {
  if (!tensor.defined() || (tensor.dtype() == dtype && has_layout(tensor, layout))) return tensor;
  return copy_in(layout, tensor, {dtype, tensor.device()});
}

Shape channels_to_back(const Shape& shape) {
  Shape moved = shape[0];
  for (int axis = 2; axis < shape.rank(); ++axis) moved.push_back(shape[axis]);
  moved.push_back(shape[1]);
  return moved;
}

Tensor channels_to_back(const Tensor& tensor) {
  View view = tensor.impl();
  view.shape = channels_to_back(view.shape);
  std::rotate(view.strides.begin() + 1, view.strides.begin() + 2, view.strides.begin() + tensor.rank());
  view.keeps_channels_last = false;
  return make_tensor(std::move(view));
}

Tensor channels_to_front(const Tensor& tensor) {
  View view = tensor.impl();
  const int rank = tensor.rank();
  view.shape = {tensor.size(0), tensor.size(-1)};
  for (int axis = 1; axis < rank - 1; ++axis) view.shape.push_back(tensor.size(axis));
  std::rotate(view.strides.begin() + 1, view.strides.begin() + rank - 1, view.strides.begin() + rank);
  view.keeps_channels_last = true;
  return make_tensor(std::move(view));
}

}  // namespace norma::detail
