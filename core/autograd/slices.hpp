// The gradient of a tensor that was sliced. Each slice's own gradient is one part of it, so where the slices cover the
// tensor, as q, k and v do a packed projection, nothing has to be zeroed or added.
#pragma once

#include "core/tensor/layout.hpp"

namespace norma::detail {

/// The indices [begin, end) of one axis.
struct Slice {
  int axis;
  int64_t begin, end;
};

/// A gradient of which only one slice has been written. All the rest stands for zeros.
class PartialGradient {
 public:
  /// Starts with `part` at `slice`. If that already lies there in a buffer of the whole's size, it is not copied.
  PartialGradient(const Shape& shape, Layout layout, const Slice& slice, const Tensor& part);

  /// Takes another part, unless that is not next to what is written.
  bool extend(const Slice& slice, const Tensor& part);
  /// The gradient, with zeros in the rest.
  Tensor finish() &&;

 private:
  bool is_in_place(const Slice& slice, const Tensor& part) const;
  void own_the_buffer();

  Tensor whole_;
  Slice written_;
};

/// A view that is not recorded.
[[nodiscard]] View slice_view(const Tensor& tensor, const Slice& slice);

}  // namespace norma::detail
