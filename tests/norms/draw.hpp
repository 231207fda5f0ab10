// The property tests' seeded choices.
#pragma once

#include <random>

#include "tests/support/test.hpp"

namespace checks {

class Draw {
 public:
  int below(int count) { return static_cast<int>(random_() % count); }
  bool one_in(int count) { return below(count) == 0; }
  /// At most 2^(bits - 1), and half of the time a power of two.
  int size(int bits) { return one_in(2) ? 1 << below(bits) : 1 + below(1 << below(bits)); }
  DType dtype() { return kFloats[below(4)]; }

  NormCase any_case() {
    NormCase c{.kind = Kind(below(6)), .dtype = dtype()};
    const int rank = 2 + below(3);
    const int long_axis = below(rank);
    for (int axis = 0; axis < rank; ++axis) c.shape.push_back(1 + below(axis == long_axis ? 4 << below(10) : 6));
    const bool rows = c.kind == Kind::layer || c.kind == Kind::rms;
    c.arg = rows ? 1 + below(rank) : below(2 * rank) - rank;
    c.spread = std::pow(10, c.dtype == DType::f16 ? below(3) - 2 : below(9) - 4);
    c.mean = c.spread * std::array{0, 0, 100, -10000}[below(4)];
    c.frozen = one_in(3) ? below(16) : 0;
    if (one_in(3)) c.parameter_dtype = dtype();
    if (c.kind == Kind::weight) return c;
    if (one_in(4)) c.eps = 1e-3;
    c.weight = !one_in(4);
    c.bias = !one_in(4);
    if (c.kind == Kind::group) return with_groups(c);
    if (one_in(4)) c.out_dtype = dtype();
    if (rows) {
      c.weight_offset = one_in(4) ? 1 : 0;
      c.memory_efficient = one_in(4);
      if (one_in(3)) c.residual = std::abs(c.mean) > 1e4 || c.spread > 1e3 ? c.dtype : dtype();
    }
    return c;
  }

  /// The same values, with other strides or at an odd address.
  Tensor scattered(const Tensor& tensor) {
    if (tensor.rank() == 0) return tensor;
    const int axis = below(tensor.rank());
    Tensor result;
    if (const int style = below(3); style == 0) {
      result = empty(tensor.numel() + 1, tensor.options()).slice(0, 1, tensor.numel() + 1).reshape(tensor.shape());
    } else if (style == 1) {
      result = empty(tensor.transpose(axis, -1).shape(), tensor.options()).transpose(axis, -1);
    } else {
      result = empty(tensor.shape().with(axis, 2 * tensor.size(axis)), tensor.options()).slice(axis, 1, INT64_MAX, 2);
    }
    result.copy_from(tensor);
    return result;
  }

  /// The same values in a part of a larger tensor, as of a packed projection, whose rows start at whole packs.
  Tensor with_strided_rows(const Tensor& tensor) {
    const int last = tensor.rank() - 1, axis = below(tensor.rank()), other = last > 0 ? below(last) : 0;
    const int64_t margin = axis == last ? 8 : 1, size = tensor.size(axis);
    const Shape larger = tensor.shape().with(axis, size + 2 * margin);
    const Tensor whole = empty(larger.with(0, larger[other]).with(other, larger[0]), tensor.options());
    Tensor result = whole.transpose(0, other).slice(axis, margin, margin + size);
    result.copy_from(tensor);
    return result;
  }

  Tensor broadcast(const Tensor& tensor) {
    return tensor.rank() > 0 && one_in(3) ? tensor.slice(below(tensor.rank()), 0, 1).expand(tensor.shape()) : tensor;
  }

 private:
  NormCase with_groups(NormCase c) {
    c.channels_last = one_in(2);
    c.silu = one_in(2);
    c.masked = one_in(2);
    c.zero_padding = one_in(2);
    c.arg = 1 + below(5);
    c.shape = c.shape.with(c.channel_axis(), c.shape[c.channel_axis()] * c.arg);
    return c;
  }

  std::mt19937 random_{2026};
};

}  // namespace checks
