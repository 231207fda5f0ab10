// Special functions. On the CPU the f32 forms have no branch and no library call, so loops over them vectorise.
#pragma once

#include <numbers>

#include "core/backend/scalar.hpp"

namespace norma::backend::math {

/// A product that is never fused into a later sum. On the CPU, that is up to the file's flags.
template <class A>
NORMA_INLINE A rounded_product(A a, A b) {
#ifdef __CUDA_ARCH__
  return std::is_same_v<A, float> ? A(__fmul_rn(float(a), float(b))) : A(__dmul_rn(a, b));
#else
  return a * b;
#endif
}

NORMA_INLINE double exp(double x) { return std::exp(x); }

NORMA_INLINE float exp(float x) {
#ifdef __CUDA_ARCH__
  return expf(x);
#else
  constexpr float kRounder = 0x1.8p23F;  // adding it leaves the nearest integer in the low bits
  const float low = x < -104.0F ? -104.0F : x;
  const float bounded = low > 89.0F ? 89.0F : low;
  const float shifted = bounded * std::numbers::log2e_v<float> + kRounder;
  const float n = shifted - kRounder;
  const float r = (bounded - n * 0.693359375F) + n * 2.12194440e-4F;  // ln 2 in two parts; n times the first is exact
  const float tail = 1.0F / 24 + r * (1.0F / 120 + r * (1.0F / 720 + r * (1.0F / 5040)));
  const float series = 1 + (r + r * r * (0.5F + r * (1.0F / 6 + r * tail)));
  // 2^n in two factors, since n alone may be outside the exponent's range.
  const auto power = static_cast<std::int32_t>(std::bit_cast<std::uint32_t>(shifted) - 0x4b400000U);
  const auto two_to = [](std::int32_t e) { return std::bit_cast<float>(static_cast<std::uint32_t>(e + 127) << 23); };
  // A product that underflows is slow on x86, and masked scores are -infinity by the thousand.
  return (x < -104.0F ? 0 : series) * two_to(power >> 1) * two_to(power - (power >> 1));
#endif
}

/// exp(-x²/2). In f32 on the CPU it is zero below 1e-34, so that GELU gives no subnormals: a few of them make the
/// matrix product after it several times slower on x86.
template <class A>
NORMA_INLINE A bell(A x) {
#ifndef __CUDA_ARCH__
  if constexpr (std::is_same_v<A, float>) return exp(std::abs(x) > 12.5F ? -200.0F : -0.5F * x * x);
#endif
  return exp(A(-0.5) * x * x);
}

template <class A>
NORMA_INLINE A normal_pdf(A x) {
  return A(std::numbers::inv_sqrtpi / std::numbers::sqrt2) * bell(x);
}

NORMA_INLINE double normal_cdf(double x) { return 0.5 * std::erfc(x * (-1 / std::numbers::sqrt2)); }

/// The tail is t·P(t)·exp(-x²/2), where P is a least-squares fit on |x| <= 14.5 with a relative error of 1e-7.
NORMA_INLINE float normal_cdf(float x) {
  const float t = reciprocal(1 + 0.3F * std::abs(x));
  const float high =
      -0.0246470338F + t * (0.160699111F + t * (-0.114111014F + t * (0.013286806F + t * 0.00491593345F)));
  const float fit = 0.11964707F + t * (0.120418847F + t * (0.102551036F + t * (0.11723929F + t * high)));
  const float tail = t * fit * bell(x);
  return x < 0 ? tail : 1 - tail;
}

NORMA_INLINE double tanh(double x) { return std::tanh(x); }

NORMA_INLINE float tanh(float x) {
#ifdef __CUDA_ARCH__
  return tanhf(x);
#else
  // Near zero, where 1 - e would cancel, Taylor's series.
  const float s = x * x;
  const float series = x + x * s * (-1.0F / 3 + s * (2.0F / 15 + s * (-17.0F / 315 + s * (62.0F / 2835))));
  const float e = exp(-2 * std::abs(x));
  return std::copysign(s < 0.09F ? series : (1 - e) / (1 + e), x);
#endif
}

template <class A>
NORMA_INLINE A sigmoid(A x) {
  return 1 / (1 + exp(-x));
}

template <class A>
NORMA_INLINE A sigmoid_slope(A x) {
  const A e = exp(-std::abs(x));
  return e / ((1 + e) * (1 + e));
}

template <class A>
NORMA_INLINE A silu_slope(A x, A sigmoid_of_x) {
  return sigmoid_of_x * (1 + x * (1 - sigmoid_of_x));
}

// (1 + tanh(u)) / 2 is sigmoid(2u), which does not cancel for negative x.
inline constexpr double kGeluLinear = 2 * std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
inline constexpr double kGeluCubic = 0.044715 * kGeluLinear;

template <class A>
NORMA_INLINE A gelu_logit(A x) {
  return x * (A(kGeluLinear) + A(kGeluCubic) * x * x);
}

template <class A>
NORMA_INLINE A gelu_tanh_slope(A x) {
  // One exponential gives both the sigmoid and its slope.
  const A e = exp(-std::abs(gelu_logit(x))), upper = reciprocal(1 + e), lower = e * upper;
  const A slope = lower * upper * x;
  return (x < 0 ? lower : upper) + slope * A(kGeluLinear) + slope * x * x * A(3 * kGeluCubic);
}

}  // namespace norma::backend::math
