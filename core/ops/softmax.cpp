#include "core/ops/softmax.hpp"

#include <norma/create.hpp>
#include <norma/ops.hpp>

#include "core/autograd/tape.hpp"
#include "core/base/trace.hpp"

namespace norma {

using namespace detail;
using backend::SoftmaxOp;

namespace {

Tensor run_on_rows(SoftmaxOp op, const Tensor& x, const Tensor& dy = {}) {
  Tensor out = empty(x.shape(), x.options());
  if (out.numel() > 0) backend_of(x).softmax(softmax_job(op, x, out, dy));
  return out;
}

Tensor along_axis(std::string_view name, SoftmaxOp op, SoftmaxOp grad_op, const Tensor& x, int axis) {
  require_floating(name, "x", x);
  axis = checked_axis(name, axis, x.shape());
  if (axis != x.rank() - 1) return along_axis(name, op, grad_op, x.transpose(axis, -1), -1).transpose(axis, -1);
  const backend::Trace trace(name);
  const Tensor rows = packed(x);
  return record(name, run_on_rows(op, rows), {x}, [grad_op, rows = save(rows)](const Tensor& dy) {
    return std::vector{run_on_rows(grad_op, rows.get(), packed(dy))};
  });
}

}  // namespace

Tensor softmax(const Tensor& x, int axis) {
  return along_axis("softmax", SoftmaxOp::softmax, SoftmaxOp::softmax_grad, x, axis);
}

Tensor log_softmax(const Tensor& x, int axis) {
  return along_axis("log_softmax", SoftmaxOp::log_softmax, SoftmaxOp::log_softmax_grad, x, axis);
}

}  // namespace norma
