// Softmax and the losses.
#include <norma/create.hpp>
#include <norma/ops.hpp>

#include "core/autograd/tape.hpp"
#include "core/ops/broadcast.hpp"

namespace norma {

using namespace detail;
using backend::SoftmaxOp;

namespace {

Tensor run_on_rows(SoftmaxOp op, const Tensor& x, const Tensor& dy = {}, const Tensor& labels = {},
                   int64_t ignore_index = 0) {
  const int64_t rows = x.shape().with(-1, 1).numel();
  Tensor out = op == SoftmaxOp::cross_entropy ? empty({rows, 2}, {backend::wide_dtype(x.dtype()), x.device()})
                                              : empty(x.shape(), x.options());
  if (out.numel() > 0) {
    backend_of(x).softmax(
        {op, rows, x.size(-1), array_of(x), array_of(out), array_of(dy), array_of(labels), ignore_index});
  }
  return out;
}

Tensor along_axis(std::string_view name, SoftmaxOp op, SoftmaxOp grad_op, const Tensor& x, int axis) {
  require_floating(name, "x", x);
  axis = checked_axis(name, axis, x.shape());
  if (axis != x.rank() - 1) return along_axis(name, op, grad_op, x.transpose(axis, -1), -1).transpose(axis, -1);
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

Tensor cross_entropy(const Tensor& logits, const Tensor& labels, const CrossEntropyOptions& options) {
  require_floating("cross_entropy", "logits", logits);
  require_same_device("cross_entropy", "labels", labels, logits);
  if (is_floating(labels.dtype())) fail("cross_entropy: labels is {}, but needs class indices", labels.dtype());
  const Shape shape = logits.shape();
  if (shape.rank() == 0 || labels.shape() != Shape(shape.begin(), shape.end() - 1)) {
    fail("cross_entropy: logits has shape {} and labels {}, but they need [..., classes] and [...]", shape,
         labels.shape());
  }
  const Tensor rows = packed(logits);
  const Tensor classes = packed(labels);
  const Tensor totals = sum(run_on_rows(SoftmaxOp::cross_entropy, rows, {}, classes, options.ignore_index), 0);
  const Tensor counted = totals.slice(0, 1, 2).reshape({});
  const Tensor loss = totals.slice(0, 0, 1).reshape({}) / counted;
  return record("cross_entropy", loss.to(logits.dtype()), {logits},
                [options, counted, rows = save(rows), classes = save(classes)](const Tensor& dy) {
                  return std::vector{run_on_rows(SoftmaxOp::cross_entropy_grad, rows.get(), dy / counted, classes.get(),
                                                 options.ignore_index)};
                });
}

Tensor mse_loss(const Tensor& prediction, const Tensor& target) {
  require_floating("mse_loss", "the prediction", prediction);
  require_same_device("mse_loss", "the target", target, prediction);
  broadcast_shapes("mse_loss", prediction.shape(), target.shape());
  // The square of a difference above 256 overflows f16.
  const DType dtype = promote(prediction.dtype(), target.dtype());
  return mean(pow(prediction.to(backend::wide_dtype(dtype)) - target, 2)).to(dtype);
}

}  // namespace norma
