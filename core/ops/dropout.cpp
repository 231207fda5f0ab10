#include <norma/create.hpp>
#include <norma/ops.hpp>

#include "core/base/trace.hpp"
#include "core/tensor/tensor_impl.hpp"

namespace norma {

using namespace detail;

Tensor dropout(const Tensor& x, double p, bool training) {
  require_floating("dropout", "x", x);
  if (!(p >= 0 && p <= 1)) fail("dropout: p is {}, but needs to be in [0, 1]", p);
  if (!training || p == 0) return x;
  const backend::Trace trace("dropout");
  return where(rand(x.shape(), {DType::f32, x.device()}) >= p, x * (p < 1 ? 1 / (1 - p) : 0), 0);
}

}  // namespace norma
