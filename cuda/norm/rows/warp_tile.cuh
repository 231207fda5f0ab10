// Which elements a warp and its crews own, and how those get to shared memory and their results out of it.
#pragma once

#include "cuda/norm/params.cuh"
#include "cuda/primitives/async_copy.cuh"

namespace norma::gpu {

/// A bit for each element of the pack at `at` that is in [begin, end).
template <int V>
NORMA_DEVICE unsigned valid_in(int at, int begin, int end) {
  return kAll<V> << min(max(begin - at, 0), V) & kAll<V> >> min(max(at + V - end, 0), V);
}

/// Calls body(at, kAll<V>) for this lane's share of the packs that are wholly in [begin, end).
template <int V, class Body>
NORMA_DEVICE void each_whole_pack(int begin, int end, int lane, int lanes, bool skewed, Body body) {
  const int first = (begin + V - 1) & -V, last = end & -V;
  // Eight neighbouring lanes read together. If they are in different crews, a skew starts each crew in other banks.
  int skew = skewed && lanes < 8 ? ((threadIdx.x & 7 & -lanes) * V - first) & (8 * V - 1) : 0;
  if (skew >= last - first) skew = 0;
#pragma unroll 1
  for (int at = first + lane * V + skew; at < last + skew; at += lanes * V) {
    body(skewed && at >= last ? at - (last - first) : at, kAll<V>);
  }
}

/// Calls body(at, valid) for the packs that hang over the ends, in the last lanes, which have the fewest others.
template <int V, class Body>
NORMA_DEVICE void each_edge_pack(int begin, int end, int lane, int lanes, Body body) {
  const int first = (begin + V - 1) & -V, last = end & -V;
#pragma unroll 1
  for (int edge = lanes - 1 - lane; edge < (first <= last ? 2 : 1); edge += lanes) {
    const int at = edge == 0 ? first - V : last;
    const unsigned valid = valid_in<V>(at, begin, end);
    if (valid != 0 && valid != kAll<V>) body(at, valid);
  }
}

/// A warp's stretch of the tensors. Offsets count elements from `base`, which is aligned to a pack.
template <class K>
struct Span {
  static constexpr int V = K::kVector;

  const RowPlan& plan;
  int64_t base;
  int first, last;
  char *stage, *results;

  /// Starts the copy of a tensor into the stage. Packs that hang over the span's ends are read whole, except at the
  /// end of the tensor.
  template <class T>
  NORMA_DEVICE void fetch(const void* tensor, int index) const {
    constexpr int kLap = 32 * V;
    const T* source = static_cast<const T*>(tensor) + base;
    T* target = area<T>(index);
    const bool at_end = is_ragged() && base + round_up(last, V) > plan.elements;
    const int whole = at_end ? last & -V : last;
    const auto copy = [&](bool async) {
      const T* from = keep_in_register(source + lane() * V);
      T* to = target + lane() * V;
#pragma unroll 1
      for (int left = whole - lane() * V; left > 0; left -= 4 * kLap, from += 4 * kLap, to += 4 * kLap) {
        each_element<4>([&](int i) {
          if (left > i * kLap) start_copy<T, V>(to + i * kLap, from + i * kLap, async);
        });
      }
    };
    K::kAligned || plan.async_copies ? copy(true) : copy(false);
    if (at_end && whole + lane() < last) target[whole + lane()] = load_past_l1(source + whole + lane());
  }

  /// Has L2 fetch the same span of a later row.
  template <class T>
  NORMA_DEVICE void look_ahead(const void* tensor) const {
    if (K::kWhole || plan.lookahead == 0) return;
    constexpr int kLine = kLineBytes / sizeof(T);
    const int64_t start = base + plan.lookahead;
    const auto count = static_cast<int>(max(min(int64_t{last}, plan.elements - start), int64_t{0}));
#pragma unroll 1
    for (int at = lane() * kLine; at < count; at += 32 * kLine)
      prefetch_line_to_l2(static_cast<const T*>(tensor) + start + at);
  }

  template <class T>
  NORMA_DEVICE T* area(int index) const {
    return reinterpret_cast<T*>(stage + index * plan.tensor_bytes);
  }
  template <class A, class T, int Width = K::kPack>
  NORMA_DEVICE Pack<A, Width> staged(int index, int at) const {
    return load_pack<A, T, Width>(area<T>(index) + at);
  }

  template <class T>
  NORMA_DEVICE T* start_in(void* tensor) const {
    return keep_in_register(static_cast<T*>(tensor) + base);
  }

  /// `start` is from start_in(). A caller that knows that the results are not gathered says `direct`.
  template <class T, class A, int Width>
  NORMA_DEVICE void store(T* start, int at, const Pack<A, Width>& values, unsigned valid, bool direct = false) const {
    const Raw<T, Width> raw = narrow<T>(values);
    if (!direct && gathers()) {
      store_raw<T, Width, Space::shared>(reinterpret_cast<T*>(results) + at, raw, valid);
    } else {
      store_raw<T, Width>(start + at, raw, valid);
    }
  }

  /// Writes what store() has gathered.
  template <class T>
  NORMA_DEVICE void flush(void* tensor) const {
    if (!gathers()) return;
    __syncwarp();
    each_pack([&](int at, unsigned valid) {
      store_raw<T, V>(static_cast<T*>(tensor) + base + at, load_raw<T, V>(reinterpret_cast<T*>(results) + at), valid);
    });
  }

  template <class Body>
  NORMA_DEVICE void each_pack(Body body) const {
    each_whole_pack<V>(first, last, lane(), 32, false, body);
    if (is_ragged()) each_edge_pack<V>(first, last, lane(), 32, body);
  }

  NORMA_DEVICE bool is_ragged() const { return K::kScalar || (!K::kAligned && plan.ragged); }
  NORMA_DEVICE bool has_aligned_parameters() const { return K::kScalar || !is_ragged() || plan.shifted_pitch != 0; }
  NORMA_DEVICE bool gathers() const { return K::kScalar || (!K::kAligned && plan.gathers); }
  NORMA_DEVICE static int lane() { return threadIdx.x % 32; }
};

/// Stages x, dy, and the gradient that reaches x by way of a residual sum.
template <class K>
NORMA_DEVICE void fetch_for_backward(const Span<K>& span, const NormBackward& job) {
  span.template fetch<typename K::Saved>(job.x, 0);
  span.template fetch<typename K::Y>(job.dy, 1);
  if (!K::kGated && job.dsum != nullptr) span.template fetch<typename K::X>(job.dsum, 2);
}

template <class K, class A, int V>
NORMA_DEVICE void store_input_grad(const Span<K>& span, const NormBackward& job, typename K::X* start, int at,
                                   Pack<A, V> dx, unsigned valid) {
  if (!K::kGated && job.dsum != nullptr) {
    const auto added = span.template staged<A, typename K::X>(2, at);
    each_element<V>([&](int e) { dx[e] += added[e]; });
  }
  span.store(start, at, dx, valid);
}

/// A crew's elements, [begin, end) of its warp's span.
template <class K>
struct Run {
  static constexpr int V = K::kVector;
  using Index = std::conditional_t<K::kWhole, int, int64_t>;  // within a block's rows

  NORMA_DEVICE Run(const RowPlan& plan, const ThreadGroup& team, Item item) : crew(K::kScalar ? 1 : plan.crew) {
    first_row = int64_t{item.bundle} * (plan.teams * plan.warp_steps);
    const int own_row = (team.index() & -plan.warp_teams) * plan.warp_steps + (team.index() & (plan.warp_teams - 1));
    row = first_row + own_row;
    const Index pieces = plan.pieces, segments = plan.segments, length = plan.segment;
    index = (Index(item.slice) * plan.team + team.rank()) >> (__ffs(plan.crew) - 1);
    segment = index;
    if (pieces > 1) segment = segments == 1 ? Index{index >= pieces} : index / pieces;

    const int64_t block_start = first_row * plan.width;
    const int head = K::kAligned ? 0 : static_cast<int>(block_start) & (V - 1);
    // A crew past the row's last run has an empty one at the row's end.
    const Index start = head + own_row * Index(plan.width) + min(segment, segments) * length;
    const Index stop = segment < segments ? start + length : start;
    const Index cut = (start & -V) + (index - segment * pieces) * plan.piece;
    const Index from = min(max(cut, start), stop);
    const Index warp_start = __shfl_sync(kWholeWarp, from, 0) & -V;
    base = block_start - head + warp_start;
    begin = static_cast<int>(from - warp_start);
    end = static_cast<int>(min(cut + plan.piece, stop) - warp_start);
    origin = warp_start - start;
  }

  NORMA_DEVICE Span<K> span(const RowPlan& plan) const {
    const int last = __shfl_sync(kWholeWarp, end, 31) + (plan.warp_steps - 1) * step_distance(plan);
    const int64_t present = max(min(int64_t{last}, plan.sweep * plan.width - base), int64_t{0});
    char* area = shared_memory() + plan.staging_offset + threadIdx.x / 32 * plan.warp_bytes;
    return {plan,
            base,
            K::kAligned ? 0 : __shfl_sync(kWholeWarp, begin, 0),
            static_cast<int>(present),
            area,
            area + plan.stages * plan.stage_bytes};
  }

  /// On to the team's next row in the same span.
  NORMA_DEVICE void advance(const RowPlan& plan) {
    const int distance = step_distance(plan);
    row += plan.warp_teams;
    begin += distance;
    end += distance;
    origin -= distance;
  }

  /// Calls body(at, valid) for this thread's packs. Whole ones run a copy of the body in which `valid` is a constant.
  template <class Body>
  NORMA_DEVICE void each_pack(const Span<K>& span, Body body) const {
    if constexpr (K::kScalar) {
#pragma unroll 4
      for (int at = begin; at < min(end, span.last); ++at) body(at, 1);
    } else {
      each_whole(span, span.is_ragged(), body);
      each_edge(span, body);
    }
  }
  template <class Body>
  NORMA_DEVICE void each_whole(const Span<K>& span, bool skewed, Body body) const {
    each_whole_pack<V>(begin, min(end, span.last), crew.rank(), crew.size(), skewed, body);
  }
  template <class Body>
  NORMA_DEVICE void each_edge(const Span<K>& span, Body body) const {
    if (span.is_ragged()) each_edge_pack<V>(begin, min(end, span.last), crew.rank(), crew.size(), body);
  }

  /// Where the per-element parameter of the span's offset 0 is.
  NORMA_DEVICE int64_t first_parameter(const Norm& norm, const RowPlan& plan) const {
    const int64_t first = (norm.groups == 1 ? 0 : row % norm.groups * plan.width) + origin;
    return K::kAligned || K::kScalar || plan.shifted_pitch == 0
               ? first
               : (first & (V - 1)) * plan.shifted_pitch + (first & -V) + V;
  }

  /// Only rows that fit a warp take more than one step.
  NORMA_DEVICE static int step_distance(const RowPlan& plan) { return plan.warp_teams * static_cast<int>(plan.width); }

  ThreadGroup crew;
  int64_t first_row, row;  // of the block, and of the team
  Index index, segment;    // among the row's runs and segments
  int64_t base;
  Index origin;  // where the span's offset 0 is in the segment
  int begin, end;
};

}  // namespace norma::gpu
