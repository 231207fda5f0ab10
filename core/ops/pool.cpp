#include "core/autograd/tape.hpp"
#include "core/base/trace.hpp"
#include "core/ops/sliding.hpp"

namespace norma {

using namespace detail;
using backend::WindowOp;

namespace {

/// Once the taps are chosen, pooling is linear, and each direction is the other's gradient.
WindowOp gradient_of_pooling(WindowOp op) {
  if (op == WindowOp::mean || op == WindowOp::mean_grad)
    return op == WindowOp::mean ? WindowOp::mean_grad : WindowOp::mean;
  return op == WindowOp::max_grad ? WindowOp::take : WindowOp::max_grad;
}

Tensor pooling_pass(std::string_view name, WindowOp op, const Sliding& sliding, const Tensor& x, const Tensor& chosen) {
  const bool is_backward = op == WindowOp::max_grad || op == WindowOp::mean_grad;
  const Tensor in = packed_in(sliding.layout, x, x.dtype());
  Tensor out =
      empty_in(sliding.layout, is_backward ? sliding.shape : sliding.result_shape(sliding.channels), x.options());
  sliding.run(op, is_backward ? out : in, is_backward ? in : out, chosen);
  note_work(out.impl(), op, x, sliding.y, sliding.x);
  return record_unary(name, std::move(out), x, [=](const Tensor& dy) {
    return pooling_pass(name, gradient_of_pooling(op), sliding, dy, chosen);
  });
}

Tensor pool(std::string_view name, WindowOp op, const Tensor& x, int axes, Size2 kernel, const Pool2dOptions& options) {
  const backend::Trace trace(name);
  const Sliding sliding(name, x, axes, kernel, {options.stride.value_or(kernel), options.padding});
  for (const backend::WindowAxis& axis : {sliding.y, sliding.x}) {
    if (axis.padding <= axis.kernel / 2) continue;
    fail("{}: padding is {}, but needs to be at most half of the kernel's {}", name, axis.padding, axis.kernel);
  }
  const Shape shape = sliding.result_shape(sliding.channels);
  const Tensor chosen = op == WindowOp::max ? empty_in(sliding.layout, shape, {DType::i32, x.device()}) : Tensor();
  return pooling_pass(name, op, sliding, x, chosen);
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
