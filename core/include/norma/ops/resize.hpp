// Padding and interpolation. Both are differentiable, and give a channels-last result for a channels-last input.
#pragma once

#include <cstdint>
#include <norma/export.hpp>
#include <norma/tensor.hpp>
#include <optional>
#include <vector>

namespace norma::ops {

/// What `pad` adds.
enum class PadMode {
  constant,  ///< Copies of one value.
  reflect,   ///< The mirror image of the elements next to the edge, without the edge itself.
};

/// Pads the last axes of x, which has any dtype. `padding` has a pair for each, from the last axis backwards, as in
/// `{left, right, top, bottom}`. A negative number removes elements. A reflection must be shorter than its axis, and
/// takes no `value`.
[[nodiscard]] NORMA_API Tensor pad(const Tensor& x, const std::vector<std::int64_t>& padding,
                                   PadMode mode = PadMode::constant, double value = 0);

/// How `interpolate` finds a value between the elements.
enum class InterpolateMode {
  nearest,  ///< Output i is input ⌊i / scale⌋, as in PyTorch's "nearest". It takes any dtype.
  linear,   ///< Linear along each axis, which is PyTorch's "linear", "bilinear" or "trilinear".
  cubic,    ///< Cubic along each axis, which is PyTorch's "bicubic". It may overshoot the input's range.
};

/// The options of `interpolate`, which needs either `size` or `scale_factor`.
struct InterpolateOptions {
  std::vector<std::int64_t> size = {};      ///< The new size of each axis after the channels, or one for all of them.
  std::optional<double> scale_factor = {};  ///< Multiplies the size of each of those axes, which is then rounded down.
  InterpolateMode mode = InterpolateMode::nearest;  ///< How the values are found.
  /// Not for `nearest`: the centres of the first and last elements stay in place, and not their outer edges.
  bool align_corners = false;
};

/// Resamples x [batch, channels, ...] along each axis after the channels, up or down and with no antialiasing.
[[nodiscard]] NORMA_API Tensor interpolate(const Tensor& x, const InterpolateOptions& options);

}  // namespace norma::ops
