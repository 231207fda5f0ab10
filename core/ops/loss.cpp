#include "core/ops/loss.hpp"

#include <algorithm>

#include "core/autograd/scopes.hpp"
#include "core/ops/compose.hpp"
#include "core/ops/softmax.hpp"
#include "core/tensor/map.hpp"

namespace norma {

using namespace detail;
using backend::SoftmaxOp;

namespace {

/// What both passes of the kernel for class indices work from.
struct Classified {
  Saved logits, labels;
  int64_t ignore_index;
  double smoothing;
  bool is_mean;
  Tensor statistics, counted;

  backend::Softmax job_of(SoftmaxOp op, const Tensor& out, const Tensor& dy, const Tensor& each) const {
    backend::Softmax job = softmax_job(op, logits.get(), out, dy, statistics);
    job.labels = array_of(labels.get());
    job.ignore_index = ignore_index;
    job.smoothing = smoothing;
    job.counted = array_of(counted).as<double>();
    if (!is_mean) job.each = array_of(each);
    return job;
  }

  std::vector<Tensor> operator()(const BackwardContext& context) const {
    // The logits are often the largest tensor of a step.
    const bool in_place = may_overwrite(context, logits);
    Tensor x = logits.get();
    if (context.is_recorded && x.numel() > 0) return {recorded_gradient(x, context.grads[0])};
    const Tensor dx = in_place ? std::move(x) : empty(x.shape(), x.options()), dy = packed(context.grads[0]);
    if (dx.numel() > 0) backend_of(dx).softmax(job_of(SoftmaxOp::cross_entropy_grad, dx, dy, dy));
    ++dx.impl().storage->version;
    return {dx};
  }

  /// The gradient kernel's formula, as operations that have gradients themselves.
  Tensor recorded_gradient(const Tensor& x, const Tensor& dy) const {
    const DType wide = backend::wide_dtype(x.dtype());
    const Tensor label = labels.get().to(DType::i64).reshape(x.shape().with(-1, 1));
    const Tensor counts = ne(label, static_cast<double>(ignore_index));
    const Tensor target = eq(label, arange(x.size(-1), label.options())).to(wide) * (1 - smoothing) +
                          smoothing / static_cast<double>(x.size(-1));
    // An ignored row may hold NaN, and there may be no other.
    Tensor scale = where(counts, is_mean ? dy.to(wide) : dy.reshape(label.shape()), 0);
    if (is_mean) scale = scale / where(counts, counted.to(wide), 1);
    return (softmax(where(counts, x.to(wide), 0)) - target) * scale;
  }
};

/// The mean loss, or else each row's in the wide dtype.
Tensor classify(const Tensor& logits, const Tensor& labels, int64_t ignore_index, double smoothing, bool is_mean) {
  const Tensor x = logits.contiguous();
  Classified rows{save(x),
                  save(packed(labels)),
                  ignore_index,
                  smoothing,
                  is_mean,
                  is_recorded(x) ? empty_row_statistics(x) : Tensor(),
                  empty({}, {DType::f64, x.device()})};
  Tensor mean = empty({}, {loss_dtype(x.dtype()), x.device()});
  Tensor each = is_mean ? Tensor() : empty(labels.shape(), {backend::wide_dtype(x.dtype()), x.device()});
  if (labels.numel() > 0) {
    backend::Softmax job = rows.job_of(SoftmaxOp::cross_entropy, mean, {}, each);
    if (is_mean && is_recorded(x)) job.one = array_of(mean.impl().unit_grad = empty({}, mean.options()));
    backend_of(x).softmax(job);
  } else {
    mean.fill(std::numeric_limits<double>::quiet_NaN());
  }
  Tensor& loss = is_mean ? mean : each;
  note_work(loss.impl(), x, labels, ignore_index, smoothing);
  return record_one("cross_entropy", std::move(loss), {x}, std::move(rows), kTwiceDifferentiable);
}

/// −Σ target · log p. A class that a logit of −∞ rules out adds nothing where its target is 0.
Tensor soft_losses(const Tensor& logits, const Tensor& target) {
  const Tensor log_p = log_softmax(in_wide_dtype(logits));
  return -sum(
      where(ops::logical_and(eq(log_p, -std::numeric_limits<double>::infinity()), eq(target, 0)), 0, log_p) * target,
      -1);
}

/// How much each row with a class index counts.
Tensor label_weights(const Tensor& labels, const CrossEntropyOptions& options, DType wide) {
  const Tensor label = labels.to(DType::i64), counts = ne(label, static_cast<double>(options.ignore_index));
  if (!options.weight.defined()) return counts.to(wide);
  return where(counts, index_select(options.weight.to(wide), 0, where(counts, label, 0)), 0);
}

/// The shape of the difference. Throws unless a loss can compare the two element by element, which it cannot if both
/// have to be repeated.
Shape checked_loss_pair(std::string_view op, const Tensor& prediction, const Tensor& target) {
  require_floating(op, "the prediction", prediction);
  require_same_device(op, "the target", target, prediction);
  const Shape pairs = broadcast_shapes(op, prediction.shape(), target.shape());
  if (pairs.numel() <= std::max(prediction.numel(), target.numel())) return pairs;
  fail(
      "{}: the prediction has shape {} and the target {}, so both are repeated to {}; reshape one to the shape of the "
      "other, or expand them if that is meant",
      op, prediction.shape(), target.shape(), pairs);
}

/// Both passes work from the inputs as they are, so that neither needs a wide copy of them.
Tensor squared_errors(const Tensor& prediction, const Tensor& target, const Shape& shape, DType wide) {
  const Layout layout = layout_for(shape, std::array{&prediction, &target});
  Tensor squares = empty_in(layout, shape, {wide, target.device()});
  map_into(squares.impl(), MapOp::squared_error, wide, {prediction, target});
  const auto backward = [=, saved = std::array{save(prediction), save(target)}](const BackwardContext& context) {
    const auto gradient_of = [&](int input) {
      if (!context.needs(input)) return Tensor();
      const Tensor &dy = context.grads[0], own = saved[input].get(), other = saved[1 - input].get();
      if (context.is_recorded) return sum_to(2 * dy * (own.to(wide) - other), own.shape());
      const Tensor grad = empty_in(layout, shape, {own.shape() == shape ? own.dtype() : wide, dy.device()});
      map_into(grad.impl(), MapOp::squared_error_grad, wide, {dy, own, other});
      return sum_to(grad, own.shape());
    };
    return std::vector{gradient_of(0), gradient_of(1)};
  };
  return record_one("mse_loss", std::move(squares), {prediction, target}, backward, kTwiceDifferentiable);
}

}  // namespace

void detail::check_labels(std::string_view op, const Shape& logits, const Tensor& beside, const Tensor& labels,
                          const CrossEntropyOptions& options) {
  require_same_device(op, "labels", labels, beside);
  const bool are_indices = !is_floating(labels.dtype());
  const Shape rows = logits.rank() == 0 ? Shape() : leading_axes(logits, 1);
  if (logits.rank() == 0 || labels.shape() != (are_indices ? rows : logits)) {
    fail(
        "{}: logits has shape {} and labels {} of {}, but [..., classes] needs class indices [...], or probabilities "
        "of its shape",
        op, logits, labels.shape(), labels.dtype());
  }
  if (!(options.label_smoothing >= 0 && options.label_smoothing <= 1)) {
    fail("{}: label_smoothing is {}, but needs to be in [0, 1]", op, options.label_smoothing);
  }
  const auto check_weight = [&](std::string_view name, const Tensor& weight, const Shape& shape) {
    if (!weight.defined()) return;
    require_same_device(op, name, weight, beside);
    if (weight.shape() != shape)
      fail("{}: {} has shape {}, but logits {} needs {}", op, name, weight.shape(), logits, shape);
  };
  check_weight("the option weight", options.weight, logits[-1]);
  check_weight("row_weight", options.row_weight, rows);
}

Tensor detail::row_losses(const Tensor& logits, const Tensor& labels, const CrossEntropyOptions& options) {
  const DType wide = backend::wide_dtype(logits.dtype());
  const double smoothing = options.label_smoothing, even = smoothing / static_cast<double>(logits.size(-1));
  Tensor losses;
  if (is_floating(labels.dtype())) {
    const Tensor target = smoothing == 0 ? labels.to(wide) : labels.to(wide) * (1 - smoothing) + even;
    losses = soft_losses(logits, options.weight.defined() ? target * options.weight.to(wide) : target);
  } else if (!options.weight.defined()) {
    losses = classify(logits, labels, options.ignore_index, smoothing, false);
  } else {
    losses = classify(logits, labels, options.ignore_index, 0, false) * label_weights(labels, options, wide);
    if (smoothing > 0) {
      const Tensor counts = ne(labels, static_cast<double>(options.ignore_index));
      const Tensor spread = soft_losses(where(ops::unsqueeze(counts, -1), logits, 0), options.weight.to(wide) * even);
      losses = losses * (1 - smoothing) + where(counts, spread, 0);
    }
  }
  return options.row_weight.defined() ? losses * options.row_weight.to(wide) : losses;
}

Tensor detail::reduced(const Tensor& losses, const Tensor& labels, const CrossEntropyOptions& options) {
  if (options.reduction != LossReduction::mean) return options.reduction == LossReduction::sum ? sum(losses) : losses;
  Tensor counts = is_floating(labels.dtype()) ? ones(leading_axes(labels.shape(), 1), losses.options())
                                              : label_weights(labels, options, losses.dtype());
  if (options.row_weight.defined()) counts = counts * options.row_weight.to(losses.dtype());
  // The mean of no rows is NaN, but its gradient is 0.
  const Tensor total = sum(counts), is_empty = eq(total, 0);
  return where(is_empty, std::numeric_limits<double>::quiet_NaN(), sum(losses) / where(is_empty, 1, total));
}

Tensor cross_entropy(const Tensor& logits, const Tensor& labels, const CrossEntropyOptions& options) {
  const backend::Trace trace("cross_entropy");
  require_floating("cross_entropy", "logits", logits);
  check_labels("cross_entropy", logits.shape(), logits, labels, options);
  const bool is_weighted = options.weight.defined() || options.row_weight.defined();
  if (options.reduction == LossReduction::mean && !is_weighted && !is_floating(labels.dtype())) {
    return classify(logits, labels, options.ignore_index, options.label_smoothing, true);
  }
  return reduced(row_losses(logits, labels, options), labels, options).to(loss_dtype(logits.dtype()));
}

Tensor mse_loss(const Tensor& prediction, const Tensor& target) {
  const backend::Trace trace("mse_loss");
  const Shape shape = checked_loss_pair("mse_loss", prediction, target);
  const DType dtype = promote(prediction.dtype(), target.dtype());
  // The square of a difference above 256 overflows f16.
  return mean(squared_errors(prediction, target, shape, backend::wide_dtype(dtype))).to(loss_dtype(dtype));
}

Tensor ops::l1_loss(const Tensor& prediction, const Tensor& target) {
  const backend::Trace trace("l1_loss");
  checked_loss_pair("l1_loss", prediction, target);
  const DType dtype = promote(prediction.dtype(), target.dtype());
  return mean(abs(in_wide_dtype(prediction) - target)).to(loss_dtype(dtype));
}

}  // namespace norma
