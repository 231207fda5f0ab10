#include <cmath>
#include <norma/create.hpp>
#include <norma/ops.hpp>

#include "core/autograd/tape.hpp"
#include "core/base/trace.hpp"
#include "core/tensor/layout.hpp"

namespace norma {

using namespace detail;

namespace {

/// For one key this is linear and its own gradient.
Tensor drop_by_key(const Tensor& x, double p, const Tensor& key, Layout layout) {
  const Tensor dense = packed_in(layout, x, x.dtype());
  Tensor y = empty_in(layout, x.shape(), x.options());
  if (y.numel() > 0) {
    backend_of(x).dropout({layout == Layout::channels_last ? around(x.shape(), 1, 1) : backend::Around{1, 1, x.numel()},
                           array_of(dense), array_of(y), array_of(key).as<backend::RandomState>(),
                           static_cast<std::uint32_t>(std::ceil(p * 0x1p32) - 1), p < 1 ? 1 / (1 - p) : 0});
  }
  note_work(y.impl(), x, p, key);
  return record_unary("dropout", std::move(y), x, [=](const Tensor& dy) { return drop_by_key(dy, p, key, layout); });
}

}  // namespace

Tensor dropout(const Tensor& x, double p, bool training) {
  require_floating("dropout", "x", x);
  if (!(p >= 0 && p <= 1)) fail("dropout: p is {}, but needs to be in [0, 1]", p);
  if (!training || p == 0) return x;
  const backend::Trace trace("dropout");
  // The key is the bits of two random numbers. They stay on the device, so each replay of a Graph has new ones.
  return drop_by_key(x, p, rand(x.numel() > 0 ? 2 : 0, {DType::f64, x.device()}), layout_of(x));
}

}  // namespace norma
