// The gradient of a tensor that was sliced. Each slice's own gradient is one part of it, so where the slices cover the
// tensor, as q, k and v do a packed projection, nothing has to be zeroed or added.
#pragma once

#include <vector>

#include "core/tensor/layout.hpp"

namespace norma::detail {

/// Every `step`-th of the indices [begin, end) of one axis.
struct Slice {
  int axis;
  int64_t begin, end, step = 1;
};

/// Whether a backward function can write its gradient to this view.
using Suits = bool (*)(const Tensor& place);

/// A gradient of which only one slice has been written. All the rest stands for zeros.
class PartialGradient {
 public:
  /// Starts with `part` at `slice`. If that already lies there in a buffer of the whole's size, it is not copied.
  PartialGradient(const Shape& shape, Layout layout, const Slice& slice, const Tensor& part);
  /// Starts with a row-major buffer and nothing written, so that `next` can be claimed.
  PartialGradient(const Shape& shape, const TensorOptions& options, const Slice& next);

  /// Takes another part, unless that is not next to what is written.
  bool extend(const Slice& slice, const Tensor& part);
  /// The place of another part, which the caller has to fill. It is undefined unless that is next to what is written
  /// and `suits` the caller.
  Tensor claim(const Slice& slice, Suits suits);
  /// The gradient, with zeros in the rest.
  Tensor finish() &&;

 private:
  bool is_in_place(const Slice& slice, const Tensor& part) const;
  bool adjoins(const Slice& slice) const;
  void own_the_buffer();
  void grow_by(const Slice& slice);

  Tensor whole_;
  Slice written_;
  bool owns_buffer_ = false;  // which it then shares with claimed places alone
};

/// Gradients of slices of one tensor, each with its slice.
struct SliceGradients {
  std::vector<Slice> slices;
  std::vector<Tensor> parts;
};
/// The gradient of the whole tensor, as one recorded operation. Several 16-bit parts give an f32 sum.
[[nodiscard]] Tensor joined(const Shape& shape, Layout layout, const SliceGradients& gradients);

/// A view that is not recorded.
[[nodiscard]] View slice_view(const Tensor& tensor, const Slice& slice);

}  // namespace norma::detail
