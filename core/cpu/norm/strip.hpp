// The norms' arithmetic on a strip: neighbouring elements that one vector loop takes.
#pragma once

#include "core/cpu/norm/loops.hpp"

HWY_BEFORE_NAMESPACE();
namespace norma::cpu::HWY_NAMESPACE {

// A coefficient is one value for the whole strip, or a pointer to one for each element.
template <class P, std::floating_point A>
HWY_INLINE P load(P /*pack*/, A value, int64_t /*i*/) {
  return P::all(value);
}
template <class P, class T>
HWY_INLINE P load(P /*pack*/, const T* values, int64_t i) {
  return P::load(values + i);
}

/// A strip's valid values as a source for compute_moments().
template <class T, bool Centred>
struct StripSource {
  using A = Wide<T>;

  const T* x;
  int64_t count;
  Padding padding;
  Upcoming<1> upcoming;

  /// An estimate from the first few values saves a pass. It costs at most one bit of the variance: compute_moments()
  /// repeats if the centre is a standard deviation off.
  SumAndCount<A> total(A scale) const {
    constexpr int64_t kSample = 16;
    if (padding.mask != nullptr || count < kSample || scale != 1) {
      return {sums_of_any(x, count, padding.mask, scale, 0).sum, A(count - padding.count)};
    }
    return {Vectors<T, kSample / Vectors<T, 1>::kLanes>::load(x).total() * (A(count) / kSample), A(count)};
  }
  DeviationSums<A> deviations(A scale, A centre) const {
    if (padding.mask != nullptr || scale != 1) return sums_of_any(x, count, padding.mask, scale, centre);
    return sums(x, count, upcoming, [&](auto values, int64_t /*i*/) NORMA_IN_LOOP {
      return Centred ? values - values.all(centre) : values;
    });
  }
  static bool any(bool flag) { return flag; }

  HWY_NOINLINE static DeviationSums<A> sums_of_any(const T* x, int64_t count, const std::uint8_t* mask, A scale,
                                                   A centre) {
    return sums(x, count, Upcoming<0>{}, [&](auto values, int64_t i) NORMA_IN_LOOP {
      const auto deviation = mul_add(values, values.all(scale), values.all(-centre));
      return mask != nullptr ? select(mask + i, values.all(0), deviation) : deviation;
    });
  }

  template <int Fetched, class Deviation>
  HWY_INLINE static DeviationSums<A> sums(const T* x, int64_t count, Upcoming<Fetched> upcoming,
                                          Deviation deviation_of) {
    return accumulate<DeviationSums, T, kPacked>(
        count, upcoming, [&](auto p, int64_t i, auto fresh, [[maybe_unused]] auto& sum, auto& squares) NORMA_IN_LOOP {
          const auto deviation = fresh(deviation_of(p.load(x + i), i));
          if constexpr (Centred) add_to(sum, deviation);
          add_product_to(squares, deviation, deviation);
        });
  }
};

/// Stats as coefficients: x̂ = (x·scale - centre)·r + shift.
template <class C>
struct Normaliser {
  C scale, minus_centre, r, shift;
};

template <class A, bool Centred>
HWY_INLINE Normaliser<A> normaliser_of(const Stats<A, Centred>& stats) {
  return {stats.scale, -stats.centre, stats.r, -stats.residue * stats.r};
}

/// What a strip may need beyond the plain formulas.
struct Extras {
  const std::uint8_t* padded;  // null if no element is
  bool zero_padding;
  bool all_padding;  // of its sample
  bool masked;       // whether the norm has a mask at all
  bool silu;
  bool from_output = false;
  bool relu = false;
};

/// One strip of the problem. S is the coefficient type of its statistics, and W that of its parameters. A plain strip
/// has no extras: even a branch around them would take registers from its loops.
template <class T, bool Centred, bool Plain, class S, class W>
struct RowStrip {
  using A = Wide<T>;

  int64_t count;
  Normaliser<S> normaliser;
  W weight, bias;
  Extras extras;

  void forward(const T* x, Target<T> y, Upcoming<1> upcoming) const {
    transform(count, y, upcoming, [&](auto p, int64_t i) NORMA_IN_LOOP {
      auto z = affine(x_hat_at(p, x, i), i);
      if constexpr (kMaskOrSilu) {
        if (extras.silu) z = silu(z).value;
        if (extras.relu) z = zero_unless_positive(z, z);
      }
      return clear_padding(extras.zero_padding, z, i);
    });
  }

  /// With one weight: {Σdy, Σdy·x̂}. With one for each element: {Σg, Σg·x̂}, where g = dy·weight, and it adds
  /// dy·x̂ and dy to `dweight` and `dbias`, unless they are null.
  GradSums<A> sums(const T* x, const T* dy, A* dweight, A* dbias, Upcoming<2> upcoming) const {
    return accumulate<GradSums, T, 2>(
        count, upcoming, [&](auto p, int64_t i, auto fresh, [[maybe_unused]] auto& sum, auto& weighted) NORMA_IN_LOOP {
          const auto x_hat = as_dy_meets(dy, backward_x_hat_at(p, x, i), i);
          auto g = fresh(inner_dy_at(dy, x_hat, i));
          if constexpr (std::is_pointer_v<W>) {
            if (dweight != nullptr) mul_add(g, x_hat, p.load(dweight + i)).store(dweight + i);
            if (Centred && dbias != nullptr) (g + p.load(dbias + i)).store(dbias + i);
            g = g * load(p, weight, i);
          }
          if constexpr (Centred) add_to(sum, g);
          add_product_to(weighted, g, x_hat);
        });
  }

  /// dx = r·(g + negated.offset + x̂·negated.slope), plus `dsum` unless that is null.
  void backward(const T* x, const T* dy, DxTerms<S> negated, const T* dsum, Target<T> dx, Upcoming<2> upcoming) const {
    transform(count, dx, upcoming, [&](auto p, int64_t i) NORMA_IN_LOOP {
      const auto x_hat = backward_x_hat_at(p, x, i);
      const auto g = inner_dy_at(dy, as_dy_meets(dy, x_hat, i), i) * load(p, weight, i);
      auto result = mul_add(x_hat, load(p, negated.slope, i), Centred ? g + load(p, negated.offset, i) : g);
      // A padded element has no part in the statistics.
      result = where_padded(true, g, result, i);
      result = result * load(p, normaliser.r, i) * load(p, normaliser.scale, i);
      if (dsum != nullptr) result = result + load(p, dsum, i);
      return clear_padding(extras.zero_padding || extras.all_padding, result, i);
    });
  }

 private:
  // Code for the extras stands under `if constexpr`. GCC would otherwise inline all of it before it drops any.
  static constexpr bool kMaskOrSilu = Centred && !Plain;

  template <class P>
  HWY_INLINE P where_padded([[maybe_unused]] bool applies, [[maybe_unused]] P padded, P values,
                            [[maybe_unused]] int64_t i) const {
    if constexpr (kMaskOrSilu) {
      if (extras.padded != nullptr && applies) return select(extras.padded + i, padded, values);
    }
    return values;
  }

  template <class P>
  HWY_INLINE P clear_padding(bool clear, P values, int64_t i) const {
    return where_padded(clear, P::all(0), values, i);
  }

  template <class P>
  HWY_INLINE P affine(P x_hat, int64_t i) const {
    if constexpr (Centred) {
      return mul_add(x_hat, load(P{}, weight, i), load(P{}, bias, i));
    } else {
      return x_hat * load(P{}, weight, i);
    }
  }

  template <class P>
  HWY_INLINE P x_hat_at(P p, const T* x, int64_t i) const {
    if constexpr (Centred) {
      const P deviation = mul_add(load(p, x, i), load(p, normaliser.scale, i), load(p, normaliser.minus_centre, i));
      const P x_hat = mul_add(deviation, load(p, normaliser.r, i), load(p, normaliser.shift, i));
      return clear_padding(extras.zero_padding || extras.all_padding, x_hat, i);
    } else {
      return load(p, x, i) * load(p, normaliser.scale, i) * load(p, normaliser.r, i);
    }
  }

  template <class P>
  HWY_INLINE P backward_x_hat_at(P p, const T* saved, int64_t i) const {
    if constexpr (!Plain) {
      if (extras.from_output)
        return (Centred ? load(p, saved, i) - load(p, bias, i) : load(p, saved, i)) / load(p, weight, i);
    }
    return x_hat_at(p, saved, i);
  }

  /// Padding may hold anything, so under a mask a dy of zero meets an x̂ of zero. For a valid element that is the same.
  template <class P>
  HWY_INLINE P as_dy_meets([[maybe_unused]] const T* dy, P x_hat, [[maybe_unused]] int64_t i) const {
    if constexpr (kMaskOrSilu) {
      if (extras.masked) return zero_where_zero(P::load(dy + i), x_hat);
    }
    return x_hat;
  }

  /// The dy that reaches the affine part.
  template <class P>
  HWY_INLINE P inner_dy_at(const T* dy, [[maybe_unused]] P x_hat, int64_t i) const {
    P values = P::load(dy + i);
    if constexpr (kMaskOrSilu) {
      if (extras.silu) values = values * silu(affine(x_hat, i)).slope;
      if (extras.relu) values = zero_unless_positive(affine(x_hat, i), values);
    }
    return clear_padding(extras.zero_padding, values, i);
  }
};

/// Calls visit(T{}, std::bool_constant<Centred>{}, std::bool_constant<Plain>{}), where T is the type that the loops
/// load and store. Loops for the 16-bit types and for plain strips are compiled only where speed matters most.
template <class Visit>
void with_variant(const Norm& norm, bool plain, Visit visit) {
  const auto with_flags = [&]<class T>(T type) {
    const auto with_centring = [&](auto is_plain) {
      norm.centred ? visit(type, std::true_type{}, is_plain) : visit(type, std::false_type{}, is_plain);
    };
    if constexpr (kHalfVectors && !std::is_same_v<T, double>) {
      if (plain) return with_centring(std::true_type{});
    }
    with_centring(std::false_type{});
  };
  if constexpr (kHalfVectors) {
    with_float_type(norm.x_dtype, with_flags);
  } else {
    with_wide_float_type(norm.x_dtype, with_flags);
  }
}

}  // namespace norma::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
