// Bounds, logic, activations and losses.
#include <cmath>

#include "core/autograd/scopes.hpp"
#include "core/ops/compose.hpp"

namespace norma::ops {

using namespace detail;

namespace {

Shape shape_of_pair(std::string_view op, const Tensor& a, const Tensor& b) {
  require_defined(op, "an input", a);
  require_same_device(op, "the second input", b, a);
  return broadcast_shapes(op, a.shape(), b.shape());
}

Tensor as_boolean(const Tensor& x) { return x.dtype() == DType::boolean ? x : ne(x, 0); }

/// `loses(a, b)` is true where b is chosen over a.
Tensor extreme_of_pair(std::string_view op, Tensor (*loses)(const Tensor&, const Tensor&), const Tensor& a,
                       const Tensor& b) {
  const backend::Trace trace(op);
  shape_of_pair(op, a, b);
  Tensor y;
  {
    const NoGrad constant;
    y = where(is_floating(b.dtype()) ? loses(a, b) + ne(b, b) : loses(a, b), b, a);
  }
  if (!is_recorded(a, b)) return y;
  const auto backward = [loses, saved_a = save(a), saved_b = save(b)](const Tensor& dy) {
    const Tensor a = saved_a.get(), b = saved_b.get();
    const Tensor share = where(eq(a, b), dy / 2, dy);
    return std::vector{sum_to(masked_fill(share, loses(a, b), 0), a.shape()),
                       sum_to(masked_fill(share, loses(b, a), 0), b.shape())};
  };
  return record(op, std::move(y), {a, b}, backward, kTwiceDifferentiable);
}

/// log(1 + exp(−|x|)), which is softplus(x) − relu(x). The second term makes up for the rounding of 1 + small.
Tensor softplus_excess(const Tensor& x) {
  const Tensor small = exp(-abs(x)), rounded = 1 + small;
  return log(rounded) + (small - (rounded - 1)) / rounded;
}

}  // namespace

Tensor clamp(const Tensor& x, std::optional<double> low, std::optional<double> high) {
  const backend::Trace trace("clamp");
  require_defined("clamp", "x", x);
  if (!low && !high) fail("clamp: got no bound, but needs a low one, a high one or both");
  const auto is_whole = [](double bound) { return std::isfinite(bound) && std::trunc(bound) == bound; };
  const bool keeps = is_floating(x.dtype()) || (is_whole(low.value_or(0)) && is_whole(high.value_or(0)));
  Tensor y = x.to(keeps ? (x.dtype() == DType::boolean ? DType::i64 : x.dtype()) : DType::f32);
  // `where` replaces a NaN with the bound, and stops its gradient. The last step puts the NaN back.
  if (low) y = where(y >= *low, y, full({}, *low, y.options()));
  if (high) y = where(y <= *high, y, full({}, *high, y.options()));
  if (!is_floating(y.dtype())) return y;
  constexpr double kNan = std::numeric_limits<double>::quiet_NaN();
  return where(eq(x, x), std::isnan(low.value_or(0)) ? y + kNan : y, kNan);
}

Tensor minimum(const Tensor& a, const Tensor& b) { return extreme_of_pair("minimum", norma::operator>, a, b); }
Tensor maximum(const Tensor& a, const Tensor& b) { return extreme_of_pair("maximum", norma::operator<, a, b); }

Tensor logical_and(const Tensor& a, const Tensor& b) {
  shape_of_pair("logical_and", a, b);
  return as_boolean(a) * as_boolean(b);
}

Tensor logical_or(const Tensor& a, const Tensor& b) {
  shape_of_pair("logical_or", a, b);
  return as_boolean(a) + as_boolean(b);
}

Tensor logical_not(const Tensor& x) {
  require_defined("logical_not", "x", x);
  return eq(x, 0);
}

Tensor masked_fill(const Tensor& x, const Tensor& mask, double value) {
  const backend::Trace trace("masked_fill");
  shape_of_pair("masked_fill", x, mask);
  if (mask.dtype() != DType::boolean) fail("masked_fill: the mask is {}, but needs boolean", mask.dtype());
  return where(mask, full({}, value, x.options()), x);
}

Tensor leaky_relu(const Tensor& x, double slope) {
  const backend::Trace trace("leaky_relu");
  require_floating("leaky_relu", "x", x);
  return where(x > 0, x, x * slope);
}

// The slopes of relu and abs at 0 do not add up to sigmoid's, so this function and the next give their own gradients.
Tensor softplus(const Tensor& x) {
  const backend::Trace trace("softplus");
  require_floating("softplus", "x", x);
  constexpr double kThreshold = 20;
  const Tensor wide = in_wide_dtype(x.detach());
  const Tensor y = where(wide > kThreshold, wide, relu(wide) + softplus_excess(wide)).to(x.dtype());
  return record_unary("softplus", y, x, [saved = save(x)](const Tensor& dy) {
    const Tensor x = in_wide_dtype(saved.get());
    return where(x > kThreshold, dy, dy * sigmoid(x));
  });
}

Tensor binary_cross_entropy_with_logits(const Tensor& logits, const Tensor& targets) {
  constexpr std::string_view kName = "binary_cross_entropy_with_logits";
  const backend::Trace trace(kName);
  require_floating(kName, "logits", logits);
  require_same_device(kName, "targets", targets, logits);
  if (logits.shape() != targets.shape()) {
    fail("{}: logits has shape {} and targets {}, but they need the same", kName, logits.shape(), targets.shape());
  }
  const DType dtype = promote(logits.dtype(), targets.dtype()), wide = backend::wide_dtype(dtype);
  const Tensor z = logits.detach().to(wide), t = targets.detach().to(wide);
  const auto backward = [wide, saved_z = save(logits), saved_t = save(targets)](const BackwardContext& context) {
    const Tensor &dy = context.grads[0], z = saved_z.get().to(wide);
    return std::vector{dy * (sigmoid(z) - saved_t.get()), context.needs(1) ? -dy * z : Tensor()};
  };
  const Tensor losses =
      record_one(kName, (1 - t) * z + relu(-z) + softplus_excess(z), {logits, targets}, backward, kTwiceDifferentiable);
  return mean(losses).to(loss_dtype(dtype));
}

}  // namespace norma::ops
