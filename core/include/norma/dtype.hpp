// The types of a tensor's elements.
#pragma once

#include <concepts>
#include <cstdint>
#include <iosfwd>
#include <norma/export.hpp>

namespace norma {

/// The type of a tensor's elements. Only the four floating-point dtypes can have gradients.
enum class DType {
  f64,      ///< IEEE double precision.
  f32,      ///< IEEE single precision.
  f16,      ///< IEEE half precision.
  bf16,     ///< bfloat16, which has the range of f32 and 8 significant bits.
  i64,      ///< A signed integer of 64 bits.
  i32,      ///< A signed integer of 32 bits.
  u8,       ///< An unsigned integer of 8 bits.
  boolean,  ///< True or false, in one byte.
};

/// Whether `dtype` is f64, f32, f16 or bf16.
constexpr bool is_floating(DType dtype) { return dtype <= DType::bf16; }

/// The size of one element in bytes.
constexpr int size_of(DType dtype) {
  if (dtype == DType::f64 || dtype == DType::i64) return 8;
  if (dtype == DType::f32 || dtype == DType::i32) return 4;
  return is_floating(dtype) ? 2 : 1;
}

/// The narrowest dtype that holds the values of the C++ type T. An unsigned 64-bit type gives i64, which holds its
/// values below 2^63, and `long double` gives f64.
template <class T>
requires std::integral<T> || std::floating_point<T>
constexpr DType dtype_of() {
  if (std::same_as<T, bool>) return DType::boolean;
  if (std::floating_point<T>) return sizeof(T) == 4 ? DType::f32 : DType::f64;
  if (std::unsigned_integral<T> && sizeof(T) == 1) return DType::u8;
  return sizeof(T) < 4 || (std::signed_integral<T> && sizeof(T) == 4) ? DType::i32 : DType::i64;
}

/// Prints the enumerator's name, such as "bf16".
NORMA_API std::ostream& operator<<(std::ostream& out, DType dtype);

}  // namespace norma
