#include <norma/ops/reductions.hpp>

#include "core/ops/compose.hpp"

namespace norma::ops {

using namespace detail;

namespace {

/// The gradient of a cumulative sum is the cumulative sum from the other end.
Tensor cumulative_sum(const Tensor& x, const backend::Around& sizes, bool reverse) {
  const backend::Trace trace("cumsum");
  Tensor y = empty(x.shape(), {is_floating(x.dtype()) ? x.dtype() : DType::i64, x.device()});
  if (y.numel() > 0) {
    const Tensor source = packed(x);
    backend_of(x).scan({sizes, reverse, array_of(source), array_of(y)});
  }
  note_work(y.impl(), x, sizes, reverse);
  return record_unary("cumsum", std::move(y), x,
                      [sizes, reverse](const Tensor& dy) { return cumulative_sum(dy, sizes, !reverse); });
}

}  // namespace

Tensor cumsum(const Tensor& x, int axis) {
  const Shape shape = at_least_1d("cumsum", x).shape();
  axis = checked_axis("cumsum", axis, shape);
  return cumulative_sum(x, around(shape, axis, axis), false);
}

}  // namespace norma::ops
