#include <algorithm>

#include "core/tensor/tensor_impl.hpp"

namespace norma {

std::int64_t Shape::operator[](int axis) const { return sizes_[detail::checked_axis("size", axis, *this)]; }

std::int64_t Shape::numel() const {
  // The sizes of an empty shape must have a product too, because its strides are made of them.
  std::int64_t product = 1;
  bool empty = false;
  for (const std::int64_t size : *this) {
    if (size < 0) fail("shape: got {}, but needs sizes of 0 or more", *this);
    empty = empty || size == 0;
    if (__builtin_mul_overflow(product, std::max<std::int64_t>(size, 1), &product)) {
      fail("shape: the element count of {} overflows; it needs to be below 2^63", *this);
    }
  }
  return empty ? 0 : product;
}

void Shape::push_back(std::int64_t size) {
  if (rank_ == kMaxRank) fail("shape: got another axis after {}, but the limit is {} axes", *this, kMaxRank);
  sizes_[rank_++] = size;
}

Shape Shape::with(int axis, std::int64_t size) const {
  Shape changed = *this;
  changed.sizes_[detail::checked_axis("shape", axis, *this)] = size;
  return changed;
}

namespace detail {

int checked_axis(std::string_view op, int axis, const Shape& shape) {
  const int rank = shape.rank();
  if (axis < -rank || axis >= rank) {
    fail("{}: got axis {}, but shape {} needs one in [{}, {})", op, axis, shape, -rank, rank);
  }
  return axis < 0 ? axis + rank : axis;
}

void set_contiguous_strides(Strides& strides, const Shape& shape) {
  int64_t stride = 1;
  for (int axis = shape.rank() - 1; axis >= 0; --axis) {
    strides[axis] = stride;
    stride *= std::max<int64_t>(shape.begin()[axis], 1);
  }
}

backend::Around around(const Shape& shape, int first, int last) {
  backend::Around sizes;
  for (int axis = 0; axis < shape.rank(); ++axis) {
    (axis < first ? sizes.outer : (axis <= last ? sizes.length : sizes.inner)) *= shape.begin()[axis];
  }
  return sizes;
}

}  // namespace detail
}  // namespace norma
