// Single values on either back end: the 16-bit float types, conversions, and loads by run-time dtype.
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>
#include <limits>
#include <norma/dtype.hpp>
#include <type_traits>

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#define NORMA_INLINE __host__ __device__ __forceinline__
#else
#define NORMA_INLINE inline __attribute__((always_inline))
#endif

// Before a loop that runs once or twice on a GPU, where unrolling would only add code.
#ifdef __CUDA_ARCH__
#define NORMA_ROLLED _Pragma("unroll 1")
#else
#define NORMA_ROLLED
#endif

// Before a loop whose steps are independent, but for the reductions that the clauses name. A CPU then uses vectors.
#if defined(_OPENMP) && !defined(__CUDACC__)
#define NORMA_PRAGMA(text) _Pragma(#text)
#define NORMA_SIMD(...) NORMA_PRAGMA(omp simd __VA_ARGS__)
#else
#define NORMA_SIMD(...)
#endif

namespace norma::backend {

using std::int64_t;

struct F16 {
  std::uint16_t bits;
};
struct BF16 {
  std::uint16_t bits;
};
struct Bool {
  std::uint8_t byte;
};

/// The type that arithmetic on a floating-point T runs in.
template <class T>
using Wide = std::conditional_t<std::is_same_v<T, double>, double, float>;

/// The dtype that arithmetic on `dtype` runs in: f64, f32 or i64.
constexpr DType wide_dtype(DType dtype) {
  if (!is_floating(dtype)) return DType::i64;
  return dtype == DType::f64 ? DType::f64 : DType::f32;
}

template <class T>
constexpr T ceil_div(T a, std::type_identity_t<T> b) {
  return (a + b - 1) / b;
}

template <class T>
constexpr T round_up(T a, std::type_identity_t<T> multiple) {
  return ceil_div(a, multiple) * multiple;
}

/// Whether each of these addresses and counts of bytes is a multiple of `bytes`, which is a power of two.
template <class... Parts>
NORMA_INLINE bool are_aligned(std::uintptr_t bytes, Parts... parts) {
  return (std::uintptr_t(parts) | ...) % bytes == 0;
}

/// The size of the fewest equal shares of `count` that are at most `limit`, or 1.
constexpr int64_t even_share(int64_t count, int64_t limit) {
  return ceil_div(count, ceil_div(count, limit > 1 ? limit : 1));
}

/// On a GPU, one instruction: exact for a power of two, and else within one unit in the last place.
template <class A>
NORMA_INLINE A reciprocal(A x) {
#ifdef __CUDA_ARCH__
  if constexpr (std::is_same_v<A, float>) {
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
  }
#endif
  return 1 / x;
}

NORMA_INLINE float to_float(BF16 x) {
#ifdef __CUDA_ARCH__
  return __uint_as_float(std::uint32_t{x.bits} << 16);
#else
  return std::bit_cast<float>(std::uint32_t{x.bits} << 16);
#endif
}

NORMA_INLINE float to_float(F16 x) {
#ifdef __CUDA_ARCH__
  return __half2float(__ushort_as_half(x.bits));
#else
  const std::uint32_t magnitude = x.bits & 0x7fffU;
  const std::uint32_t sign = (x.bits & 0x8000U) << 16;
  const auto subnormal = std::bit_cast<std::uint32_t>(static_cast<float>(magnitude) * 0x1p-24F);
  const std::uint32_t rebiased = (magnitude << 13) + (magnitude >= 0x7c00U ? 0x70000000U : 0x38000000U);
  return std::bit_cast<float>(sign | (magnitude < 0x400U ? subnormal : rebiased));
#endif
}

NORMA_INLINE BF16 to_bf16(float x) {
#ifdef __CUDA_ARCH__
  return {__bfloat16_as_ushort(__float2bfloat16_rn(x))};
#else
  const auto bits = std::bit_cast<std::uint32_t>(x);
  const std::uint32_t nearest_even = (bits + 0x7fffU + ((bits >> 16) & 1U)) >> 16;
  return {static_cast<std::uint16_t>(std::isnan(x) ? 0x7fc0U : nearest_even)};
#endif
}

NORMA_INLINE F16 to_f16(float x) {
#ifdef __CUDA_ARCH__
  return {__half_as_ushort(__float2half_rn(x))};
#else
  const std::uint32_t sign = (std::bit_cast<std::uint32_t>(x) >> 16) & 0x8000U;
  const float magnitude = std::abs(x);
  const auto bits = std::bit_cast<std::uint32_t>(magnitude);
  // The last place of 0.5f is that of an f16 subnormal, so this addition does the rounding.
  const std::uint32_t subnormal = std::bit_cast<std::uint32_t>(magnitude + 0.5F) - 0x3f000000U;
  const std::uint32_t normal = (bits - 0x38000000U + 0xfffU + ((bits >> 13) & 1U)) >> 13;
  const std::uint32_t finite = magnitude < 0x1p-14F ? subnormal : normal;
  const std::uint32_t special = std::isnan(x) ? 0x7e00U : 0x7c00U;
  return {static_cast<std::uint16_t>(sign | (magnitude < 65520.0F ? finite : special))};
#endif
}

/// Rounds to the neighbour with an odd last bit, so that a second rounding to 16 bits equals a direct one.
NORMA_INLINE float round_to_odd(double x) {
#ifdef __CUDA_ARCH__
  const float truncated = __double2float_rz(x);
  return __uint_as_float(__float_as_uint(truncated) | (truncated != x ? 1U : 0U));
#else
  const auto nearest = static_cast<float>(x);
  const std::uint32_t truncated = std::bit_cast<std::uint32_t>(nearest) - (std::abs(nearest) > std::abs(x) ? 1U : 0U);
  return std::bit_cast<float>(truncated | (nearest != x ? 1U : 0U));
#endif
}

/// Converts between any two element types. Floats round to nearest even; a float that becomes an integer is
/// truncated and clamped, and NaN gives 0.
template <class To, class From>
NORMA_INLINE To convert(From x) {
  if constexpr (std::is_same_v<To, From>) {
    return x;
  } else if constexpr (std::is_same_v<From, Bool>) {
    return convert<To>(x.byte != 0 ? 1 : 0);
  } else if constexpr (std::is_class_v<From>) {
    return convert<To>(to_float(x));
  } else if constexpr (std::is_same_v<To, Bool>) {
    return {static_cast<std::uint8_t>(x != 0)};
  } else if constexpr (std::is_class_v<To> && !std::is_same_v<From, float>) {
    return convert<To>(round_to_odd(static_cast<double>(x)));
  } else if constexpr (std::is_same_v<To, F16>) {
    return to_f16(x);
  } else if constexpr (std::is_same_v<To, BF16>) {
    return to_bf16(x);
  } else if constexpr (std::is_integral_v<To> && std::is_floating_point_v<From>) {
    using Limits = std::numeric_limits<To>;
    if (x >= static_cast<From>(Limits::max())) return Limits::max();
    if (x <= static_cast<From>(Limits::min())) return Limits::min();
    return std::isnan(x) ? To{0} : static_cast<To>(x);
  } else {
    return static_cast<To>(x);
  }
}

// Each of these calls `visit` with a value of the C++ type that stands for `dtype`.
#ifdef __CUDACC__
#pragma nv_exec_check_disable
#endif
template <class Visit>
NORMA_INLINE auto with_float_type(DType dtype, Visit&& visit) {
  if (dtype == DType::f32) return visit(float{});
  if (dtype == DType::bf16) return visit(BF16{});
  if (dtype == DType::f16) return visit(F16{});
  return visit(double{});
}

#ifdef __CUDACC__
#pragma nv_exec_check_disable
#endif
template <class Visit>
NORMA_INLINE auto with_type(DType dtype, Visit&& visit) {
  if (is_floating(dtype)) return with_float_type(dtype, visit);
  if (dtype == DType::i64) return visit(int64_t{});
  if (dtype == DType::i32) return visit(std::int32_t{});
  if (dtype == DType::u8) return visit(std::uint8_t{});
  return visit(Bool{});
}

template <class Visit>
auto with_wide_float_type(DType dtype, Visit&& visit) {
  return dtype == DType::f64 ? visit(double{}) : visit(float{});
}

template <class Visit>
auto with_wide_type(DType dtype, Visit&& visit) {
  return is_floating(dtype) ? with_wide_float_type(dtype, visit) : visit(int64_t{});
}

/// Contiguous elements whose dtype is known at run time. A null `data` means "none".
struct Array {
  void* data = nullptr;
  DType dtype = DType::f32;

  NORMA_INLINE explicit operator bool() const { return data != nullptr; }
  template <class T>
  NORMA_INLINE T* as() const {
    return static_cast<T*>(data);
  }
  NORMA_INLINE Array operator+(int64_t count) const { return {as<char>() + count * size_of(dtype), dtype}; }
  template <class A>
  NORMA_INLINE A load(int64_t index) const {
    return with_type(dtype, [&](auto type) { return convert<A>(as<decltype(type)>()[index]); });
  }
  template <class A>
  NORMA_INLINE void store(int64_t index, A value) const {
    with_type(dtype, [&](auto type) { as<decltype(type)>()[index] = convert<decltype(type)>(value); });
  }
  // The same for a dtype that is known to be floating-point, in half the code.
  template <class A>
  NORMA_INLINE A load_float(int64_t index) const {
    return with_float_type(dtype, [&](auto type) { return convert<A>(as<decltype(type)>()[index]); });
  }
  template <class A>
  NORMA_INLINE void store_float(int64_t index, A value) const {
    with_float_type(dtype, [&](auto type) { as<decltype(type)>()[index] = convert<decltype(type)>(value); });
  }
};

}  // namespace norma::backend
