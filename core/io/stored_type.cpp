#include "core/io/stored_type.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>

namespace norma::io {
namespace {

template <class Narrow, class Wide>
void widen_integers(std::string_view stored, char* widened) {
  for (std::size_t i = 0; i < stored.size() / sizeof(Narrow); ++i) {
    Narrow narrow = 0;
    std::memcpy(&narrow, &stored[i * sizeof(Narrow)], sizeof(Narrow));
    const Wide wide = +narrow;
    std::memcpy(widened + i * sizeof(Wide), &wide, sizeof(Wide));
  }
}

constexpr float kFloat8Nan = std::numeric_limits<float>::quiet_NaN();

/// A byte as a sign, an exponent and a fraction, with subnormals. The kinds differ in which bytes are no such number.
float finite_float8(int byte, int fraction_bits, int bias) {
  const int one = 1 << fraction_bits, fraction = byte % one, exponent = (byte & 0x7F) / one;
  const float size = std::ldexp(static_cast<float>(exponent == 0 ? fraction : one + fraction),
                                std::max(exponent, 1) - bias - fraction_bits);
  return byte < 0x80 ? size : -size;
}

float e4m3(int byte) { return (byte & 0x7F) == 0x7F ? kFloat8Nan : finite_float8(byte, 3, 7); }
float e5m2(int byte) {
  const float value = finite_float8(byte, 2, 15);
  if ((byte & 0x7F) == 0x7C) return value * std::numeric_limits<float>::infinity();
  return (byte & 0x7F) > 0x7C ? kFloat8Nan : value;
}
float e4m3_fnuz(int byte) { return byte == 0x80 ? kFloat8Nan : finite_float8(byte, 3, 8); }
float e5m2_fnuz(int byte) { return byte == 0x80 ? kFloat8Nan : finite_float8(byte, 2, 16); }
float e8m0(int byte) { return byte == 0xFF ? kFloat8Nan : std::ldexp(1.0F, byte - 127); }

/// To bf16, which is the upper half of an f32. The lower half of each of these values is zero.
template <float (*value_of)(int)>
void widen_float8(std::string_view stored, char* widened) {
  std::array<std::uint16_t, 256> table = {};
  for (int byte = 0; byte < 256; ++byte) table[byte] = std::bit_cast<std::uint32_t>(value_of(byte)) >> 16;
  for (std::size_t i = 0; i < stored.size(); ++i) {
    std::memcpy(widened + 2 * i, &table[static_cast<unsigned char>(stored[i])], 2);
  }
}

// Norma's own dtypes come first, in the order of a file's data.
constexpr std::array<StoredType, 17> kStoredTypes = {{
    {"I64", 8, DType::i64},
    {"F64", 8, DType::f64},
    {"F32", 4, DType::f32},
    {"I32", 4, DType::i32},
    {"BF16", 2, DType::bf16},
    {"F16", 2, DType::f16},
    {"U8", 1, DType::u8},
    {"BOOL", 1, DType::boolean},
    {"U32", 4, DType::i64, widen_integers<std::uint32_t, std::int64_t>},
    {"U16", 2, DType::i32, widen_integers<std::uint16_t, std::int32_t>},
    {"I16", 2, DType::i32, widen_integers<std::int16_t, std::int32_t>},
    {"I8", 1, DType::i32, widen_integers<std::int8_t, std::int32_t>},
    {"F8_E4M3", 1, DType::bf16, widen_float8<e4m3>},
    {"F8_E5M2", 1, DType::bf16, widen_float8<e5m2>},
    {"F8_E4M3FNUZ", 1, DType::bf16, widen_float8<e4m3_fnuz>},
    {"F8_E5M2FNUZ", 1, DType::bf16, widen_float8<e5m2_fnuz>},
    {"F8_E8M0", 1, DType::bf16, widen_float8<e8m0>},
}};

}  // namespace

std::span<const StoredType> stored_types() { return kStoredTypes; }

}  // namespace norma::io
