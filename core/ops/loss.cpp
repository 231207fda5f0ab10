#include <algorithm>
#include <norma/create.hpp>
#include <norma/ops.hpp>

#include "core/autograd/tape.hpp"
#include "core/base/trace.hpp"
#include "core/ops/autocast.hpp"
#include "core/ops/broadcast.hpp"
#include "core/ops/softmax.hpp"

namespace norma {

using namespace detail;
using backend::SoftmaxOp;

namespace {

/// What both passes of cross_entropy work from.
struct Classified {
  Saved logits, labels;
  CrossEntropyOptions options;
  Tensor statistics, counted;

  void run(SoftmaxOp op, const Tensor& out, const Tensor& dy, const Tensor& one = {}) const {
    backend::Softmax job = softmax_job(op, logits.get(), out, dy, statistics);
    job.labels = array_of(labels.get());
    job.ignore_index = options.ignore_index;
    job.smoothing = options.label_smoothing;
    job.counted = array_of(counted).as<double>();
    job.one = array_of(one);
    backend_of(out).softmax(job);
  }

  Tensor gradient(const BackwardContext& context) const {
    // The logits are often the largest tensor of a step.
    const bool in_place = may_overwrite(context, logits);
    Tensor x = logits.get();
    if (context.is_recorded && x.numel() > 0) return recorded_gradient(x, context.grads[0]);
    Tensor dx = in_place ? std::move(x) : empty(x.shape(), x.options());
    if (dx.numel() > 0) run(SoftmaxOp::cross_entropy_grad, dx, context.grads[0]);
    return dx;
  }

  /// The gradient kernel's formula, as operations that have gradients themselves.
  Tensor recorded_gradient(const Tensor& x, const Tensor& dy) const {
    const DType wide = backend::wide_dtype(x.dtype());
    const Tensor label = labels.get().to(DType::i64).reshape(x.shape().with(-1, 1));
    const Tensor counts = ne(label, static_cast<double>(options.ignore_index));
    const double smoothing = options.label_smoothing;
    const Tensor target = eq(label, arange(x.size(-1), label.options())).to(wide) * (1 - smoothing) +
                          smoothing / static_cast<double>(x.size(-1));
    // An ignored row may hold NaN, and there may be no other.
    const Tensor scale = where(counts, dy.to(wide), 0) / where(counts, counted.to(wide), 1);
    return (softmax(where(counts, x.to(wide), 0)) - target) * scale;
  }
};

}  // namespace

Tensor cross_entropy(const Tensor& logits, const Tensor& labels, const CrossEntropyOptions& options) {
  const backend::Trace trace("cross_entropy");
  require_floating("cross_entropy", "logits", logits);
  require_same_device("cross_entropy", "labels", labels, logits);
  if (is_floating(labels.dtype())) fail("cross_entropy: labels is {}, but needs class indices", labels.dtype());
  const Shape shape = logits.shape();
  if (shape.rank() == 0 || labels.shape() != Shape(shape.begin(), shape.end() - 1)) {
    fail("cross_entropy: logits has shape {} and labels {}, but they need [..., classes] and [...]", shape,
         labels.shape());
  }
  if (!(options.label_smoothing >= 0 && options.label_smoothing <= 1)) {
    fail("cross_entropy: label_smoothing is {}, but needs to be in [0, 1]", options.label_smoothing);
  }
  const Tensor x = logits.contiguous();
  Classified rows{save(x), save(packed(labels)), options, is_recorded(x) ? empty_row_statistics(x) : Tensor(),
                  empty({}, {DType::f64, x.device()})};
  Tensor loss = empty({}, {loss_dtype(x.dtype()), x.device()});
  if (labels.numel() > 0) {
    if (is_recorded(x)) loss.impl().unit_grad = empty({}, loss.options());
    rows.run(SoftmaxOp::cross_entropy, loss, {}, loss.impl().unit_grad);
  } else {
    loss.fill(std::numeric_limits<double>::quiet_NaN());
  }
  note_work(loss.impl(), x, labels, options.ignore_index, options.label_smoothing);
  auto backward = [rows = std::move(rows)](const BackwardContext& context) {
    return std::vector{rows.gradient(context)};
  };
  return record_one("cross_entropy", std::move(loss), {x}, std::move(backward), kTwiceDifferentiable);
}

void detail::check_loss_pair(std::string_view op, const Tensor& prediction, const Tensor& target) {
  require_floating(op, "the prediction", prediction);
  require_same_device(op, "the target", target, prediction);
  const Shape pairs = broadcast_shapes(op, prediction.shape(), target.shape());
  if (pairs.numel() <= std::max(prediction.numel(), target.numel())) return;
  fail(
      "{}: the prediction has shape {} and the target {}, so both are repeated to {}; reshape one to the shape of the "
      "other, or expand them if that is meant",
      op, prediction.shape(), target.shape(), pairs);
}

Tensor mse_loss(const Tensor& prediction, const Tensor& target) {
  const backend::Trace trace("mse_loss");
  check_loss_pair("mse_loss", prediction, target);
  // The square of a difference above 256 overflows f16.
  const DType dtype = promote(prediction.dtype(), target.dtype());
  return mean(pow(prediction.to(backend::wide_dtype(dtype)) - target, 2)).to(loss_dtype(dtype));
}

}  // namespace norma
