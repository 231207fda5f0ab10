// Operations that add, drop, split and reverse axes, or replace a part of a tensor.
#include <algorithm>

#include "core/ops/compose.hpp"

namespace norma::ops {

using namespace detail;

namespace {

/// A view in a shape that differs from x's only by axes of size 1. Unlike reshape, it never copies.
Tensor with_unit_axes(std::string_view op, const Tensor& x, const Shape& shape) {
  if (x.is_contiguous()) return x.reshape(shape);
  View view = x.impl();
  view.shape = shape;
  view.strides = contiguous_strides(shape);
  for (int axis = 0, from = 0; axis < shape.rank(); ++axis) {
    if (shape[axis] == 1) continue;
    while (x.size(from) == 1) ++from;
    view.strides[axis] = x.stride(from++);
  }
  return record_unary(op, make_tensor(std::move(view)), x,
                      [op, original = x.shape()](const Tensor& dy) { return with_unit_axes(op, dy, original); });
}

Tensor with_new_axis(std::string_view op, const Tensor& x, int axis) {
  const int rank = x.rank() + 1;
  if (rank > kMaxRank) fail("{}: got shape {}, but needs fewer than {} axes to add one", op, x.shape(), kMaxRank);
  if (axis < -rank || axis >= rank) {
    fail("{}: got axis {}, but shape {} needs one in [{}, {})", op, axis, x.shape(), -rank, rank);
  }
  std::vector<int64_t> sizes(x.impl().shape.begin(), x.impl().shape.end());
  sizes.insert(sizes.begin() + (axis < 0 ? axis + rank : axis), 1);
  return with_unit_axes(op, x, sizes);
}

}  // namespace

Tensor unsqueeze(const Tensor& x, int axis) {
  require_defined("unsqueeze", "x", x);
  return with_new_axis("unsqueeze", x, axis);
}

Tensor squeeze(const Tensor& x) { return squeeze(x, all_axes(x)); }

Tensor squeeze(const Tensor& x, const Axes& axes) {
  const std::vector<int> named = named_axes("squeeze", x, axes).axes;
  Shape shape;
  for (int axis = 0; axis < x.rank(); ++axis) {
    if (x.size(axis) != 1 || !std::ranges::binary_search(named, axis)) shape.push_back(x.size(axis));
  }
  return with_unit_axes("squeeze", x, shape);
}

Tensor select(const Tensor& x, int axis, int64_t index) {
  require_defined("select", "x", x);
  axis = checked_axis("select", axis, x.shape());
  const int64_t length = x.size(axis);
  if (index < -length || index >= length) {
    fail("select: got index {}, but axis {} of shape {} needs one in [{}, {})", index, axis, x.shape(), -length,
         length);
  }
  if (index < 0) index += length;
  return squeeze(x.slice(axis, index, index + 1), axis);
}

std::vector<Tensor> split(const Tensor& x, int64_t size, int axis) {
  require_defined("split", "x", x);
  int64_t rest = x.size(checked_axis("split", axis, x.shape()));
  if (size < std::min<int64_t>(rest, 1)) fail("split: got size {}, but needs 1 or more", size);
  std::vector<int64_t> sizes;
  for (; rest > size; rest -= size) sizes.push_back(size);
  sizes.push_back(rest);
  return split(x, sizes, axis);
}

std::vector<Tensor> split(const Tensor& x, const std::vector<int64_t>& sizes, int axis) {
  require_defined("split", "x", x);
  axis = checked_axis("split", axis, x.shape());
  std::vector<Tensor> parts;
  int64_t begin = 0;
  for (const int64_t size : sizes) {
    if (size < 0 || size > x.size(axis) - begin) break;
    parts.push_back(x.slice(axis, begin, begin + size));
    begin += size;
  }
  if (parts.size() != sizes.size() || begin != x.size(axis)) {
    fail("split: got sizes [{}], but axis {} of shape {} needs sizes of 0 or more that add up to {}",
         fmt::join(sizes, ", "), axis, x.shape(), x.size(axis));
  }
  return parts;
}

Tensor stack(const std::vector<Tensor>& parts, int axis) {
  const backend::Trace trace("stack");
  if (parts.empty()) fail("stack: got no tensors, but needs at least one");
  require_defined("stack", "a part", parts[0]);
  std::vector<Tensor> slices;
  for (const Tensor& part : parts) {
    require_same_device("stack", "a part", part, parts[0]);
    if (part.shape() != parts[0].shape()) {
      fail("stack: got shapes {} and {}, but needs the same for all parts", parts[0].shape(), part.shape());
    }
    slices.push_back(with_new_axis("stack", part, axis));
  }
  return cat(slices, axis);
}

Tensor slice_scatter(const Tensor& x, const Tensor& source, int axis, std::optional<int64_t> begin,
                     std::optional<int64_t> end, int64_t step) {
  const backend::Trace trace("slice_scatter");
  require_defined("slice_scatter", "x", x);
  require_same_device("slice_scatter", "the source", source, x);
  axis = checked_axis("slice_scatter", axis, x.shape());
  if (step < 1) fail("slice_scatter: got step {}, but needs 1 or more", step);
  const int64_t first = begin.value_or(0), last = end.value_or(x.size(axis));
  Tensor y = copy_of(x, x.options());
  {
    const NoGrad constant;
    Tensor place = y.slice(axis, first, last, step);
    if (source.shape() != place.shape()) {
      fail("slice_scatter: the source has shape {}, but needs the slice's {}", source.shape(), place.shape());
    }
    place.copy_from(source);
  }
  if (!is_floating(y.dtype())) return y;
  const auto backward = [=](const BackwardContext& context) {
    const Tensor &dy = context.grads[0], part = dy.slice(axis, first, last, step);
    if (!context.needs(0)) return std::vector{Tensor(), part};
    return std::vector{slice_scatter(dy, zeros({}, dy.options()).expand(part.shape()), axis, first, last, step), part};
  };
  return record_one("slice_scatter", std::move(y), {x, source}, backward, kTwiceDifferentiable);
}

Tensor flip(const Tensor& x, const Axes& axes) {
  const backend::Trace trace("flip");
  const std::vector<int> named = named_axes("flip", x, axes).axes;
  Tensor y = named.empty() ? x.clone() : x;
  for (const int axis : named) {
    y = index_select_in_layout(y, axis, static_cast<double>(x.size(axis) - 1) - index_range(x.size(axis), x));
  }
  return y;
}

Tensor tril(const Tensor& x, int64_t diagonal) {
  const backend::Trace trace("tril");
  require_defined("tril", "x", x);
  if (x.rank() < 2) fail("tril: x has shape {}, but needs [..., rows, columns]", x.shape());
  const int64_t rows = x.size(-2), columns = x.size(-1);
  const Tensor last_kept = index_range(rows, x) + static_cast<double>(std::clamp(diagonal, -rows, columns));
  return masked_fill(x, index_range(columns, x) > last_kept.reshape({rows, 1}), 0);
}

}  // namespace norma::ops
