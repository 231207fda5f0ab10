// The one problem that all five norms are cases of.
#pragma once

#include "core/backend/scalar.hpp"

namespace norma::backend {

/// What is subtracted from a group's elements to give their deviations d.
enum class Centre { zero, mean };

/// What the deviations d of a group are divided by.
enum class Divisor {
  root_mean_square,  // sqrt(mean(d²) + eps)
  length,            // sqrt(Σd² + eps)
  clamped_length,    // max(sqrt(Σd²), eps)
};

/// The most values that a group saves for the backward pass: r, the two parts of the mean, and under a mask the count.
inline constexpr int kMaxStatFields = 4;
constexpr int stat_fields_of(bool centred, bool masked) { return centred ? (masked ? kMaxStatFields : 3) : 1; }

/// Powers of two that bring a group back into range, and the limits that call for the larger one.
template <class A>
struct Rescale {
  static constexpr bool kSingle = std::is_same_v<A, float>;
  static constexpr A kDown = A(kSingle ? 0x1p-84 : 0x1p-540);
  static constexpr A kUp = A(kSingle ? 0x1p88 : 0x1p600);
  static constexpr A kTinySquares = A(kSingle ? 0x1p-100 : 0x1p-900);
  // Around a larger mean, a deviation that is not zero has a square above kTinySquares.
  static constexpr A kTinyMean = A(kSingle ? 0x1p-25 : 0x1p-390);
};

/// A norm's numbers in the type that arithmetic uses.
template <class A>
struct Constants {
  A eps;
  A floor;  // the square below which eps decides the result
  A width;
  A clamped_scale = 1, clamped_r = 0;  // the Stats of a group whose length is below eps

  static Constants of(A eps, A floor, A width) {
    const A scale = floor < Rescale<A>::kTinySquares ? Rescale<A>::kUp : 1;
    return {eps, floor, width, scale, eps > 0 ? 1 / (eps * scale) : 0};
  }
};

/// Each (sample, group) is normalised over its channels and positions, then scaled and shifted per channel.
///
///                      samples  groups  channels  positions
///   LayerNorm, RMSNorm  rows     1       width     1
///   L2Norm              before   after   1         the axis    (channels_last, unless the axis is last)
///   WeightNorm          1        axis    after     before      (channels_last, unless the axis is first)
///   GroupNorm           N        G       C / G     H·W
///   BatchNorm           1        C       H·W       N           (channels_last; if C is last, channels 1 and N·H·W)
///   LayerNorm, an axis  before   after   1         the axis    (channels_last, with a weight for each position)
struct Norm {
  int64_t samples = 1, groups = 1, channels = 1, positions = 1;
  /// x is [samples, positions, groups, channels], and not [samples, groups, channels, positions].
  bool channels_last = false;

  bool centred = false;
  Divisor divisor = Divisor::root_mean_square;
  double eps = 0;

  Array weight = {}, bias = {};      // [groups, channels]; only a centred norm has a bias
  bool weight_per_group = false;     // with channels_last: they are [groups]
  bool weight_per_position = false;  // with channels_last, in a centred norm on a GPU: they are [positions]
  double weight_offset = 0;

  // Centred norms only.
  const std::uint8_t* padding = nullptr;  // [samples, positions]
  bool zero_padding = false;
  bool silu = false;
  // Of those, only the ones with channels_last.
  bool relu = false;
  Array sample_scale = {}, sample_shift = {};  // [samples, groups, channels]; see modulation.hpp

  DType x_dtype = DType::f32;
  DType y_dtype = DType::f32;  // x's; or, for plain rows of f32, a 16-bit type

  NORMA_INLINE int64_t rows() const { return samples * groups; }
  NORMA_INLINE int64_t width() const { return channels * positions; }
  NORMA_INLINE int64_t all_channels() const { return groups * channels; }
  NORMA_INLINE bool has_mask_or_silu() const { return padding != nullptr || silu; }
  NORMA_INLINE bool is_modulated() const { return sample_scale || sample_shift; }

  // What the kernels would otherwise work out for each row. derive() sets them from the fields above.
  int stat_fields = 0;  // wide values saved for each row; see Stats
  Constants<float> as_float = {};
  Constants<double> as_double = {};

  void derive() {
    stat_fields = stat_fields_of(centred, padding != nullptr);
    const double floor = divisor == Divisor::clamped_length ? eps * eps : eps;
    as_double = Constants<double>::of(eps, floor, static_cast<double>(width()));
    const auto bounded = [](double x) { return static_cast<float>(x < 0x1p127 ? x : 0x1p127); };
    as_float = Constants<float>::of(bounded(eps), bounded(floor), static_cast<float>(width()));
  }
  template <class A>
  NORMA_INLINE const Constants<A>& as() const {
    if constexpr (std::is_same_v<A, float>) return as_float;
    if constexpr (std::is_same_v<A, double>) return as_double;
    __builtin_unreachable();
  }
};

// What the kernels get of a NormJob. Without steps, tensors of x's size are contiguous, aligned to 16 bytes and not
// empty.
struct NormForward : Norm {
  const void* x = nullptr;
  void* y = nullptr;
  void* stats = nullptr;
  // Rows only: sum = x + residual is written, and normalised in x's place.
  const void* residual = nullptr;
  void* sum = nullptr;
  const void* addend = nullptr;  // columns on a GPU only; see JobRole
};

struct NormBackward : Norm {
  const void* x = nullptr;   // y, if from_output
  bool from_output = false;  // plain rows only
  const void* dy = nullptr;
  const void* stats = nullptr;
  const void* dsum = nullptr;  // rows only: added to dx
  // Each may be null.
  void* dx = nullptr;
  Array dweight = {}, dbias = {};
  Array dsample_scale = {}, dsample_shift = {};
};

}  // namespace norma::backend
