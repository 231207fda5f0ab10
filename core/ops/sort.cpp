// The job finds the indices. The values, and so their gradient, come from gather.
#include <norma/ops/reductions.hpp>

#include "core/ops/compose.hpp"

namespace norma::ops {

using namespace detail;

namespace {

Sorted first_in_order(std::string_view op, const Tensor& x, int axis, bool descending, std::optional<int64_t> k) {
  const backend::Trace trace(op);
  const Tensor source = at_least_1d(op, x).detach();
  axis = checked_axis(op, axis, source.shape());
  const int64_t length = source.size(axis), kept = k.value_or(length);
  if (kept < 0 || kept > length) {
    fail("{}: got k = {}, but axis {} of shape {} needs one from 0 to {}", op, kept, axis, x.shape(), length);
  }
  const Tensor rows = packed(source.transpose(axis, -1));
  Tensor indices = empty(rows.shape().with(-1, kept), {DType::i64, x.device()});
  if (indices.numel() > 0) {
    backend_of(x).sort(
        {rows.numel() / length, length, kept, descending, array_of(rows), array_of(indices).as<int64_t>()});
  }
  note_work(indices.impl(), rows, descending);
  indices = x.rank() == 0 && kept == 1 ? indices.reshape({}) : packed(indices.transpose(axis, -1));
  return {gather(x, axis, indices), indices};
}

}  // namespace

Sorted sort(const Tensor& x, int axis, bool descending) { return first_in_order("sort", x, axis, descending, {}); }

Sorted topk(const Tensor& x, int64_t k, int axis, bool largest) { return first_in_order("topk", x, axis, largest, k); }

}  // namespace norma::ops
