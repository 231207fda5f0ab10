// A few vectors that go through each operation together.
#pragma once

#include <array>
#include <utility>

#include "core/cpu/convert.hpp"

// For a lambda that is part of a vector loop's body. Most functions around a loop are left to HWY_FLATTEN on the
// outermost one, because GCC copies and optimises the loop again at each level that is forced inline.
// Flattening does not reach through compute_moments(), so the loop that it calls is forced too.
#define NORMA_IN_LOOP HWY_ATTR __attribute__((always_inline))

HWY_BEFORE_NAMESPACE();
namespace norma::cpu::HWY_NAMESPACE {

/// A norm's formula is one long chain of dependent instructions. A processor does not look far enough ahead to overlap
/// many such chains, so a pack interleaves N of them. It also shares each branch among them.
template <class D, int N>
struct Pack {
  using A = hn::TFromD<D>;
  static constexpr int64_t kLanes = hn::MaxLanes(D());
  static constexpr int64_t kSize = N * kLanes;

  std::array<hn::Vec<D>, N> vectors;

  HWY_INLINE hn::Vec<D> operator[](int k) const { return vectors[k]; }

  /// The k-th vector is make(k).
  template <class Make>
  HWY_INLINE static Pack generate(Make make) {
    return generate(make, std::make_integer_sequence<int, N>());
  }
  template <class Make, int... K>
  HWY_INLINE static Pack generate(Make make, std::integer_sequence<int, K...> /*indices*/) {
    return {{make(K)...}};
  }

  HWY_INLINE static Pack all(A value) {
    return generate([&](int /*k*/) NORMA_IN_LOOP { return hn::Set(D(), value); });
  }
  template <class T>
  HWY_INLINE static Pack load(const T* from) {
    return generate([&](int k) NORMA_IN_LOOP { return load_wide(D(), from + k * kLanes); });
  }

  /// If `bypass_cache`, `to` must be aligned to a vector.
  template <class T>
  HWY_INLINE void store(T* to, bool bypass_cache = false) const {
    if constexpr (N == 1) {
      store_narrow(D(), vectors[0], to);
    } else {
      store_narrow(D(), vectors, to, bypass_cache);
    }
  }

  HWY_INLINE A total() const {
    auto sum = vectors[0];
    for (int k = 1; k < N; ++k) sum = hn::Add(sum, vectors[k]);
    return hn::GetLane(hn::SumOfLanes(D(), sum));
  }
};

template <class D, int N>
HWY_INLINE Pack<D, N> operator+(Pack<D, N> a, Pack<D, N> b) {
  return a.generate([&](int k) NORMA_IN_LOOP { return hn::Add(a[k], b[k]); });
}
template <class D, int N>
HWY_INLINE Pack<D, N> operator-(Pack<D, N> a, Pack<D, N> b) {
  return a.generate([&](int k) NORMA_IN_LOOP { return hn::Sub(a[k], b[k]); });
}
template <class D, int N>
HWY_INLINE Pack<D, N> operator*(Pack<D, N> a, Pack<D, N> b) {
  return a.generate([&](int k) NORMA_IN_LOOP { return hn::Mul(a[k], b[k]); });
}
template <class D, int N>
HWY_INLINE Pack<D, N> operator/(Pack<D, N> a, Pack<D, N> b) {
  return a.generate([&](int k) NORMA_IN_LOOP { return hn::Div(a[k], b[k]); });
}

/// a·b + c
template <class D, int N>
HWY_INLINE Pack<D, N> mul_add(Pack<D, N> a, Pack<D, N> b, Pack<D, N> c) {
  return a.generate([&](int k) NORMA_IN_LOOP { return hn::MulAdd(a[k], b[k], c[k]); });
}

/// Adds to a running sum, which may have fewer or more vectors.
template <class D, int M, int N>
HWY_INLINE void add_to(Pack<D, M>& sum, Pack<D, N> added) {
  for (int k = 0; k < N; ++k) sum.vectors[k % M] = hn::Add(sum[k % M], added[k]);
}
template <class D, int M, int N>
HWY_INLINE void add_product_to(Pack<D, M>& sum, Pack<D, N> a, Pack<D, N> b) {
  for (int k = 0; k < N; ++k) sum.vectors[k % M] = hn::MulAdd(a[k], b[k], sum[k % M]);
}

/// `set` where a byte of `mask` is not zero, and `unset` elsewhere.
template <class D, int N>
HWY_INLINE Pack<D, N> select(const std::uint8_t* mask, Pack<D, N> set, Pack<D, N> unset) {
  return set.generate([&](int k) NORMA_IN_LOOP {
    const auto bytes = hn::LoadU(hn::Rebind<std::uint8_t, D>(), mask + k * set.kLanes);
    const auto words = hn::PromoteTo(hn::Rebind<std::int32_t, D>(), bytes);
    if constexpr (std::is_same_v<hn::TFromD<D>, float>) {
      return hn::IfThenElse(hn::RebindMask(D(), hn::Gt(words, hn::Zero(hn::RebindToSigned<D>()))), set[k], unset[k]);
    } else {
      return hn::IfThenElse(hn::Gt(hn::PromoteTo(D(), words), hn::Zero(D())), set[k], unset[k]);
    }
  });
}

/// Zero where `test` is zero or less, and `values` elsewhere, at a NaN too.
template <class D, int N>
HWY_INLINE Pack<D, N> zero_unless_positive(Pack<D, N> test, Pack<D, N> values) {
  return test.generate([&](int k)
                           NORMA_IN_LOOP { return hn::IfThenZeroElse(hn::Le(test[k], hn::Zero(D())), values[k]); });
}

template <class D, int N>
HWY_INLINE Pack<D, N> zero_where_zero(Pack<D, N> test, Pack<D, N> values) {
  return test.generate([&](int k)
                           NORMA_IN_LOOP { return hn::IfThenZeroElse(hn::Eq(test[k], hn::Zero(D())), values[k]); });
}

/// In f32 this has half the instructions of math::sigmoid, because 1 + e^-z needs no subnormal e^-z.
template <class D, int N>
HWY_INLINE Pack<D, N> sigmoid(Pack<D, N> z) {
  using P = Pack<D, N>;
  if constexpr (std::is_same_v<hn::TFromD<D>, double>) {
    std::array<double, P::kSize> values;
    z.store(values.data());
    for (double& value : values) value = 1 / (1 + std::exp(-value));
    return P::load(values.data());
  } else {
    // e^-z = 2^n · 2^fraction. At the two bounds, the bits of 2^n are those of zero and of infinity.
    const P unbounded = z * P::all(-std::numbers::log2e_v<float>);
    const P power = P::generate(
        [&](int k) NORMA_IN_LOOP { return hn::Clamp(unbounded[k], hn::Set(D(), -127), hn::Set(D(), 128)); });
    const P rounder = P::all(0x1.8p23F + 127);  // adding it leaves n's biased exponent in the low bits
    const P shifted = power + rounder;
    const P fraction = power - (shifted - rounder);
    P fit = P::all(0.00132647273F);  // minimax, with a relative error of 1e-7
    for (const float coefficient : {0.00967151305F, 0.0555073375F, 0.240222421F, 0.693146978F, 1.0F}) {
      fit = mul_add(fit, fraction, P::all(coefficient));
    }
    const P two_to_n = P::generate([&](int k) NORMA_IN_LOOP {
      return hn::BitCast(D(), hn::ShiftLeft<23>(hn::BitCast(hn::RebindToUnsigned<D>(), shifted[k])));
    });
    return P::all(1) / mul_add(fit, two_to_n, P::all(1));
  }
}

/// An activation's result and its derivative.
template <class P>
struct Activated {
  P value, slope;
};
template <class P>
HWY_INLINE Activated<P> silu(P z) {
  const P share = sigmoid(z), value = z * share;
  return {value, mul_add(value, P::all(1) - share, share)};
}

}  // namespace norma::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
