// Padding and interpolation, one axis at a time. The indices are computed on the device, so both work in a Graph.
#include <algorithm>
#include <cmath>
#include <norma/ops/resize.hpp>

#include "core/ops/compose.hpp"

namespace norma::ops {

using namespace detail;

namespace {

/// Far above any size that fits in memory, and low enough that sums of sizes are exact in f64.
constexpr int64_t kLargestResize = int64_t{1} << 50;

int padded_axis(const Tensor& x, std::size_t position) { return x.rank() - 1 - static_cast<int>(position / 2); }

/// The gradient of a padding is the opposite padding with zeros.
Tensor pad_with_constant(const Tensor& x, std::vector<int64_t> padding, double value) {
  Shape shape = x.shape();
  for (std::size_t i = 0; i < padding.size(); ++i) {
    shape = shape.with(padded_axis(x, i), shape[padded_axis(x, i)] + padding[i]);
  }
  Tensor y = empty_in(layout_of(x), shape, x.options());
  {
    const NoGrad constant;
    Tensor from = x, to = y;
    for (std::size_t i = 0; i < padding.size(); ++i) {
      const int axis = padded_axis(x, i);
      // Take the margin off the result and fill it, or take it off x.
      Tensor& larger = padding[i] > 0 ? to : from;
      const int64_t margin = std::abs(padding[i]), rest = larger.size(axis) - margin;
      const bool is_before = i % 2 == 0;
      if (padding[i] > 0) to.slice(axis, is_before ? 0 : rest, is_before ? margin : rest + margin).fill(value);
      larger = larger.slice(axis, is_before ? margin : 0, is_before ? margin + rest : rest);
    }
    to.copy_from(from);
  }
  for (int64_t& margin : padding) margin = -margin;
  return record_unary("pad", std::move(y), x,
                      [padding](const Tensor& dy) { return pad_with_constant(dy, padding, 0); });
}

Tensor pad_by_reflection(Tensor x, const std::vector<int64_t>& padding) {
  for (std::size_t i = 0; i < padding.size(); i += 2) {
    const int axis = padded_axis(x, i);
    const auto last = static_cast<double>(x.size(axis) - 1);
    const Tensor places = index_range(padding[i] + x.size(axis) + padding[i + 1], x) - static_cast<double>(padding[i]);
    x = index_select_in_layout(x, axis, last - abs(last - abs(places)));
  }
  return x;
}

/// The places of the new elements are computed in the precision that PyTorch uses, so that they round the same way.
Tensor resample_axis(const Tensor& x, int axis, int64_t size, const InterpolateOptions& options) {
  const auto from = static_cast<double>(x.size(axis)), to = static_cast<double>(size);
  const auto at = [&](const Tensor& indices) { return index_select_in_layout(x, axis, clamp(indices, 0, from - 1)); };
  const double step = options.scale_factor ? 1 / *options.scale_factor : from / to;
  if (options.mode == InterpolateMode::nearest) {
    const DType dtype = std::max(from, to) <= 0x1p24 ? DType::f32 : DType::f64;
    return at((arange(size, {dtype, x.device()}) * step).to(DType::i64));
  }
  const Tensor counted = arange(size, x.options());
  const Tensor places =
      options.align_corners ? counted * (size > 1 ? (from - 1) / (to - 1) : 0) : (counted + 0.5) * step - 0.5;
  if (options.mode == InterpolateMode::linear) {
    const Tensor before = relu(places).to(DType::i64), weight = lying_along(relu(places) - before, axis, x.rank());
    return at(before) * (1 - weight) + at(before + 1) * weight;
  }
  // Keys' cubic convolution, at distances up to 1 and from 1 to 2.
  constexpr double kSlope = -0.75;
  const auto near = [](const Tensor& d) { return ((kSlope + 2) * d - (kSlope + 3)) * d * d + 1; };
  const auto far = [](const Tensor& d) { return ((kSlope * d - 5 * kSlope) * d + 8 * kSlope) * d - 4 * kSlope; };
  const Tensor before = where(places < 0, -1, places.to(DType::i64)), t = lying_along(places - before, axis, x.rank());
  return at(before - 1) * far(t + 1) + at(before) * near(t) + at(before + 1) * near(1 - t) +
         at(before + 2) * far(2 - t);
}

int64_t interpolated_size(const Tensor& x, int axis, const InterpolateOptions& options) {
  const double size = options.scale_factor ? std::floor(static_cast<double>(x.size(axis)) * *options.scale_factor)
                                           : static_cast<double>(options.size[options.size.size() == 1 ? 0 : axis - 2]);
  if (x.size(axis) == 0 || std::isnan(size) || size < 1 || size > kLargestResize) {
    fail("interpolate: axis {} of shape {} would get size {}, but needs from 1 to 2^50 before and after", axis,
         x.shape(), size);
  }
  return static_cast<int64_t>(size);
}

}  // namespace

Tensor pad(const Tensor& x, const std::vector<int64_t>& padding, PadMode mode, double value) {
  const backend::Trace trace("pad");
  require_defined("pad", "x", x);
  if (padding.size() % 2 != 0 || std::ssize(padding) / 2 > x.rank()) {
    fail("pad: got [{}], but shape {} needs at most {} pairs", fmt::join(padding, ", "), x.shape(), x.rank());
  }
  const bool reflects = mode == PadMode::reflect;
  if (reflects && value != 0) fail("pad: got the value {}, but a reflection needs none", value);
  for (std::size_t i = 0; i < padding.size(); i += 2) {
    const int axis = padded_axis(x, i);
    const int64_t length = x.size(axis), most = reflects ? length - 1 : kLargestResize;
    const auto [low, high] = std::minmax(padding[i], padding[i + 1]);
    if (low < -length || high > most || length + low + std::min<int64_t>(high, 0) < 0) {
      fail("pad: got {} and {} for axis {} of shape {}, but needs to add at most {} on a side, and remove at most {}",
           padding[i], padding[i + 1], axis, x.shape(), most, length);
    }
  }
  return reflects && !padding.empty() ? pad_by_reflection(x, padding) : pad_with_constant(x, padding, value);
}

Tensor interpolate(const Tensor& x, const InterpolateOptions& options) {
  const backend::Trace trace("interpolate");
  const bool blends = options.mode != InterpolateMode::nearest;
  (blends ? require_floating : require_defined)("interpolate", "x", x);
  if (x.rank() < 3)
    fail("interpolate: x has shape {}, but needs [batch, channels] and at least one more axis", x.shape());
  if (options.size.empty() != options.scale_factor.has_value()) {
    fail("interpolate: got {} of size and scale_factor, but needs one", options.size.empty() ? "neither" : "both");
  }
  if (options.size.size() > 1 && std::ssize(options.size) != x.rank() - 2) {
    fail("interpolate: got size [{}], but shape {} needs one number, or one for each axis after the channels",
         fmt::join(options.size, ", "), x.shape());
  }
  if (options.align_corners && !blends)
    fail("interpolate: got align_corners, which needs the linear or the cubic mode");
  Tensor y = blends ? in_wide_dtype(x) : x;
  bool is_resampled = false;
  // The last axis is the slowest to index, so it goes first, before up-sampling has made the tensor larger.
  for (int axis = x.rank() - 1; axis >= 2; --axis) {
    const int64_t size = interpolated_size(x, axis, options);
    // As in PyTorch, only the cubic mode applies a factor that is too close to 1 to change the size.
    const bool shifts = options.mode == InterpolateMode::cubic && options.scale_factor.value_or(1) != 1;
    if (size != x.size(axis) || shifts) y = resample_axis(y, axis, size, options), is_resampled = true;
  }
  y = is_resampled ? y.to(x.dtype()) : x.clone();
  return layout_of(x) == Layout::channels_last ? y.channels_last() : y;
}

}  // namespace norma::ops
