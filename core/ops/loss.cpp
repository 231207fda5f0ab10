#include <algorithm>
#include <norma/create.hpp>
#include <norma/ops.hpp>

#include "core/autograd/tape.hpp"
#include "core/base/trace.hpp"
#include "core/base/warn.hpp"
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
  int64_t ignore_index;
  Tensor counted;

  void run(SoftmaxOp op, const Tensor& out, const Tensor& dy, const Tensor& one = {}) const {
    backend::Softmax job = softmax_job(op, logits.get(), out, dy);
    job.labels = array_of(labels.get());
    job.ignore_index = ignore_index;
    job.counted = array_of(counted).as<double>();
    job.one = array_of(one);
    backend_of(out).softmax(job);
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
  const Classified rows{save(packed(logits)), save(packed(labels)), options.ignore_index,
                        empty({}, {DType::f64, logits.device()})};
  Tensor loss = empty({}, {loss_dtype(logits.dtype()), logits.device()});
  if (labels.numel() > 0) {
    if (is_recorded(logits)) loss.impl().unit_grad = empty({}, loss.options());
    rows.run(SoftmaxOp::cross_entropy, loss, {}, loss.impl().unit_grad);
  } else {
    loss.fill(std::numeric_limits<double>::quiet_NaN());
  }
  return record("cross_entropy", std::move(loss), {logits}, [rows, shape, like = logits.options()](const Tensor& dy) {
    const Tensor dx = empty(shape, like);
    if (dx.numel() > 0) rows.run(SoftmaxOp::cross_entropy_grad, dx, dy);
    return std::vector{dx};
  });
}

Tensor mse_loss(const Tensor& prediction, const Tensor& target) {
  const backend::Trace trace("mse_loss");
  require_floating("mse_loss", "the prediction", prediction);
  require_same_device("mse_loss", "the target", target, prediction);
  const Shape pairs = broadcast_shapes("mse_loss", prediction.shape(), target.shape());
  if (pairs.numel() > std::max(prediction.numel(), target.numel())) {
    warn(
        "mse_loss: the prediction has shape {} and the target {}, so both are repeated to {}; reshape one to the "
        "shape of the other, or expand them if that is meant",
        prediction.shape(), target.shape(), pairs);
  }
  // The square of a difference above 256 overflows f16.
  const DType dtype = promote(prediction.dtype(), target.dtype());
  return mean(pow(prediction.to(backend::wide_dtype(dtype)) - target, 2)).to(loss_dtype(dtype));
}

}  // namespace norma
