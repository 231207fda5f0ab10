#include "core/composed/common.hpp"

namespace norma::ops {

using namespace detail;

Tensor rotary(const Tensor& x, const Tensor& cos, const Tensor& sin) {
  const backend::Trace trace("rotary");
  require_floating("rotary", "x", x);
  if (x.rank() == 0 || x.size(-1) % 2 != 0) fail("rotary: x has shape {}, but needs an even last size", x.shape());
  const int64_t half = x.size(-1) / 2;
  const auto checked = [&](std::string_view name, const Tensor& table) {
    require_floating("rotary", name, table);
    require_same_device("rotary", name, table, x);
    broadcast_view("rotary", table, x.shape().with(-1, half));
    return table.to(backend::wide_dtype(promote(x.dtype(), table.dtype())));
  };
  const Tensor c = checked("cos", cos), s = checked("sin", sin);
  const std::vector<Tensor> halves = split(x, {half, half}, -1);
  const Tensor &a = halves[0], &b = halves[1];
  return cat({(a * c - b * s).to(x.dtype()), (b * c + a * s).to(x.dtype())}, -1);
}

}  // namespace norma::ops
