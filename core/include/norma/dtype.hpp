#pragma once

#include <concepts>
#include <cstdint>
#include <iosfwd>
#include <norma/export.hpp>

namespace norma {

enum class DType { f64, f32, f16, bf16, i64, i32, u8, boolean };

constexpr bool is_floating(DType dtype) { return dtype <= DType::bf16; }

/// Bytes per element.
constexpr int size_of(DType dtype) {
  if (dtype == DType::f64 || dtype == DType::i64) return 8;
  if (dtype == DType::f32 || dtype == DType::i32) return 4;
  return is_floating(dtype) ? 2 : 1;
}

/// The narrowest dtype that holds the values of the C++ type T (of an unsigned 64-bit type: those below 2^63).
template <class T>
requires std::integral<T> || std::floating_point<T>
constexpr DType dtype_of() {
  if (std::same_as<T, bool>) return DType::boolean;
  if (std::floating_point<T>) return sizeof(T) == 4 ? DType::f32 : DType::f64;
  if (std::unsigned_integral<T> && sizeof(T) == 1) return DType::u8;
  return sizeof(T) < 4 || (std::signed_integral<T> && sizeof(T) == 4) ? DType::i32 : DType::i64;
}

NORMA_API std::ostream& operator<<(std::ostream& out, DType dtype);

}  // namespace norma
