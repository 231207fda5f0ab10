// Functions that make tensors, and sampling. Nothing here waits for a GPU or copies to it.
#include <bit>
#include <cmath>
#include <norma/ops/create.hpp>
#include <norma/ops/reductions.hpp>

#include "core/ops/compose.hpp"

namespace norma::ops {

using namespace detail;

namespace {

void require_distributions(const Tensor& weights) {
  // The roots add up to NaN, infinity or zero in just the bad rows, and none of those divided by itself is 1.
  const Tensor total = sum(sqrt(in_wide_dtype(weights)), -1);
  const Tensor is_bad = ne(total / total, 1);  // NOLINT(misc-redundant-expression)
  if (weights.device().is_cuda()) {
    // A bad row reads past the end of a table, which the next wait for the device reports.
    (void)index_select(empty(1, is_bad.options()), 0, is_bad.to(DType::u8));
  } else if (sum(is_bad).item<int64_t>() > 0) {
    fail("multinomial: row {} has a negative, infinite or NaN weight, or only zeros, but needs a distribution",
         argmax(is_bad.reshape(-1), 0).item<int64_t>());
  }
}

/// A binary search for uniform numbers in each row's cumulative sums.
Tensor draw_with_replacement(const Tensor& weights, int64_t samples) {
  const int64_t last = weights.size(-1) - 1;
  const Tensor sums = cumsum(weights.to(DType::f64), -1);
  const Tensor targets = rand(weights.shape().with(-1, samples), sums.options()) * sums.slice(-1, last, last + 1);
  Tensor found = zeros(targets.shape(), {DType::i64, weights.device()});
  for (std::uint64_t step = std::bit_floor(static_cast<std::uint64_t>(last)); step > 0; step /= 2) {
    const Tensor further = clamp(found + static_cast<double>(step), {}, static_cast<double>(last));
    found = where(gather(sums, -1, further - 1) <= targets, further, found);
  }
  return found;
}

}  // namespace

Tensor zeros_like(const Tensor& x) {
  require_defined("zeros_like", "x", x);
  Tensor result = empty_in(layout_of(x), x.shape(), x.options());
  result.fill(0);
  return result;
}

Tensor randn_like(const Tensor& x) {
  require_floating("randn_like", "x", x);
  return packed_in(layout_of(x), randn(x.shape(), x.options()), x.dtype());
}

Tensor linspace(double start, double end, int64_t steps, const TensorOptions& options) {
  const backend::Trace trace("linspace");
  if (steps < 0) fail("linspace: got {} steps, but needs 0 or more", steps);
  if (steps <= 1) return full(steps, start, options);
  if (!is_floating(options.dtype)) start = std::trunc(start), end = std::trunc(end);
  const auto last = static_cast<double>(steps - 1);
  const double step = (end - start) / last;
  // Each half counts from its own end, so that both ends are exact.
  const Tensor index = arange(steps, {DType::f64, options.device});
  return where(index < last / 2, start + index * step, end - (last - index) * step).to(options.dtype);
}

Tensor randint(int64_t low, int64_t high, const Shape& shape, Device device) {
  const backend::Trace trace("randint");
  constexpr int64_t kExact = int64_t{1} << 53;
  if (low >= high || low < -kExact || high > kExact || high - low > kExact) {
    fail("randint: got the range [{}, {}), but needs from 1 to 2^53 values, between -2^53 and 2^53", low, high);
  }
  return (rand(shape, {DType::f64, device}) * static_cast<double>(high - low)).to(DType::i64) +
         static_cast<double>(low);
}

Tensor randint(int64_t high, const Shape& shape, Device device) { return randint(0, high, shape, device); }

Tensor multinomial(const Tensor& weights, int64_t samples, bool replacement) {
  const backend::Trace trace("multinomial");
  require_floating("multinomial", "weights", weights);
  if (weights.rank() < 1 || weights.rank() > 2 || weights.size(-1) == 0) {
    fail("multinomial: weights has shape {}, but needs [classes] or [rows, classes], with a class", weights.shape());
  }
  if (samples < 1 || (!replacement && samples > weights.size(-1))) {
    fail("multinomial: got {} samples, but needs 1 or more, and without replacement at most the {} classes", samples,
         weights.size(-1));
  }
  const NoGrad constant;
  require_distributions(weights);
  if (replacement && samples > 1) return draw_with_replacement(weights, samples);
  // Each class arrives after an exponential time whose rate is its weight, and the first to arrive are drawn. In f32, a
  // uniform number would be 0 too often, and its class would then tie with those of weight zero.
  const Tensor speeds = weights / -log(rand(weights.shape(), {DType::f64, weights.device()}));
  return samples == 1 ? unsqueeze(argmax(speeds, -1), -1) : topk(speeds, samples).indices;
}

}  // namespace norma::ops
