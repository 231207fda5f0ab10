#include "core/ops/broadcast.hpp"

#include <algorithm>
#include <norma/ops.hpp>

namespace norma::detail {

bool broadcasts_to(const Shape& from, const Shape& to) {
  bool fits = from.rank() <= to.rank();
  for (int axis = -from.rank(); fits && axis < 0; ++axis) fits = from[axis] == 1 || from[axis] == to[axis];
  return fits;
}

Shape broadcast_shapes(std::string_view op, const Shape& a, const Shape& b) {
  if (a == b) return a;
  Shape result;
  for (int axis = -std::max(a.rank(), b.rank()); axis < 0; ++axis) {
    const int64_t left = -axis <= a.rank() ? a[axis] : 1;
    const int64_t right = -axis <= b.rank() ? b[axis] : 1;
    if (left != right && left != 1 && right != 1) {
      fail("{}: got shapes {} and {}, but needs sizes that are equal or 1, counted from the last axis", op, a, b);
    }
    result.push_back(left == 1 ? right : left);
  }
  return result;
}

DType promote(DType a, DType b) {
  // DType lists the widest first.
  const DType wider = std::min(a, b);
  return wider == DType::f16 && std::max(a, b) == DType::bf16 ? DType::f32 : wider;
}

Tensor sum_to(const Tensor& grad, const Shape& shape) {
  if (grad.shape() == shape) return grad;
  const int extra = grad.rank() - shape.rank();
  std::vector<int> axes;
  for (int axis = 0; axis < grad.rank(); ++axis) {
    if (axis < extra || shape[axis - extra] == 1) axes.push_back(axis);
  }
  return sum(grad, axes).reshape(shape);
}

}  // namespace norma::detail
