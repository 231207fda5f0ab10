// Vectors and runs of elements, to and from the type that arithmetic uses.
#pragma once

#include <hwy/highway.h>

#include <array>

#include "core/cpu/scratch.hpp"

HWY_BEFORE_NAMESPACE();
namespace norma::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

/// Whether vectors are loaded from and stored to the 16-bit types. Below AVX2, Highway 1.0.3 loses f16's NaN and
/// infinity.
inline constexpr bool kHalfVectors = HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2;

// The scalar target lacks the operations that have no `hn::` below: argument-dependent lookup finds them.

/// A vector of wide values.
template <class D, class T>
HWY_INLINE hn::Vec<D> load_wide(D d, const T* from) {
  if constexpr (std::floating_point<T>) {
    return hn::LoadU(d, from);
  } else if constexpr (hn::MaxLanes(D()) == 1) {
    return hn::Set(d, to_float(*from));
  } else if constexpr (std::is_same_v<T, BF16> && hn::MaxLanes(D()) == 8) {
    // One shuffle, where PromoteTo takes a shuffle and a shift.
    alignas(32) static constexpr std::uint32_t kUpperHalves[] = {0x01008080, 0x03028080, 0x05048080, 0x07068080,
                                                                 0x09088080, 0x0b0a8080, 0x0d0c8080, 0x0f0e8080};
    const hn::RebindToUnsigned<D> words;
    const auto both = hn::LoadDup128(hn::Repartition<std::uint16_t, D>(), &from->bits);
    return hn::BitCast(d, TableLookupBytesOr0(hn::BitCast(words, both), hn::Load(words, kUpperHalves)));
  } else {
    using Half = std::conditional_t<std::is_same_v<T, F16>, hwy::float16_t, hwy::bfloat16_t>;
    return hn::PromoteTo(d, hn::LoadU(hn::Rebind<Half, D>(), reinterpret_cast<const Half*>(from)));
  }
}

/// The upper and the lower 16 bits of each lane of two vectors.
template <class Bits, class V>
HWY_INLINE void split_lanes(Bits bits, V first, V second, V& upper, V& lower) {
  if constexpr (hn::MaxLanes(Bits()) == 16) {
    // With AVX2, this takes half the time of the lines below.
    alignas(16) static constexpr std::uint8_t kLowerFirst[] = {0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15};
    const hn::Repartition<std::uint64_t, Bits> quads;
    const auto order = hn::LoadDup128(hn::Repartition<std::uint8_t, Bits>(), kLowerFirst);
    const auto front = hn::BitCast(quads, TableLookupBytes(ConcatLowerLower(bits, second, first), order));
    const auto back = hn::BitCast(quads, TableLookupBytes(ConcatUpperUpper(bits, second, first), order));
    upper = hn::BitCast(bits, InterleaveUpper(quads, front, back));
    lower = hn::BitCast(bits, InterleaveLower(quads, front, back));
  } else {
    upper = ConcatOdd(bits, second, first);
    lower = ConcatEven(bits, second, first);
  }
}

/// Two vectors of f32 as one of T's bits, rounded to nearest even. Highway 1.0.3 would truncate to bf16.
/// A NaN must be quiet, as every result of arithmetic is.
template <class T, class D>
HWY_INLINE auto round_to_halves(D /*d*/, hn::Vec<D> first, hn::Vec<D> second) {
  const hn::Repartition<std::uint16_t, D> bits;
  if constexpr (std::is_same_v<T, F16>) {
    const hn::Rebind<hwy::float16_t, D> half;
    const hn::Half<decltype(bits)> half_bits;
    return Combine(bits, hn::BitCast(half_bits, hn::DemoteTo(half, second)),
                   hn::BitCast(half_bits, hn::DemoteTo(half, first)));
  } else {
    const hn::RebindToSigned<decltype(bits)> signed_bits;
    auto kept = hn::Zero(bits), dropped = kept;
    split_lanes(bits, hn::BitCast(bits, first), hn::BitCast(bits, second), kept, dropped);
    // The average adds with a 17th bit: it is the carry of dropped + 0x7fff + the last bit that is kept.
    const auto carry =
        hn::ShiftRight<15>(hn::AverageRound(dropped, hn::Or(hn::And(kept, hn::Set(bits, 1)), hn::Set(bits, 0x7ffe))));
    // Saturation and the maximum keep the NaNs 0x7fff and 0xffff from wrapping around.
    const auto rounded = hn::SaturatedAdd(hn::BitCast(signed_bits, kept), hn::BitCast(signed_bits, carry));
    return hn::Max(hn::BitCast(bits, rounded), kept);
  }
}

template <class D, class T>
HWY_INLINE void store_narrow(D d, hn::Vec<D> values, T* to) {
  if constexpr (std::floating_point<T>) {
    hn::StoreU(values, d, to);
  } else if constexpr (hn::MaxLanes(D()) == 1) {
    *to = convert<T>(hn::GetLane(values));
  } else {
    const hn::Rebind<std::uint16_t, D> bits;
    hn::StoreU(hn::LowerHalf(bits, round_to_halves<T>(d, values, values)), bits, &to->bits);
  }
}

/// Stores an even number of vectors. If `bypass_cache`, `to` must be aligned to a vector.
template <class D, std::size_t N, class T>
HWY_INLINE void store_narrow(D d, const std::array<hn::Vec<D>, N>& values, T* to, bool bypass_cache) {
  if constexpr (std::is_same_v<T, hn::TFromD<D>>) {
    if (bypass_cache) {
      for (std::size_t k = 0; k < N; ++k) hn::Stream(values[k], d, to + k * hn::Lanes(d));
    } else {
      for (std::size_t k = 0; k < N; ++k) hn::StoreU(values[k], d, to + k * hn::Lanes(d));
    }
  } else {
    const hn::Repartition<std::uint16_t, D> bits;
    std::array<hn::Vec<decltype(bits)>, N / 2> halves;
    for (std::size_t k = 0; k < N / 2; ++k) halves[k] = round_to_halves<T>(d, values[2 * k], values[2 * k + 1]);
    store_narrow(bits, halves, &to->bits, bypass_cache);
  }
}

/// The compiler vectorises the last loop, but does not know the instructions for f16, and is clumsy with bf16.
template <class To, class From>
HWY_NOINLINE void convert_run(const From* HWY_RESTRICT from, int64_t count, To* HWY_RESTRICT to) {
  int64_t i = 0;
  const hn::ScalableTag<float> d;
  [[maybe_unused]] const auto lanes = static_cast<int64_t>(hn::Lanes(d));
  if constexpr (kHalfVectors && sizeof(From) == 2 && std::is_same_v<To, float>) {
    for (; i + lanes <= count; i += lanes) hn::StoreU(load_wide(d, from + i), d, to + i);
  } else if constexpr (kHalfVectors && std::is_same_v<From, float> && sizeof(To) == 2) {
    const auto quiet = [&](int64_t at) HWY_ATTR {
      const auto values = hn::LoadU(d, from + at);
      return hn::IfThenElse(hn::IsNaN(values), hn::Set(d, std::numeric_limits<float>::quiet_NaN()), values);
    };
    for (; i + 2 * lanes <= count; i += 2 * lanes)
      store_narrow(d, std::array{quiet(i), quiet(i + lanes)}, to + i, false);
  }
  for (; i < count; ++i) to[i] = convert<To>(from[i]);
}

/// `count` values of type A: the source's own memory if that is what it holds, else `buffer`.
template <class A>
HWY_INLINE const A* widen(Array source, int64_t count, A* buffer) {
  if (source.dtype == dtype_of<A>()) return source.as<A>();
  with_float_type(source.dtype, [&]<class T>(T /*type*/) HWY_ATTR { convert_run(source.as<T>(), count, buffer); });
  return buffer;
}

template <class A>
HWY_INLINE void narrow(const A* values, int64_t count, Array target) {
  with_float_type(target.dtype, [&]<class T>(T /*type*/) HWY_ATTR { convert_run(values, count, target.as<T>()); });
}

}  // namespace norma::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
