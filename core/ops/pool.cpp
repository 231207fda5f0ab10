#include <norma/create.hpp>

#include "core/autograd/tape.hpp"
#include "core/base/trace.hpp"
#include "core/ops/sliding.hpp"

namespace norma {

using namespace detail;
using backend::WindowOp;

namespace {

Tensor pool(std::string_view name, WindowOp op, const Tensor& x, int axes, Size2 kernel, const Pool2dOptions& options) {
  const backend::Trace trace(name);
  const Sliding sliding(name, x, axes, kernel, {options.stride.value_or(kernel), options.padding});
  for (const backend::WindowAxis& axis : {sliding.y, sliding.x}) {
    if (axis.padding <= axis.kernel / 2) continue;
    fail("{}: padding is {}, but needs to be at most half of the kernel's {}", name, axis.padding, axis.kernel);
  }
  Tensor y = empty(sliding.result(sliding.channels), x.options());
  const Tensor chosen = op == WindowOp::max ? empty(y.shape(), {DType::i32, x.device()}) : Tensor();
  sliding.run(op, packed(x), y, chosen);
  return record(name, std::move(y), {x}, [sliding, chosen](const Tensor& dy) {
    const Tensor dx = zeros(sliding.shape, {backend::wide_dtype(dy.dtype()), dy.device()});
    sliding.run(chosen.defined() ? WindowOp::max_grad : WindowOp::mean_grad, dx, packed(dy, dx.dtype()), chosen);
    return std::vector{dx};
  });
}

}  // namespace

Tensor max_pool1d(const Tensor& x, int64_t kernel, const Pool1dOptions& options) {
  return pool("max_pool1d", WindowOp::max, x, 1, kernel, {options.stride, options.padding});
}
Tensor max_pool2d(const Tensor& x, Size2 kernel, const Pool2dOptions& options) {
  return pool("max_pool2d", WindowOp::max, x, 2, kernel, options);
}
Tensor avg_pool1d(const Tensor& x, int64_t kernel, const Pool1dOptions& options) {
  return pool("avg_pool1d", WindowOp::mean, x, 1, kernel, {options.stride, options.padding});
}
Tensor avg_pool2d(const Tensor& x, Size2 kernel, const Pool2dOptions& options) {
  return pool("avg_pool2d", WindowOp::mean, x, 2, kernel, options);
}

}  // namespace norma
