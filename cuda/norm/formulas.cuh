// The norms' arithmetic on one pack, for rows and columns alike. `c` gives each element's coefficients, as
// c.stats(e), c.weight(e) and c.bias(e). `padded` has a bit for each element that is padding.
#pragma once

#include "core/backend/math.hpp"
#include "cuda/norm/plan/plan.hpp"
#include "cuda/primitives/pack.cuh"
#include "cuda/primitives/thread_group.cuh"

namespace norma::gpu {

/// The compile-time options of a kernel. Gated: a mask or SiLU is possible.
template <class XType, class YType, bool IsCentred, bool IsGated, bool IsFromOutput = false, Form Rows = Form::any>
struct Variant {
  using X = XType;
  using Y = YType;
  using A = Wide<X>;
  using Saved = std::conditional_t<IsFromOutput, Y, X>;  // of the tensor that backward reads beside dy
  static constexpr bool kCentred = IsCentred, kGated = IsGated, kFromOutput = IsFromOutput;
  static constexpr bool kPlain = Rows == Form::plain, kScalar = Rows == Form::scalar;
  static constexpr bool kAligned = kPlain || Rows == Form::aligned, kWhole = kPlain || kScalar;
  static constexpr int kVector = 16 / sizeof(X);       // elements that move together
  static constexpr int kPack = kScalar ? 1 : kVector;  // and that a thread works on together
};

template <class K>
using StatsOf = Stats<typename K::A, K::kCentred>;

/// The sum of `count` pairs, for each member of the team.
template <class Total, class A, class Index>
NORMA_DEVICE Pair<A> sum_pairs(const Pair<A>* pairs, Index count, ThreadGroup& team, int stride = 1) {
  Total first = 0, second = 0;
#pragma unroll 2
  for (Index i = team.rank(); i < count; i += team.size()) {
    first += pairs[i * stride].first;
    second += pairs[i * stride].second;
  }
  return team.sum(Pair<A>{A(first), A(second)});
}

/// A norm that does not centre has no use for the first of its two sums.
template <class K, class A>
NORMA_DEVICE Pair<A> sum_over(ThreadGroup& team, Pair<A> sums) {
  if constexpr (K::kCentred) {
    return team.sum(sums);
  } else {
    return {0, team.sum(sums.second)};
  }
}

/// The coefficients of a pack that is in one group.
template <class K, int V>
struct RowCoefficients {
  using A = typename K::A;
  StatsOf<K> all_stats;
  Pack<A, V> weights, biases, inverse_weights;

  NORMA_DEVICE const StatsOf<K>& stats(int /*e*/) const { return all_stats; }
  NORMA_DEVICE A weight(int e) const { return weights[e]; }
  NORMA_DEVICE A bias(int e) const { return biases[e]; }
  NORMA_DEVICE A inverse_weight(int e) const { return inverse_weights[e]; }
};

template <class A>
NORMA_DEVICE A quick_sigmoid(A x) {
  if constexpr (std::is_same_v<A, float>) {
    x *= -std::numbers::log2e_v<float>;
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return reciprocal(1 + x);
  } else {
    return math::sigmoid(x);
  }
}

/// A product that is never fused into a later sum, so that g - mean(g) is zero in a row of one.
NORMA_DEVICE float rounded_product(float a, float b) { return __fmul_rn(a, b); }
NORMA_DEVICE double rounded_product(double a, double b) { return __dmul_rn(a, b); }

template <class K, class A, int V, class Coefficients>
NORMA_DEVICE Pack<A, V> normalised(const Pack<A, V>& x, const Coefficients& c, unsigned padded, const Norm& norm) {
  Pack<A, V> normal = make_pack<V>([&](int e) {
    if constexpr (K::kFromOutput) {
      return (K::kCentred ? x[e] - c.bias(e) : x[e]) * c.inverse_weight(e);
    } else {
      const StatsOf<K>& s = c.stats(e);
      return K::kCentred ? fma(fma(x[e], s.scale, -s.centre), s.r, -s.residue * s.r) : x[e] * s.scale * s.r;
    }
  });
  if constexpr (K::kGated) clear(normal, norm.zero_padding || c.stats(0).count == 0 ? padded : 0);
  return normal;
}

template <class K, class A, int V, class Coefficients>
NORMA_DEVICE Pack<A, V> output_of(const Pack<A, V>& x, const Coefficients& c, unsigned padded, const Norm& norm) {
  Pack<A, V> y = normalised<K>(x, c, padded, norm);
  each_element<V>([&](int e) { y[e] = K::kCentred ? fma(y[e], c.weight(e), c.bias(e)) : y[e] * c.weight(e); });
  if constexpr (K::kGated) {
    if (norm.silu) each_element<V>([&](int e) { y[e] *= quick_sigmoid(y[e]); });
    clear(y, norm.zero_padding ? padded : 0);
  }
  return y;
}

/// x̂, and the dy that reaches the affine part.
template <class A, int V>
struct Terms {
  Pack<A, V> normal, dy;

  NORMA_DEVICE Terms only(unsigned valid) {
    clear(normal, valid ^ kAll<V>);
    clear(dy, valid ^ kAll<V>);
    return *this;
  }
};

template <class K, class A, int V, class Coefficients>
NORMA_DEVICE Terms<A, V> terms_of(const Pack<A, V>& x, Pack<A, V> dy, const Coefficients& c, unsigned padded,
                                  const Norm& norm) {
  const Pack<A, V> normal = normalised<K>(x, c, padded, norm);
  if constexpr (K::kGated) {
    clear(dy, norm.zero_padding ? padded : 0);
    if (norm.silu) {
      each_element<V>([&](int e) {
        const A z = fma(normal[e], c.weight(e), c.bias(e));
        const A s = quick_sigmoid(z);
        dy[e] *= fma(z, fma(-s, s, s), s);  // math::silu_slope, in two instructions
      });
    }
  }
  return {normal, dy};
}

/// `projection(e)` is what Stats::projection made of the group's sums.
template <class K, class A, int V, class Coefficients, class Projection>
NORMA_DEVICE Pack<A, V> input_grad_of(const Terms<A, V>& terms, const Coefficients& c, Projection projection,
                                      unsigned padded, const Norm& norm) {
  const Pack<A, V> g = make_pack<V>([&](int e) { return rounded_product(terms.dy[e], c.weight(e)); });
  Pack<A, V> dx = make_pack<V>([&](int e) {
    return fma(-terms.normal[e], projection(e).second, K::kCentred ? g[e] - projection(e).first : g[e]);
  });
  // A padded element has no part in the statistics.
  if (K::kGated && padded != 0) each_element<V>([&](int e) { dx[e] = (padded >> e & 1) != 0 ? g[e] : dx[e]; });
  each_element<V>([&](int e) { dx[e] = dx[e] * c.stats(e).r * c.stats(e).scale; });
  if constexpr (K::kGated) clear(dx, norm.zero_padding || c.stats(0).count == 0 ? padded : 0);
  return dx;
}

}  // namespace norma::gpu
