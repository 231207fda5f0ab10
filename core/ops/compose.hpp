// What the composed operations share. Each checks its own arguments, so that an error names it and not one of its
// parts.
#pragma once

#include <norma/create.hpp>
#include <norma/ops.hpp>
#include <norma/ops/elementwise.hpp>
#include <norma/ops/indexing.hpp>

#include "core/autograd/tape.hpp"
#include "core/base/trace.hpp"
#include "core/ops/broadcast.hpp"
#include "core/ops/views.hpp"

namespace norma::detail {

/// x, or a view of a scalar as one element, for the operations that take 0 and -1 as a scalar's axis.
inline Tensor at_least_1d(std::string_view op, const Tensor& x) {
  require_defined(op, "x", x);
  return x.rank() == 0 ? x.reshape(1) : x;
}

struct Reduction {
  std::vector<int> axes;  // in rising order
  Shape kept;             // x's shape with ones on those axes
  Shape result;
  int64_t length = 1;  // the elements that make one result
};
/// Throws unless the list names each axis at most once.
Reduction describe_reduction(std::string_view op, const Shape& shape, const Axes& axes, bool keepdim = false);
Axes all_axes(const Tensor& x);

/// `describe_reduction` for the operations that take 0 and -1 as a scalar's axis. For a scalar, it lists no axis.
inline Reduction named_axes(std::string_view op, const Tensor& x, const Axes& axes) {
  require_defined(op, "x", x);
  Reduction named = describe_reduction(op, x.rank() == 0 ? Shape(1) : x.shape(), axes);
  return x.rank() == 0 ? Reduction() : std::move(named);
}

/// 0, 1, ..., count − 1 as i64 on the device of `like`.
inline Tensor index_range(int64_t count, const Tensor& like) { return arange(count, {DType::i64, like.device()}); }

/// A view of a vector that broadcasts along `axis` of a tensor with `rank` axes.
inline Tensor lying_along(const Tensor& vector, int axis, int rank) {
  Shape shape = vector.numel();
  while (shape.rank() < rank - axis) shape.push_back(1);
  return vector.reshape(shape);
}

/// A floating-point x in f32 or f64, so that a chain of operations is rounded to 16 bits only at its end.
inline Tensor in_wide_dtype(const Tensor& x) { return x.to(backend::wide_dtype(x.dtype())); }

/// index_select with a vector of indices, which keeps a channels-last x so and moves its channels together.
inline Tensor index_select_in_layout(const Tensor& x, int axis, const Tensor& indices) {
  if (layout_of(x) == Layout::row_major) return index_select(x, axis, indices);
  const int moved = axis == 1 ? x.rank() - 1 : std::max(axis - 1, 0);
  return recorded_channels_to_front(index_select(recorded_channels_to_back(x), moved, indices));
}

}  // namespace norma::detail
