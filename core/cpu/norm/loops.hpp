// The loops that the norms' arithmetic runs in.
#pragma once

#include <algorithm>
#include <array>

#include "core/cpu/norm/pack.hpp"
#include "core/cpu/norm/support.hpp"

HWY_BEFORE_NAMESPACE();
namespace norma::cpu::HWY_NAMESPACE {

/// Where a loop writes.
template <class T>
struct Target {
  T* data;
  bool bypass_cache;

  HWY_INLINE Target operator+(int64_t count) const { return {data + count, bypass_cache}; }
};

/// Memory of `Count` tensors that a later loop will need. Asking for it from inside this one keeps the bus busy during
/// arithmetic.
template <int Count>
struct Upcoming {
  std::array<std::uintptr_t, Count> addresses;  // they may lie past their tensors' ends
  int64_t element_bytes;                        // fetched for each element of this loop

  /// The share of `count` elements of T, from the i-th on.
  template <class T>
  HWY_INLINE void fetch(int64_t i, int64_t count) const {
    for (int64_t k = 0; k < count; k += kCacheLine / sizeof(T)) {
      for (const std::uintptr_t address : addresses) {
        // NOLINTNEXTLINE(performance-no-int-to-ptr)
        __builtin_prefetch(reinterpret_cast<const void*>(address + (i + k) * element_bytes), 0, 2);
      }
    }
  }
};

// Neither loop below touches memory outside its run. After the whole packs come single vectors; the last one ends
// where the run ends, and so may overlap the one before. A run that is shorter than a vector goes lane by lane.
// Unrolling those short loops would only add code.
template <class T, int N>
using Vectors = Pack<hn::ScalableTag<Wide<T>>, N>;
template <class T>
using OneLane = Pack<hn::CappedTag<Wide<T>, 1>, 1>;
inline constexpr int kPacked = 4;

template <class T>
inline constexpr int64_t kShortestUnaligned = 16 * kCacheLine / sizeof(T);

/// The elements of a run that are written in whole packs.
struct Packed {
  int64_t first, last;
  bool bypass_cache;
};

/// Only whole cache lines gain from the bypass, and no other store may touch them. So a run that does not start and
/// end on a line keeps at least a vector at each such end, or goes without the bypass if it is short.
template <class T>
HWY_INLINE Packed packed_part(int64_t count, Target<T> target) {
  constexpr int64_t kSize = Vectors<T, kPacked>::kSize, kLanes = Vectors<T, 1>::kLanes;
  constexpr int64_t kLine = kCacheLine / sizeof(T);
  const int64_t past_line = reinterpret_cast<std::uintptr_t>(target.data) / sizeof(T) % kLine;
  const bool unaligned = (past_line | count % kLine) != 0;
  if (!target.bypass_cache || !unaligned || count < kShortestUnaligned<T>) {
    return {0, count & -kSize, target.bypass_cache && !unaligned};
  }
  const int64_t first = past_line == 0 ? 0 : round_up(past_line + kLanes, kLine) - past_line;
  const int64_t last = first + ((count - kLanes - first) & -std::max(kSize, kLine));
  for (const int64_t i : {first - 1, last, count - 1}) __builtin_prefetch(target.data + std::max<int64_t>(i, 0), 1);
  return {first, last, true};
}

/// target[i] = body(P{}, i), which is a pack P. The target must not be among the body's inputs.
template <class T, int Fetched, class Body>
void transform(int64_t count, Target<T> target, Upcoming<Fetched> upcoming, Body body) {
  using Whole = Vectors<T, kPacked>;
  if (HWY_UNLIKELY(count < Whole::kLanes)) {
#pragma GCC unroll 1
    for (int64_t i = 0; i < count; ++i) body(OneLane<T>{}, i).store(target.data + i);
    return;
  }
  const Packed packed = packed_part<T>(count, target);
  // Without the bypass, a line is read before it is written.
  const Upcoming<1> later_target{{reinterpret_cast<std::uintptr_t>(target.data) + kAheadBytes}, sizeof(T)};
  for (int64_t i = packed.first; i < packed.last; i += Whole::kSize) {
    upcoming.template fetch<T>(i, Whole::kSize);
    if (!packed.bypass_cache) later_target.fetch<T>(i, Whole::kSize);
    body(Whole{}, i).store(target.data + i, packed.bypass_cache);
  }
#pragma GCC unroll 1
  for (int64_t i = packed.first > 0 ? 0 : packed.last; i < count;) {
    const int64_t start = std::min(i, (i < packed.first ? packed.first : count) - Whole::kLanes);
    body(Vectors<T, 1>{}, start).store(target.data + start);
    i = start + Whole::kLanes == packed.first ? packed.last : start + Whole::kLanes;
  }
}

/// Calls body(P{}, i, fresh, first, second), which adds packs P to two running sums of `Chains` vectors, and returns
/// their totals as Sums. fresh(pack) clears the lanes that an earlier call has seen.
template <template <class> class Sums, class T, int Chains, int Fetched, class Body>
HWY_INLINE Sums<Wide<T>> accumulate(int64_t count, Upcoming<Fetched> upcoming, Body body) {
  using Whole = Vectors<T, kPacked>;
  const auto all_fresh = [](auto values) NORMA_IN_LOOP { return values; };
  if (HWY_UNLIKELY(count < Whole::kLanes)) {
    auto first = OneLane<T>::all(0), second = first;
#pragma GCC unroll 1
    for (int64_t i = 0; i < count; ++i) body(OneLane<T>{}, i, all_fresh, first, second);
    return {first.total(), second.total()};
  }
  auto first = Vectors<T, Chains>::all(0), second = first;
  const int64_t packed = count & -Whole::kSize;
  for (int64_t i = 0; i < packed; i += Whole::kSize) {
    upcoming.template fetch<T>(i, Whole::kSize);
    body(Whole{}, i, all_fresh, first, second);
  }
#pragma GCC unroll 1
  for (int64_t i = packed; i < count; i += Whole::kLanes) {
    const int64_t start = std::min(i, count - Whole::kLanes);
    const auto fresh = [seen = i - start](Vectors<T, 1> values) NORMA_IN_LOOP -> Vectors<T, 1> {
      return {{hn::IfThenZeroElse(hn::FirstN(hn::ScalableTag<Wide<T>>(), seen), values[0])}};
    };
    body(Vectors<T, 1>{}, start, fresh, first, second);
  }
  return {first.total(), second.total()};
}

}  // namespace norma::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
