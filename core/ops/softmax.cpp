#include "core/ops/softmax.hpp"

#include <norma/create.hpp>
#include <norma/ops.hpp>

#include "core/autograd/tape.hpp"
#include "core/base/trace.hpp"

namespace norma {

using namespace detail;
using backend::SoftmaxOp;

namespace {

Tensor run_on_rows(SoftmaxOp op, const Tensor& x, const Tensor& statistics, const Tensor& dy = {}) {
  Tensor out = empty(x.shape(), x.options());
  if (out.numel() > 0) backend_of(x).softmax(softmax_job(op, packed(x), out, packed(dy), statistics));
  note_work(out.impl(), op, x, dy);
  return out;
}

/// The gradient kernels' formulas, as operations that have gradients themselves.
Tensor recorded_softmax_gradient(SoftmaxOp grad_op, const Tensor& x, const Tensor& dy) {
  const DType wide = backend::wide_dtype(x.dtype());
  const Tensor p = softmax(x.to(wide)), g = dy.to(wide);
  return grad_op == SoftmaxOp::softmax_grad ? p * (g - sum(g * p, -1, true)) : g - p * sum(g, -1, true);
}

Tensor along_axis(std::string_view name, SoftmaxOp op, SoftmaxOp grad_op, const Tensor& x, int axis) {
  require_floating(name, "x", x);
  axis = checked_axis(name, axis, x.shape());
  if (axis != x.rank() - 1) return along_axis(name, op, grad_op, x.transpose(axis, -1), -1).transpose(axis, -1);
  const backend::Trace trace(name);
  if (!is_recorded(x)) return run_on_rows(op, x, {});
  const Tensor rows = x.contiguous(), statistics = empty_row_statistics(x);
  const auto backward = [grad_op, statistics, rows = save(rows)](const BackwardContext& context) {
    const Tensor& dy = context.grads[0];
    return std::vector{context.is_recorded ? recorded_softmax_gradient(grad_op, rows.get(), dy)
                                           : run_on_rows(grad_op, rows.get(), statistics, dy)};
  };
  return record_one(name, run_on_rows(op, rows, statistics), {rows}, backward, kTwiceDifferentiable);
}

}  // namespace

Tensor softmax(const Tensor& x, int axis) {
  return along_axis("softmax", SoftmaxOp::softmax, SoftmaxOp::softmax_grad, x, axis);
}

Tensor log_softmax(const Tensor& x, int axis) {
  return along_axis("log_softmax", SoftmaxOp::log_softmax, SoftmaxOp::log_softmax_grad, x, axis);
}

}  // namespace norma
