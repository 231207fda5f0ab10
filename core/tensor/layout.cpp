#include "core/tensor/layout.hpp"

#include <norma/create.hpp>

#include "core/tensor/map.hpp"

namespace norma::detail {
namespace {

Strides strides_in(Layout layout, const Shape& shape) {
  if (layout == Layout::row_major || shape.rank() < 3) return contiguous_strides(shape);
  Strides strides = contiguous_strides(shape.with(1, 1));
  for (int64_t& stride : strides) stride *= shape[1];
  strides[1] = 1;
  return strides;
}

}  // namespace

bool has_layout(const Tensor& tensor, Layout layout) {
  const View& view = tensor.impl();
  const Strides dense = strides_in(layout, view.shape);
  for (int axis = 0; axis < view.shape.rank(); ++axis) {
    if (view.size(axis) != 1 && view.strides[axis] != dense[axis]) return tensor.numel() == 0;
  }
  return true;
}

Layout layout_of(const Tensor& tensor) {
  const bool is_last = tensor.defined() && tensor.rank() > 2 && tensor.impl().strides[1] == 1 &&
                       !tensor.is_contiguous() && has_layout(tensor, Layout::channels_last);
  return is_last ? Layout::channels_last : Layout::row_major;
}

Tensor empty_in(Layout layout, const Shape& shape, const TensorOptions& options) {
  Tensor result = empty(shape, options);
  if (layout != Layout::row_major) result.impl().strides = strides_in(layout, shape);
  return result;
}

Tensor packed_in(Layout layout, const Tensor& tensor, DType dtype) {
  if (!tensor.defined() || (tensor.dtype() == dtype && has_layout(tensor, layout))) return tensor;
  Tensor copy = empty_in(layout, tensor.shape(), {dtype, tensor.device()});
  map_into(copy.impl(), MapOp::copy, tensor.dtype(), {tensor});
  return copy;
}

}  // namespace norma::detail
