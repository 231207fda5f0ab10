// How a group's mean and variance are found and saved. Every norm kernel on both back ends uses this file.
#pragma once

#include <cstring>

#include "core/backend/norm.hpp"
#include "core/backend/sums.hpp"

namespace norma::backend {

/// The moments of some values after they are multiplied by `scale`. Their mean is centre + residue: one number
/// is too coarse when the mean is far larger than the spread.
template <class A>
struct Moments {
  A count = 0, centre = 0, residue = 0;
  A squares = 0;  // of the deviations from the mean
  A scale = 1;
};

template <class A>
NORMA_INLINE A scale_needed(const Moments<A>& moments, const Norm& norm) {
  using R = Rescale<A>;
  if (!(moments.squares <= std::numeric_limits<A>::max())) return R::kDown;
  if (moments.squares >= R::kTinySquares || std::abs(moments.centre) >= R::kTinyMean) return 1;
  return norm.as<A>().floor < R::kTinySquares ? R::kUp : 1;
}

/// Finds moments in two passes, and in more for hard input. The source is elements or the moments of slices, read
/// by one thread or by many. It offers:
///   total(scale)               the SumAndCount of x·scale; the sum only sets the first centre, so a guess will do
///   deviations(scale, centre)  the DeviationSums of d = x·scale - centre
///   any(flag)                  whether a thread that shares its barriers needs another pass
template <class A, bool Centred, class Source>
NORMA_INLINE Moments<A> compute_moments(Source&& source, const Norm& norm) {
  Moments<A> moments;
  for (bool rescaled = false;; rescaled = true) {
    A share = 0;
    if constexpr (Centred) {
      const SumAndCount<A> total = source.total(moments.scale);
      moments.count = total.count;
      share = moments.count > 0 ? reciprocal(moments.count) : 0;
      moments.centre = total.sum * share;
    }
    for (int moves = 0;; ++moves) {
      const DeviationSums<A> sums = source.deviations(moments.scale, moments.centre);
      moments.squares = sums.squares;
      if constexpr (!Centred) break;
      moments.residue = sums.sum * share;
      const A excess = moments.residue * sums.sum;
      moments.squares = sums.squares - excess;
      // After a bad guess, or in a nearly constant group, the centre's error outweighs the spread: move it and repeat.
      const bool off_centre = moves < 3 && sums.sum != 0 && 2 * excess >= sums.squares;
      if (!source.any(off_centre)) break;
      if (off_centre) moments.centre += moments.residue;
    }
    const A scale = rescaled ? moments.scale : scale_needed(moments, norm);
    if (!source.any(scale != moments.scale)) break;
    moments.scale = scale;
  }
  if (Centred && moments.squares <= 0) {
    // A constant group's r comes from eps alone, which a small scale would flush to zero.
    moments.squares = 0;
    if (moments.scale < 1) moments = {moments.count, moments.centre * (1 / Rescale<A>::kDown), 0, 0, 1};
  }
  return moments;
}

/// The moments of a group's slices as a source for compute_moments(). Each thread of the thread group takes every
/// size()-th one, and adds in the type Total.
template <class A, class Total, class ThreadGroup, class Index = int64_t>
struct PartialMoments {
  const Moments<A>* partials;
  Index count;
  ThreadGroup& threads;

  NORMA_INLINE SumAndCount<A> total(A scale) const {
    Total sum = 0, elements = 0;
    NORMA_ROLLED
    for (Index i = threads.rank(); i < count; i += threads.size()) {
      sum += partials[i].centre * (scale * reciprocal(partials[i].scale)) * partials[i].count;
      elements += partials[i].count;
    }
    return threads.sum(SumAndCount<A>{A(sum), A(elements)});
  }
  NORMA_INLINE DeviationSums<A> deviations(A scale, A centre) const {
    Total sum = 0, squares = 0;
    NORMA_ROLLED
    for (Index i = threads.rank(); i < count; i += threads.size()) {
      const Moments<A> partial = partials[i];
      const A factor = scale * reciprocal(partial.scale);
      const A distance = (partial.centre * factor - centre) + partial.residue * factor;
      sum += partial.count * distance;
      squares += partial.squares * factor * factor + partial.count * distance * distance;
    }
    return threads.sum(DeviationSums<A>{A(sum), A(squares)});
  }
  NORMA_INLINE bool any(bool flag) const { return threads.any(flag); }
};

/// What turns x into x̂ = (x·scale - centre - residue)·r. The r of the formulas is r·scale.
/// Where eps takes the place of a shorter length, both r and scale are negative. That leaves x̂ as it is, and tells
/// dx_terms() without another register.
template <class A, bool Centred>
struct Stats {
  A centre = 0, residue = 0, r = 0, scale = 1;
  A count = 0;  // of the values that a centred norm has measured

  /// The values that save() writes if there is no padding mask.
  static constexpr int kUnmaskedFields = Centred ? 3 : 1;

  NORMA_INLINE static Stats of(const Moments<A>& moments, const Norm& norm) {
    const A scale = moments.scale;
    const A eps = norm.as<A>().eps * scale;
    const A count = is_masked(norm) ? moments.count : norm.as<A>().width;
    A r = 0;
    if (!Centred && norm.divisor == Divisor::clamped_length) {
      const A length = std::sqrt(moments.squares);
      if (length < eps) return {0, 0, -1 / eps, -scale, count};
      if (length != 0) r = 1 / length;
    } else if (count > 0) {
      const A share = !Centred && norm.divisor == Divisor::length ? 1 : reciprocal(count);
      const A square = moments.squares * share + eps * scale;
#ifdef __CUDA_ARCH__
      if (square != 0) r = rsqrt(square);
#else
      if (square != 0) r = 1 / std::sqrt(square);
#endif
    }
    return {moments.centre, moments.residue, r, scale, count};
  }

  /// Narrow rows make every saved byte count, so a rare scale is kept inside r: its sign says that there is one,
  /// and its last bit says which. Minus infinity stands for a clamped length, whose r follows from eps.
  NORMA_INLINE void save(void* stats, int64_t row, const Norm& norm) const {
    A* fields = static_cast<A*>(stats) + row * (Centred ? norm.stat_fields : 1);
    fields[0] = r;
    if (scale != 1 && r != 0) fields[0] = -bits_as<A>((bits_as<Bits>(r) & ~Bits{1}) | (scale > 1 ? 1 : 0));
    if (!Centred && scale < 0) fields[0] = -std::numeric_limits<A>::infinity();
    if (!Centred) return;
    fields[1] = centre;
    fields[2] = residue;
    if (is_masked(norm)) fields[3] = count;
  }

  NORMA_INLINE static Stats load(const void* stats, int64_t row, const Norm& norm) {
    const A* fields = static_cast<const A*>(stats) + row * (Centred ? norm.stat_fields : 1);
    Stats loaded{0, 0, fields[0], 1, norm.as<A>().width};
    if (Centred) loaded = {fields[1], fields[2], loaded.r, 1, is_masked(norm) ? fields[3] : loaded.count};
    if (std::signbit(loaded.r)) {
      loaded.scale = (bits_as<Bits>(loaded.r) & 1) != 0 ? Rescale<A>::kUp : Rescale<A>::kDown;
      loaded.r = -loaded.r;
      if (!Centred && loaded.r == std::numeric_limits<A>::infinity()) {
        loaded.r = -norm.as<A>().clamped_r;
        loaded.scale = -norm.as<A>().clamped_scale;
      }
    }
    return loaded;
  }

  /// The terms of dx, from the sums over the whole group.
  NORMA_INLINE DxTerms<A> dx_terms(GradSums<A> sums, const Norm& norm) const {
    if (Centred || norm.divisor == Divisor::root_mean_square) {
      const A share = count > 0 ? reciprocal(count) : 0;
      return {Centred ? sums.g * share : 0, sums.g_x_hat * share};
    }
    // Below the clamp, y is x / eps.
    return {0, scale < 0 ? 0 : sums.g_x_hat};
  }

 private:
  NORMA_INLINE static bool is_masked(const Norm& norm) { return Centred && norm.stat_fields == kMaxStatFields; }

  using Bits = std::conditional_t<std::is_same_v<A, float>, std::uint32_t, std::uint64_t>;
  /// std::bit_cast, which a kernel cannot call.
  template <class To, class From>
  NORMA_INLINE static To bits_as(From from) {
    To to = 0;
    memcpy(&to, &from, sizeof to);
    return to;
  }
};

}  // namespace norma::backend
