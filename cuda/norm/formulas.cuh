// The norms' arithmetic on one pack. `padded` has a bit for each element that is padding.
#pragma once

#include "core/backend/math.hpp"
#include "cuda/norm/plan/plan.hpp"
#include "cuda/primitives/pack.cuh"
#include "cuda/primitives/thread_group.cuh"

namespace norma::gpu {

/// The compile-time options of a kernel, which the kernels call their Config.
template <class InType, class OutType, Centre Around, Extras With, Saves Saving = Saves::input, Form Rows = Form::any,
          Step Fused = Step::none>
struct Variant {
  using In = InType;     // of x and dx
  using Out = OutType;   // of y and dy
  using Acc = Wide<In>;  // of arithmetic
  static constexpr bool kCentred = Around == Centre::mean, kMaskOrSilu = With == Extras::mask_or_silu;
  static constexpr bool kFromOutput = Saving == Saves::output;
  using Saved = std::conditional_t<kFromOutput, Out, In>;  // of the tensor that backward reads beside dy
  static constexpr bool kPlain = Rows == Form::plain, kScalar = Rows == Form::scalar;
  static constexpr bool kAligned = kPlain || Rows == Form::aligned,
                        kSingleBlock = kPlain || kScalar || Rows == Form::unaligned;
  /// With a mask or SiLU, the aligned form also takes the rows that fit one block.
  static constexpr bool kSliced = Rows == Form::aligned && !kMaskOrSilu;
  static constexpr bool kByElement = kScalar || Rows == Form::by_element;
  static constexpr Step kStep = Fused;
  static constexpr int kVector = kPackBytes / sizeof(In);  // elements that move together
  static constexpr int kPack = kByElement ? 1 : kVector;   // and that a thread works on together
};

template <class Config>
using StatsOf = Stats<typename Config::Acc, Config::kCentred>;

/// Calls body(stats, usual). Usual input has no scale and a centre of 0, and 16-bit types have no time to apply those.
/// So they get a copy of the body in which both are constants, which gives the same bits.
template <class Config, class Body>
NORMA_DEVICE void with_usual_apart(const StatsOf<Config>& stats, Body body, bool may_be_usual = true) {
  if (sizeof(typename Config::In) == 2 && may_be_usual && stats.scale == 1 && stats.centre == 0) {
    body(StatsOf<Config>{0, stats.residue, stats.r, 1, stats.count}, true);
  } else {
    body(stats, false);
  }
}

/// Adds up `count` sums in the precision Total. Each of the threads gets the result.
template <class Total, template <class> class Sums, class Acc, class Index>
NORMA_DEVICE Sums<Acc> sum_strided(const Sums<Acc>* all, Index count, ThreadGroup& threads, int stride = 1) {
  Sums<Total> total{0, 0};
#pragma unroll 2
  for (Index i = threads.rank(); i < count; i += threads.size()) {
    total = add_fields(total, convert_fields<Total>(all[i * stride]));
  }
  return threads.sum(convert_fields<Acc>(total));
}

/// Adds up the threads' DeviationSums or GradSums. A norm that does not centre has no use for their first field.
template <class Config, class Sums>
NORMA_DEVICE Sums sum_over(ThreadGroup& threads, Sums sums) {
  if constexpr (Config::kCentred) {
    return threads.sum(sums);
  } else {
    const auto [unused, needed] = sums;
    return {0, threads.sum(needed)};
  }
}

/// The coefficients of a pack that is in one group.
template <class Config, int V>
struct RowCoefficients {
  using Acc = typename Config::Acc;
  StatsOf<Config> stats;
  Pack<Acc, V> weights, biases, inverse_weights;
};

/// In f32, this takes four instructions.
template <class Acc>
NORMA_DEVICE Acc quick_sigmoid(Acc x) {
  if constexpr (std::is_same_v<Acc, float>) {
    x *= -std::numbers::log2e_v<float>;
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return reciprocal(1 + x);
  } else {
    return math::sigmoid(x);
  }
}

/// math::silu_slope, in two instructions.
template <class Acc>
NORMA_DEVICE Acc silu_slope(Acc x, Acc sigmoid) {
  return fma(x, fma(-sigmoid, sigmoid, sigmoid), sigmoid);
}

using math::rounded_product;  // so that g - mean(g) is zero in a row of one

/// Adds d = x·scale − centre and its square to the sums, except for the elements that `left_out` has a bit for.
template <class Config, class Acc, int V>
NORMA_DEVICE void add_deviations(DeviationSums<Acc>& sums, Pack<Acc, V> d, Acc scale, Acc centre, unsigned left_out) {
  each_element<V>([&](int e) { d[e] = Config::kCentred ? fma(d[e], scale, -centre) : d[e] * scale; });
  clear(d, left_out);
  each_element<V>([&](int e) { sums = {sums.sum + d[e], fma(d[e], d[e], sums.squares)}; });
}

/// x̂ = (x − mean)·r, or (y − β) / γ if the output was saved in x's place.
template <class Config, class Acc, int V>
NORMA_DEVICE Pack<Acc, V> normalised(const Pack<Acc, V>& x, const RowCoefficients<Config, V>& c, unsigned padded,
                                     const Norm& norm) {
  Pack<Acc, V> x_hat = make_pack<V>([&](int e) {
    if constexpr (Config::kFromOutput) {
      return (Config::kCentred ? x[e] - c.biases[e] : x[e]) * c.inverse_weights[e];
    } else {
      const StatsOf<Config>& s = c.stats;
      return Config::kCentred ? fma(fma(x[e], s.scale, -s.centre), s.r, -s.residue * s.r) : x[e] * s.scale * s.r;
    }
  });
  if constexpr (Config::kMaskOrSilu) clear(x_hat, norm.zero_padding || c.stats.count == 0 ? padded : 0);
  return x_hat;
}

/// y = x̂·γ + β, and then SiLU and the mask.
template <class Config, class Acc, int V>
NORMA_DEVICE Pack<Acc, V> output_of(const Pack<Acc, V>& x, const RowCoefficients<Config, V>& c, unsigned padded,
                                    const Norm& norm) {
  Pack<Acc, V> y = normalised<Config>(x, c, padded, norm);
  if constexpr (Config::kStep == Step::round) y = widen<Acc, typename Config::In, V>(narrow<typename Config::In>(y));
  each_element<V>([&](int e) { y[e] = Config::kCentred ? fma(y[e], c.weights[e], c.biases[e]) : y[e] * c.weights[e]; });
  if constexpr (Config::kMaskOrSilu) {
    if (norm.silu) each_element<V>([&](int e) { y[e] *= quick_sigmoid(y[e]); });
    clear(y, norm.zero_padding ? padded : 0);
  }
  return y;
}

/// x̂, and the dy that reaches the affine part.
template <class Acc, int V>
struct GradInputs {
  Pack<Acc, V> x_hat, dy;

  NORMA_DEVICE GradInputs only(unsigned valid) {
    clear(x_hat, valid ^ kAll<V>);
    clear(dy, valid ^ kAll<V>);
    return *this;
  }
};

template <class Config, class Acc, int V>
NORMA_DEVICE GradInputs<Acc, V> grad_inputs_of(const Pack<Acc, V>& x, Pack<Acc, V> dy,
                                               const RowCoefficients<Config, V>& c, unsigned padded, const Norm& norm) {
  Pack<Acc, V> x_hat = normalised<Config>(x, c, padded, norm);
  if constexpr (Config::kMaskOrSilu) {
    // Padding may hold anything, and 0·NaN is NaN.
    if (padded != 0) each_element<V>([&](int e) { x_hat[e] = (padded >> e & 1) != 0 && dy[e] == 0 ? 0 : x_hat[e]; });
    clear(dy, norm.zero_padding ? padded : 0);
    if (norm.silu) {
      each_element<V>([&](int e) {
        const Acc z = fma(x_hat[e], c.weights[e], c.biases[e]);
        dy[e] *= silu_slope(z, quick_sigmoid(z));
      });
    }
  }
  return {x_hat, dy};
}

/// dx = r·(g − offset − x̂·slope), with g = dy·γ. A padded element has no part in the statistics.
template <class Config, class Acc>
NORMA_DEVICE Acc input_grad_of(Acc g, Acc x_hat, DxTerms<Acc> terms, const StatsOf<Config>& stats,
                               bool padded = false) {
  return (padded ? g : fma(-x_hat, terms.slope, Config::kCentred ? g - terms.offset : g)) * stats.r * stats.scale;
}

}  // namespace norma::gpu
