// gather and scatter_add, which are index_select and its gradient on the flattened tensor.
#include "core/ops/compose.hpp"

namespace norma::ops {

using namespace detail;

namespace {

/// Whether `indices` has the rank of `shape`, and is no larger on any axis but `free_axis`.
bool indices_fit(const Shape& indices, const Shape& shape, int free_axis) {
  bool fits = indices.rank() == shape.rank();
  for (int axis = 0; fits && axis < shape.rank(); ++axis) fits = axis == free_axis || indices[axis] <= shape[axis];
  return fits;
}

/// The row-major offset in x of the element that each index names.
Tensor flat_offsets(std::string_view op, const Tensor& x, int axis, const Tensor& indices) {
  const Shape shape = at_least_1d(op, x).shape();
  require_same_device(op, "indices", indices, x);
  if (is_floating(indices.dtype()) || indices.dtype() == DType::boolean) {
    fail("{}: indices is {}, but needs i64, i32 or u8", op, indices.dtype());
  }
  axis = checked_axis(op, axis, shape);
  const Shape counts = at_least_1d(op, indices).shape();
  if (!indices_fit(counts, shape, axis)) {
    fail("{}: indices has shape {}, but needs the rank of x's {}, and no larger a size except on axis {}", op,
         indices.shape(), x.shape(), axis);
  }
  const Strides strides = contiguous_strides(shape);
  const auto offsets_on = [&](int along, int64_t count) {
    const Tensor steps = index_range(count, x);
    return strides[along] == 1 ? steps : steps * static_cast<double>(strides[along]);
  };
  // A look-up and not a product, so that an index that is out of range on its own axis is reported.
  Tensor offsets = index_select(offsets_on(axis, shape[axis]), 0, indices);
  Tensor starts;
  for (int other = 0; other < shape.rank(); ++other) {
    if (other == axis || counts[other] == 1) continue;
    const Tensor steps = lying_along(offsets_on(other, counts[other]), other, shape.rank());
    starts = starts.defined() ? starts + steps : steps;
  }
  return starts.defined() ? offsets + starts : offsets;
}

/// Zeros of `shape` in the wide dtype, to which floating-point `values` are added at `offsets`.
Tensor sums_at_offsets(const Shape& shape, const Tensor& offsets, const Tensor& values) {
  Tensor sums = zeros(shape, {backend::wide_dtype(values.dtype()), values.device()});
  if (sums.numel() > 0 && offsets.numel() > 0) {
    const Tensor indices = packed(offsets), added = packed(values);
    backend_of(sums).scatter_add(
        {{1, shape.numel(), 1}, indices.numel(), array_of(indices), array_of(sums), array_of(added)});
  }
  note_work(sums.impl(), offsets, values);
  return record_unary("scatter_add", std::move(sums), values, [offsets = save(offsets)](const Tensor& dy) {
    return index_select(dy.reshape(dy.numel()), 0, offsets.get());
  });
}

/// The job adds only floats. f64 holds the sum of 2^21 halves of an i64 exactly, and of more if they are small.
Tensor integer_sums_at_offsets(const Shape& shape, const Tensor& offsets, const Tensor& values) {
  constexpr double kHalf = 0x1p32;
  const auto sums = [&](const Tensor& part) {
    return sums_at_offsets(shape, offsets, part.to(DType::f64)).to(DType::i64);
  };
  if (values.dtype() != DType::i64) return sums(values);
  const Tensor high = (values.to(DType::f64) / kHalf).to(DType::i64);
  return sums(high) * kHalf + sums(values - high * kHalf);
}

}  // namespace

Tensor gather(const Tensor& x, int axis, const Tensor& indices) {
  const backend::Trace trace("gather");
  const Tensor offsets = flat_offsets("gather", x, axis, indices);
  return index_select(x.reshape(x.numel()), 0, offsets);
}

Tensor scatter_add(const Tensor& x, int axis, const Tensor& indices, const Tensor& source) {
  const backend::Trace trace("scatter_add");
  const Tensor offsets = at_least_1d("scatter_add", flat_offsets("scatter_add", x, axis, indices));
  require_same_device("scatter_add", "the source", source, x);
  Tensor values = at_least_1d("scatter_add", source);
  if (source.dtype() != x.dtype() || !indices_fit(offsets.shape(), values.shape(), -1)) {
    fail("scatter_add: the source is {} {}, but needs {}, the rank of indices {}, and no smaller a size",
         source.dtype(), source.shape(), x.dtype(), indices.shape());
  }
  for (int along = 0; along < values.rank(); ++along) {
    if (values.size(along) > offsets.size(along)) values = values.slice(along, 0, offsets.size(along));
  }
  const auto sums = is_floating(x.dtype()) ? sums_at_offsets : integer_sums_at_offsets;
  return (x + sums(x.shape(), offsets, values)).to(x.dtype());
}

}  // namespace norma::ops
