// The norms' arithmetic on a span: a run of wide values that is short enough to stay in the L1 cache.
// Highway includes this once for each target.
#if defined(NORMA_CPU_NORM_SPAN_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef NORMA_CPU_NORM_SPAN_INL
#undef NORMA_CPU_NORM_SPAN_INL
#else
#define NORMA_CPU_NORM_SPAN_INL
#endif

#include <array>

#include "core/cpu/convert-inl.hpp"
#include "core/cpu/norm_support.hpp"

HWY_BEFORE_NAMESPACE();
namespace norma::cpu::HWY_NAMESPACE {

inline constexpr int64_t kSpan = 1024;

template <class T>
struct alignas(64) Buffer : std::array<T, kSpan> {};

/// Calls body(d, i) for whole vectors, and then for single lanes.
template <class A, class Body>
HWY_INLINE void each(int64_t count, Body body) {
  const hn::ScalableTag<A> d;
  const auto lanes = static_cast<int64_t>(hn::Lanes(d));
  int64_t i = 0;
  for (; i + lanes <= count; i += lanes) body(d, i);
  for (; i < count; ++i) body(hn::CappedTag<A, 1>(), i);
}

/// Calls body(d, i, first, second), which adds to two vectors, and returns their totals.
template <class A, class Body>
HWY_INLINE Pair<A> sum_each(int64_t count, Body body) {
  const hn::ScalableTag<A> d;
  const hn::CappedTag<A, 1> one;
  const auto lanes = static_cast<int64_t>(hn::Lanes(d));
  auto first = hn::Zero(d), second = first, first_odd = first, second_odd = first;
  auto first_tail = hn::Zero(one), second_tail = first_tail;
  int64_t i = 0;
  for (; i + 2 * lanes <= count; i += 2 * lanes) {
    body(d, i, first, second);
    body(d, i + lanes, first_odd, second_odd);
  }
  for (; i + lanes <= count; i += lanes) body(d, i, first, second);
  for (; i < count; ++i) body(one, i, first_tail, second_tail);
  return {hn::GetLane(hn::SumOfLanes(d, hn::Add(first, first_odd))) + hn::GetLane(first_tail),
          hn::GetLane(hn::SumOfLanes(d, hn::Add(second, second_odd))) + hn::GetLane(second_tail)};
}

// A coefficient is one value for the whole span, or a pointer to one for each element.
template <class D, std::floating_point A>
HWY_INLINE auto load(D d, A value, int64_t /*i*/) {
  return hn::Set(d, value);
}
template <class D, class A>
HWY_INLINE auto load(D d, const A* values, int64_t i) {
  return hn::LoadU(d, values + i);
}
template <std::floating_point A>
HWY_INLINE A at(A value, int64_t /*i*/) {
  return value;
}
template <class A>
HWY_INLINE A at(const A* values, int64_t i) {
  return values[i];
}

/// Memory that a later loop will need. Asking for it from inside this one keeps the bus busy during arithmetic.
struct Upcoming {
  std::uintptr_t address = reinterpret_cast<std::uintptr_t>(&kSpan);  // it may lie past its tensor's end
  int64_t element_bytes = 0;

  static Upcoming at(const void* tensor, DType dtype, int64_t offset) {
    if (tensor == nullptr) return {};
    return {reinterpret_cast<std::uintptr_t>(tensor) + offset * size_of(dtype), size_of(dtype)};
  }
  HWY_INLINE void fetch(int64_t i) const {
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    __builtin_prefetch(reinterpret_cast<const void*>(address + i * element_bytes), 0, 2);
  }
};

/// The fields of Stats, as coefficients.
template <class C>
struct Normaliser {
  C scale, centre, residue, r;

  template <bool Centred, class D, class A>
  HWY_INLINE auto apply(D d, const A* x, int64_t i) const {
    if constexpr (!Centred) return hn::Mul(hn::Mul(load(d, x, i), load(d, scale, i)), load(d, r, i));
    const auto deviation = hn::MulSub(load(d, x, i), load(d, scale, i), load(d, centre, i));
    return hn::Mul(hn::Sub(deviation, load(d, residue, i)), load(d, r, i));
  }
};

/// A span's values as a source for measure().
template <class A>
struct SpanSource {
  const A* x;
  int64_t count;
  Upcoming upcoming;

  Pair<A> total(A scale) const {
    const Pair<A> sums = sum_each<A>(count, [*this, scale](auto d, int64_t i, auto& sum, auto& /*unused*/)
                                                HWY_ATTR { sum = hn::MulAdd(load(d, x, i), hn::Set(d, scale), sum); });
    return {sums.first, A(count)};
  }
  Pair<A> deviations(A scale, A centre) const {
    return sum_each<A>(count, [*this, scale, centre](auto d, int64_t i, auto& sum, auto& squares) HWY_ATTR {
      upcoming.fetch(i);
      const auto deviation = hn::MulSub(load(d, x, i), hn::Set(d, scale), hn::Set(d, centre));
      sum = hn::Add(sum, deviation);
      squares = hn::MulAdd(deviation, deviation, squares);
    });
  }
  static bool any(bool flag) { return flag; }
};

/// One span of the problem. S is the coefficient type of its statistics, and W that of its parameters.
template <class A, bool Centred, class S, class W>
struct Span {
  const Norm& norm;
  int64_t count;
  Normaliser<S> normaliser;
  W weight, bias;
  const std::uint8_t* padded;  // null if no element is
  bool all_padding;            // of its sample
  Pair<Upcoming> upcoming = {};

  void forward(const A* x, A* y) const {
    each<A>(count, [*this, x, y](auto d, int64_t i) HWY_ATTR {
      upcoming.first.fetch(i);
      const auto normal = normaliser.template apply<Centred>(d, x, i);
      hn::StoreU(
          Centred ? hn::MulAdd(normal, load(d, weight, i), load(d, bias, i)) : hn::Mul(normal, load(d, weight, i)), d,
          y + i);
    });
    for (int64_t i = 0; all_padding && i < count; ++i) y[i] = at(bias, i);
    if (norm.silu) {
      for (int64_t i = 0; i < count; ++i) y[i] *= math::sigmoid(y[i]);
    }
    if (norm.zero_padding) clear_padding(y, y);
  }

  /// What backward sums and maps: x̂ = normaliser(x), and the dy that reaches the affine part.
  struct Terms {
    const A* x;
    const A* dy;
    bool normalised;  // x already holds x̂
  };

  /// The plain case goes on with its input as it is. The others are worked out in the buffers.
  Terms prepare(const A* x, const A* dy, bool from_output, A* normal, A* inner_dy) const {
    if (from_output) {
      for (int64_t i = 0; i < count; ++i) normal[i] = (Centred ? x[i] - at(bias, i) : x[i]) / at(weight, i);
      return {normal, dy, true};
    }
    if (!Centred || (padded == nullptr && !norm.silu)) return {x, dy, false};
    each<A>(count, [*this, x, normal](auto d, int64_t i)
                       HWY_ATTR { hn::StoreU(normaliser.template apply<Centred>(d, x, i), d, normal + i); });
    if (norm.zero_padding || all_padding) clear_padding(normal, normal);
    if (norm.zero_padding && clear_padding(dy, inner_dy)) dy = inner_dy;
    if (!norm.silu) return {normal, dy, true};
    for (int64_t i = 0; i < count; ++i) {
      const A z = normal[i] * at(weight, i) + at(bias, i);
      inner_dy[i] = dy[i] * math::silu_slope(z, math::sigmoid(z));
    }
    return {normal, inner_dy, true};
  }

  /// With one weight: {Σdy, Σdy·x̂}. With one for each element: {Σg, Σg·x̂}, where g = dy·weight, and it adds
  /// dy·x̂ and dy to `dweight` and `dbias`, unless they are null.
  Pair<A> sums(const Terms terms, A* dweight, A* dbias) const {
    return sum_each<A>(count, [=, *this](auto d, int64_t i, auto& sum, auto& weighted) HWY_ATTR {
      upcoming.first.fetch(i);
      const auto normal = normal_of(d, terms, i);
      auto g = load(d, terms.dy, i);
      if constexpr (std::is_pointer_v<W>) {
        if (dweight != nullptr) hn::StoreU(hn::MulAdd(g, normal, hn::LoadU(d, dweight + i)), d, dweight + i);
        if (Centred && dbias != nullptr) hn::StoreU(hn::Add(g, hn::LoadU(d, dbias + i)), d, dbias + i);
        g = hn::Mul(g, load(d, weight, i));
      }
      sum = hn::Add(sum, g);
      weighted = hn::MulAdd(g, normal, weighted);
    });
  }

  void backward(const Terms terms, Pair<S> projection, A* dx) const {
    each<A>(count, [=, *this](auto d, int64_t i) HWY_ATTR {
      upcoming.first.fetch(i);
      upcoming.second.fetch(i);
      auto g = hn::Mul(load(d, terms.dy, i), load(d, weight, i));
      if constexpr (Centred) g = hn::Sub(g, load(d, projection.first, i));
      g = hn::NegMulAdd(normal_of(d, terms, i), load(d, projection.second, i), g);
      hn::StoreU(hn::Mul(hn::Mul(g, load(d, normaliser.r, i)), load(d, normaliser.scale, i)), d, dx + i);
    });
    if (padded == nullptr) return;
    // A padded element has no part in the statistics.
    for (int64_t i = 0; i < count; ++i) {
      const A direct = terms.dy[i] * at(weight, i) * at(normaliser.r, i) * at(normaliser.scale, i);
      dx[i] = padded[i] != 0 ? direct : dx[i];
    }
    if (norm.zero_padding || all_padding) clear_padding(dx, dx);
  }

 private:
  template <class D>
  HWY_INLINE auto normal_of(D d, const Terms& terms, int64_t i) const {
    return terms.normalised ? load(d, terms.x, i) : normaliser.template apply<Centred>(d, terms.x, i);
  }

  /// Writes `to` only if there is padding, and says so.
  bool clear_padding(const A* from, A* to) const {
    if (padded == nullptr) return false;
    for (int64_t i = 0; i < count; ++i) {
      const A value = from[i];
      to[i] = padded[i] != 0 ? 0 : value;
    }
    return true;
  }
};

/// Calls visit(A{}, std::bool_constant<Centred>{}).
template <class Visit>
void with_variant(const Norm& norm, Visit visit) {
  with_wide_float_type(
      norm.x_dtype, [&](auto type) { norm.centred ? visit(type, std::true_type{}) : visit(type, std::false_type{}); });
}

inline Array elements(const void* data, DType dtype, int64_t offset) {
  return Array{const_cast<void*>(data), dtype} + offset;
}

}  // namespace norma::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
