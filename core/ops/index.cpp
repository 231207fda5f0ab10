#include <norma/create.hpp>
#include <norma/ops.hpp>
#include <norma/ops/indexing.hpp>

#include "core/autograd/tape.hpp"
#include "core/base/trace.hpp"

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

}  // namespace norma
