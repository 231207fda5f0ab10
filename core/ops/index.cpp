// Picks by a tensor of indices. gather and scatter_add are index_select and its gradient on the flattened tensor.
#include "core/ops/compose.hpp"

namespace norma {

using namespace detail;

namespace {

/// Picking rows and adding them back are linear, and each is the other's gradient.
struct PickedRows {
  std::string_view op;
  backend::Around sizes;
  Shape table_shape, picked_shape;
  Saved indices;

  backend::Indexed job(const Tensor& table, const Tensor& picked) const {
    const Tensor all = indices.get();
    return {sizes, all.numel(), array_of(all), array_of(table), array_of(picked)};
  }
};

Tensor add_rows_back(const PickedRows& rows, const Tensor& picked);

Tensor pick_rows(const PickedRows& rows, const Tensor& table) {
  Tensor picked = empty(rows.picked_shape, table.options());
  if (picked.numel() > 0) backend_of(table).gather(rows.job(packed(table), picked));
  note_work(picked.impl(), table, rows.sizes, rows.indices.get());
  return record_unary(rows.op, std::move(picked), table, [rows](const Tensor& dy) { return add_rows_back(rows, dy); });
}

Tensor add_rows_back(const PickedRows& rows, const Tensor& picked) {
  Tensor table = zeros(rows.table_shape, {backend::wide_dtype(picked.dtype()), picked.device()});
  if (picked.numel() > 0 && table.numel() > 0) backend_of(table).scatter_add(rows.job(table, packed(picked)));
  note_work(table.impl(), picked, rows.sizes, rows.indices.get());
  return record_unary(rows.op, std::move(table), picked, [rows](const Tensor& dy) { return pick_rows(rows, dy); });
}

Tensor select(std::string_view op, const Tensor& x, int axis, const Tensor& given_indices) {
  const backend::Trace trace(op);
  require_defined(op, "x", x);
  require_same_device(op, "indices", given_indices, x);
  if (is_floating(given_indices.dtype()) || given_indices.dtype() == DType::boolean) {
    fail("{}: indices is {}, but needs i64, i32 or u8", op, given_indices.dtype());
  }
  axis = checked_axis(op, axis, x.shape());
  Shape shape(x.impl().shape.begin(), x.impl().shape.begin() + axis);
  for (const int64_t size : given_indices.shape()) shape.push_back(size);
  for (int after = axis + 1; after < x.rank(); ++after) shape.push_back(x.size(after));

  return pick_rows({op, around(x.shape(), axis, axis), x.shape(), shape, save(packed(given_indices))}, x);
}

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
  Tensor offsets = select(op, offsets_on(axis, shape[axis]), 0, indices);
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
  return add_rows_back({"scatter_add", {1, shape.numel(), 1}, shape, values.shape(), save(packed(offsets))}, values);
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

Tensor index_select(const Tensor& x, int axis, const Tensor& indices) {
  return select("index_select", x, axis, indices);
}

Tensor embedding(const Tensor& table, const Tensor& indices) {
  require_defined("embedding", "the table", table);
  if (table.rank() != 2) fail("embedding: the table has shape {}, but needs [count, width]", table.shape());
  return select("embedding", table, 0, indices);
}

Tensor ops::one_hot(const Tensor& indices, int64_t classes) {
  require_defined("one_hot", "indices", indices);
  if (classes < 1) fail("one_hot: got {} classes, but needs 1 or more", classes);
  const Tensor all = arange(classes, {DType::i64, indices.device()});
  const Tensor checked = norma::select("one_hot", all, 0, indices);
  return eq(unsqueeze(checked, -1), all).to(DType::i64);
}

Tensor ops::gather(const Tensor& x, int axis, const Tensor& indices) {
  const backend::Trace trace("gather");
  const Tensor offsets = flat_offsets("gather", x, axis, indices);
  return index_select(x.reshape(x.numel()), 0, offsets);
}

Tensor ops::scatter_add(const Tensor& x, int axis, const Tensor& indices, const Tensor& source) {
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

}  // namespace norma
