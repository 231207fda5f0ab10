// A batch of rows as the loops of a norm with steps see it.
#pragma once

#include "core/cpu/norm/loops.hpp"

HWY_BEFORE_NAMESPACE();
namespace norma::cpu::HWY_NAMESPACE {

/// Contiguous rows of a tensor. A branch on the dtype for each pack costs little, and lets one loop take any mix.
template <class A>
struct Rows {
  static constexpr bool kHasHalves = kHalfVectors && std::is_same_v<A, float>;
  static bool takes(DType dtype) { return dtype == dtype_of<A>() || (kHasHalves && size_of(dtype) == 2); }

  Array array;
  int64_t step;
  int64_t ahead = 0;  // bytes to the same place in the next batch, which each access fetches

  template <class P>
  HWY_INLINE P load(P p, int64_t row, int64_t i) const {
    return visit<P>(row * step + i, [&](const auto* at) NORMA_IN_LOOP { return p.load(at); });
  }
  template <class P>
  HWY_INLINE void store(P values, int64_t row, int64_t i) const {
    visit<P>(row * step + i, [&](auto* at) NORMA_IN_LOOP { values.store(at); });
  }
  template <class P, class Access>
  HWY_INLINE auto visit(int64_t offset, Access access) const {
    const auto at = [&](auto* first) NORMA_IN_LOOP {
      prefetch(first + offset, ahead, P::kSize * sizeof *first);
      return access(first + offset);
    };
    if constexpr (kHasHalves) {
      if (array.dtype != DType::f32) return array.dtype == DType::bf16 ? at(array.as<BF16>()) : at(array.as<F16>());
    }
    return at(array.as<A>());
  }
};

/// Calls body(P{}, i) for the packs P of A from `first` on. The last vector may reach past `last`.
template <class A, class Body>
HWY_INLINE void along(int64_t first, int64_t last, Body body) {
  using Whole = Vectors<A, kPacked>;
  for (; first + Whole::kSize <= last; first += Whole::kSize) body(Whole{}, first);
#pragma GCC unroll 1
  for (; first < last; first += Whole::kLanes) body(Vectors<A, 1>{}, first);
}

/// Σa and Σa·b over a row, where terms(P{}, i) gives the packs {a, b}.
template <class A, class Terms>
HWY_INLINE std::array<A, 2> sum_along(int64_t width, Terms terms) {
  constexpr int64_t kLanes = Vectors<A, 1>::kLanes, kStrip = 512 * kLanes;  // keeps the chains of sums short
  std::array<double, 2> totals = {};
  for (int64_t start = 0; start < width; start += kStrip) {
    auto sum = Vectors<A, 2>::all(0), products = sum;
    along<A>(start, std::min(width, start + kStrip), [&]<class P>(P p, int64_t i) NORMA_IN_LOOP {
      auto [a, b] = terms(p, i);
      if constexpr (P::kSize == kLanes) {
        const auto inside = hn::FirstN(hn::ScalableTag<A>(), std::min(width - i, kLanes));
        a = {hn::IfThenElseZero(inside, a[0])}, b = {hn::IfThenElseZero(inside, b[0])};
      }
      add_to(sum, a);
      add_product_to(products, a, b);
    });
    totals = {totals[0] + sum.total(), totals[1] + products.total()};
  }
  return {A(totals[0]), A(totals[1])};
}

/// Each round moves the lowest bit of an element's index to the top, so that rows and columns end up exchanged.
template <int Left, class D, int N>
HWY_INLINE Pack<D, N> transposed(Pack<D, N> square) {
  if constexpr (Left > 1) {
    return transposed<Left / 2>(square.generate([&](int k) NORMA_IN_LOOP {
      const auto low = square[2 * k % N], high = square[2 * k % N + 1];
      return k < N / 2 ? ConcatEven(D(), high, low) : ConcatOdd(D(), high, low);
    }));
  }
  return square;
}

/// Copies the columns of `from` to the rows of `to`. Each side needs a vector's lanes, since the last squares overlap.
template <class A>
HWY_NOINLINE HWY_FLATTEN void transpose(Rows<A> from, Rows<A> to, int64_t rows, int64_t columns) {
  using One = Vectors<A, 1>;
  for (int64_t row = 0; row < rows; row += One::kLanes) {
    for (int64_t column = 0; column < columns; column += One::kLanes) {
      const int64_t top = std::min(row, rows - One::kLanes), left = std::min(column, columns - One::kLanes);
      const auto square = transposed<One::kLanes>(
          Vectors<A, One::kLanes>::generate([&](int k) NORMA_IN_LOOP { return from.load(One{}, top + k, left)[0]; }));
#pragma GCC unroll 16
      for (int k = 0; k < One::kLanes; ++k) to.store(One{square[k]}, left + k, top);
    }
  }
}

}  // namespace norma::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
