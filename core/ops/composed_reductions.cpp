// min, var, vector_norm and logsumexp, which are made of sum and max.
#include <cfloat>
#include <cmath>
#include <norma/ops/reductions.hpp>

#include "core/ops/compose.hpp"

namespace norma::ops {

using namespace detail;

namespace {

/// Reverses the order of the values, and is its own inverse. The lowest integer has no negative.
Tensor in_opposite_order(const Tensor& x) {
  if (is_floating(x.dtype())) return -x;
  return x.dtype() == DType::boolean ? logical_not(x) : (x.dtype() == DType::u8 ? 255 - x : -1 - x).to(x.dtype());
}

}  // namespace

Tensor min(const Tensor& x) { return min(x, all_axes(x)); }

Tensor min(const Tensor& x, const Axes& axes, bool keepdim) {
  const backend::Trace trace("min");
  const Reduction over = named_axes("min", x, axes);
  if (over.length == 0) fail("min: got shape {}, but needs an element on each reduced axis", x.shape());
  return in_opposite_order(max(in_opposite_order(x), over.axes, keepdim));
}

Tensor var(const Tensor& x) { return var(x, all_axes(x)); }

Tensor var(const Tensor& x, const Axes& axes, double correction, bool keepdim) {
  const backend::Trace trace("var");
  require_floating("var", "x", x);
  const Reduction over = named_axes("var", x, axes);
  // The second mean is the rounding error of the first, which matters if the mean is far larger than the deviations.
  const Tensor wide = in_wide_dtype(x), shifted = wide - mean(wide.detach(), over.axes, true);
  const Tensor squares = sum(pow(shifted - mean(shifted, over.axes, true), 2), over.axes, keepdim);
  return (squares / std::max(static_cast<double>(over.length) - correction, 0.0)).to(x.dtype());
}

Tensor vector_norm(const Tensor& x) { return vector_norm(x, all_axes(x)); }

Tensor vector_norm(const Tensor& x, const Axes& axes, bool keepdim) {
  const backend::Trace trace("vector_norm");
  require_floating("vector_norm", "x", x);
  const Reduction over = named_axes("vector_norm", x, axes);
  if (over.length == 0) return sum(x, over.axes, keepdim);
  // Any scale gives the same result, so it needs no gradient.
  const Tensor wide = in_wide_dtype(x), largest = max(abs(wide.detach()), over.axes, true);
  const Tensor scale = where(logical_and(largest > 0, largest < INFINITY), largest, 1);
  const Tensor squares = sum(pow(wide / scale, 2), over.axes, keepdim), is_zero = eq(squares, 0);
  // The root's slope at 0 is infinite, so it must not see one.
  return (where(is_zero, 0, sqrt(where(is_zero, 1, squares))) * scale.reshape(squares.shape())).to(x.dtype());
}

Tensor logsumexp(const Tensor& x, const Axes& axes, bool keepdim) {
  const backend::Trace trace("logsumexp");
  const Reduction over = named_axes("logsumexp", x, axes);
  const DType dtype = is_floating(x.dtype()) ? x.dtype() : DType::f32;
  const Tensor wide = x.to(backend::wide_dtype(dtype));
  if (over.length == 0) return log(sum(wide, over.axes, keepdim)).to(dtype);
  // Any shift gives the same result, so it needs no gradient. An infinite one would give NaN.
  const double finite = dtype == DType::f64 ? DBL_MAX : FLT_MAX;
  const Tensor shift = clamp(max(wide.detach(), over.axes, true), -finite, finite);
  const Tensor total = sum(exp(wide - shift), over.axes, keepdim);
  return (log(total) + shift.reshape(total.shape())).to(dtype);
}

}  // namespace norma::ops
