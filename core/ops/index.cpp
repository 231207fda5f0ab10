#include <norma/create.hpp>
#include <norma/ops.hpp>

#include "core/autograd/tape.hpp"
#include "core/base/trace.hpp"

namespace norma {

using namespace detail;

namespace {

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

  const Tensor indices = packed(given_indices);
  const backend::Around sizes = around(x.shape(), axis, axis);
  Tensor y = empty(shape, x.options());
  if (y.numel() > 0) {
    const Tensor table = packed(x);
    backend_of(x).gather({sizes, indices.numel(), array_of(indices), array_of(table), array_of(y)});
  }
  if (!is_recorded(x)) return y;
  return record(op, std::move(y), {x}, [sizes, saved = save(indices), x_shape = x.shape()](const Tensor& dy) {
    const Tensor indices = saved.get();
    const Tensor picked = packed(dy);
    Tensor dx = zeros(x_shape, {backend::wide_dtype(dy.dtype()), dy.device()});
    if (dy.numel() > 0 && dx.numel() > 0) {
      backend_of(dy).scatter_add({sizes, indices.numel(), array_of(indices), array_of(dx), array_of(picked)});
    }
    return std::vector{dx};
  });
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

}  // namespace norma
