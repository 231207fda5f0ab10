// What the composed operations share. Each checks its own arguments, so that an error names it and not one of its
// parts.
#pragma once

#include <bitset>
#include <norma/create.hpp>
#include <norma/ops.hpp>
#include <norma/ops/elementwise.hpp>
#include <norma/ops/indexing.hpp>

#include "core/autograd/tape.hpp"
#include "core/base/trace.hpp"
#include "core/ops/broadcast.hpp"
#include "core/tensor/layout.hpp"

namespace norma::detail {

/// x, or a view of a scalar as one element, for the operations that take 0 and -1 as a scalar's axis.
inline Tensor at_least_1d(std::string_view op, const Tensor& x) {
  require_defined(op, "x", x);
  return x.rank() == 0 ? x.reshape(1) : x;
}

/// Which axes of x the list names. Throws unless it names each at most once.
inline std::bitset<kMaxRank> named_axes(std::string_view op, const Tensor& x, const Axes& axes) {
  require_defined(op, "x", x);
  std::bitset<kMaxRank> named;
  for (const int given : axes) {
    const int axis = checked_axis(op, given, x.rank() == 0 ? Shape(1) : x.shape());
    if (named[axis]) fail("{}: got axes [{}], but needs each axis at most once", op, fmt::join(axes, ", "));
    named[axis] = true;
  }
  return named;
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
  std::vector<int> to_memory = {0}, from_memory = {0, x.rank() - 1};
  for (int spatial = 2; spatial < x.rank(); ++spatial) {
    to_memory.push_back(spatial);
    from_memory.push_back(spatial - 1);
  }
  to_memory.push_back(1);
  return index_select(x.permute(to_memory), from_memory[axis], indices).permute(from_memory).channels_last();
}

}  // namespace norma::detail
