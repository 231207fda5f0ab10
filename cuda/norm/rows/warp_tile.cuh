// Which elements a warp and each of its lanes own, and how those get to shared memory and their results out of it.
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
  constexpr int kTogether = kLineBytes / kPackBytes;
  // Eight neighbouring lanes read together. If they are in different chunks, a skew starts each in other banks.
  int skew =
      skewed && lanes < kTogether ? ((threadIdx.x & (kTogether - 1) & -lanes) * V - first) & (kTogether * V - 1) : 0;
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

/// In the forms that go element by element, a thread has this many in flight.
inline constexpr int kElementBatch = 8;

/// Some of a thread's elements, which are `spacing` apart.
template <int Count>
struct ElementBatch {
  static constexpr int kCount = Count;
  int first, spacing;

  NORMA_DEVICE int at(int e) const { return first + e * spacing; }
};

/// The contiguous elements that one warp stages. Offsets count elements from `base`, which is aligned to a pack.
template <class Config>
struct WarpTile {
  static constexpr int V = Config::kVector;

  const RowPlan& plan;
  int64_t base;
  int first, last;
  char *stage, *results;

  /// Starts the copy of a tensor into the stage. Packs that hang over the tile's ends are read whole, except at the
  /// end of the tensor.
  template <class T>
  NORMA_DEVICE void start_loads(const void* tensor, int index) const {
    constexpr int kLap = kWarpSize * V, kUnroll = 4;
    const T* source = static_cast<const T*>(tensor) + base;
    T* target = area<T>(index);
    const bool at_end = is_unaligned() && base + round_up(last, V) > plan.tiling.elements;
    const int whole = at_end ? last & -V : last;
    const auto copy = [&](bool async) {
      const T* from = keep_in_register(source + lane() * V);
      T* to = target + lane() * V;
#pragma unroll 1
      for (int left = whole - lane() * V; left > 0;
           left -= kUnroll * kLap, from += kUnroll * kLap, to += kUnroll * kLap) {
        each_element<kUnroll>([&](int i) {
          if (left > i * kLap) start_copy<T, V>(to + i * kLap, from + i * kLap, async);
        });
      }
    };
    Config::kAligned || plan.async_copies ? copy(true) : copy(false);
    if (at_end && whole + lane() < last) target[whole + lane()] = load_past_l1(source + whole + lane());
  }

  /// Has L2 fetch the same tile of a later row.
  template <class T>
  NORMA_DEVICE void look_ahead(const void* tensor) const {
    if (Config::kSingleBlock || plan.exchange.lookahead == 0) return;
    constexpr int kLine = kLineBytes / sizeof(T);
    const int64_t start = base + plan.exchange.lookahead;
    const auto count = static_cast<int>(max(min(int64_t{last}, plan.tiling.elements - start), int64_t{0}));
#pragma unroll 1
    for (int at = lane() * kLine; at < count; at += kWarpSize * kLine)
      prefetch_line_to_l2(static_cast<const T*>(tensor) + start + at);
  }

  template <class T>
  NORMA_DEVICE T* area(int index) const {
    return reinterpret_cast<T*>(stage + index * plan.shared_memory.tensor_bytes);
  }
  template <class Acc, class T, int Width = Config::kPack>
  NORMA_DEVICE Pack<Acc, Width> staged(int index, int at) const {
    return load_pack<Acc, T, Width>(area<T>(index) + at);
  }

  template <class T>
  NORMA_DEVICE T* start_in(void* tensor) const {
    return keep_in_register(static_cast<T*>(tensor) + base);
  }

  /// `start` is from start_in(). A caller that knows that the results are not staged says `direct`.
  template <class T, class Acc, int Width>
  NORMA_DEVICE void store(T* start, int at, const Pack<Acc, Width>& values, unsigned valid, bool direct = false) const {
    const Raw<T, Width> raw = narrow<T>(values);
    if (!direct && stages_output()) {
      store_raw<T, Width, Space::shared>(reinterpret_cast<T*>(results) + at, raw, valid);
    } else {
      store_raw<T, Width>(start + at, raw, valid);
    }
  }

  /// Writes what store() has staged.
  template <class T>
  NORMA_DEVICE void store_staged(void* tensor) const {
    if (!stages_output()) return;
    __syncwarp();
    each_pack([&](int at, unsigned valid) {
      store_raw<T, V>(static_cast<T*>(tensor) + base + at, load_raw<T, V>(reinterpret_cast<T*>(results) + at), valid);
    });
  }

  template <class Body>
  NORMA_DEVICE void each_pack(Body body) const {
    each_whole_pack<V>(first, last, lane(), kWarpSize, false, body);
    if (is_unaligned()) each_edge_pack<V>(first, last, lane(), kWarpSize, body);
  }

  NORMA_DEVICE bool is_unaligned() const { return Config::kScalar || (!Config::kAligned && plan.tiling.unaligned); }
  NORMA_DEVICE bool stages_output() const {
    return Config::kByElement || (!Config::kAligned && plan.tiling.stages_output);
  }
  NORMA_DEVICE static int lane() { return threadIdx.x % kWarpSize; }
};

/// The elements that 1 to 32 lanes reduce together: [begin, end) of their warp's tile.
template <class Config>
struct Chunk {
  static constexpr int V = Config::kVector;
  using Index = std::conditional_t<Config::kSingleBlock, int, int64_t>;  // within a block's rows

  /// Finds the chunk of this thread. All lanes of a warp call it together.
  NORMA_DEVICE Chunk(const RowPlan& plan, const ThreadGroup& row_threads, BlockTask task)
      : lanes(Config::kScalar ? 1 : plan.tiling.lanes_per_chunk) {
    const int64_t first_row = int64_t{task.group_batch} * (plan.tiling.rows_per_block * plan.tiling.warp_steps);
    const int own_row = (row_threads.index() & -plan.tiling.rows_per_warp) * plan.tiling.warp_steps +
                        (row_threads.index() & (plan.tiling.rows_per_warp - 1));
    row = first_row + own_row;
    const Index chunks = plan.tiling.chunks_per_segment, segments = plan.tiling.segments,
                length = plan.tiling.segment_size;
    index = (Index(task.slice) * plan.tiling.threads_per_row + row_threads.rank()) >>
            (__ffs(plan.tiling.lanes_per_chunk) - 1);
    segment = index;
    if (chunks > 1) segment = segments == 1 ? Index{index >= chunks} : index / chunks;

    const int64_t block_start = first_row * plan.tiling.width;
    const int head = Config::kAligned ? 0 : static_cast<int>(block_start) & (V - 1);
    // Lanes past the row's last chunk have an empty one at the row's end.
    const Index start = head + own_row * Index(plan.tiling.width) + min(segment, segments) * length;
    const Index stop = segment < segments ? start + length : start;
    const Index cut = (Config::kByElement ? start : start & -V) + (index - segment * chunks) * plan.tiling.chunk_size;
    const Index from = min(max(cut, start), stop);
    const Index warp_start = __shfl_sync(kWholeWarp, from, 0) & -V;
    base = block_start - head + warp_start;
    begin = static_cast<int>(from - warp_start);
    end = static_cast<int>(min(cut + plan.tiling.chunk_size, stop) - warp_start);
    origin = warp_start - start;
  }

  NORMA_DEVICE WarpTile<Config> tile(const RowPlan& plan) const {
    const int last = __shfl_sync(kWholeWarp, end, kWarpSize - 1) + (plan.tiling.warp_steps - 1) * step_distance(plan);
    const int64_t present = max(min(int64_t{last}, plan.tiling.elements - base), int64_t{0});
    char* area =
        shared_memory() + plan.shared_memory.staging_offset + threadIdx.x / kWarpSize * plan.shared_memory.warp_bytes;
    return {plan,
            base,
            Config::kAligned ? 0 : __shfl_sync(kWholeWarp, begin, 0),
            static_cast<int>(present),
            area,
            area + plan.shared_memory.results_offset};
  }

  /// On to these lanes' next row in the same tile.
  NORMA_DEVICE void advance(const RowPlan& plan) {
    const int distance = step_distance(plan);
    row += plan.tiling.rows_per_warp;
    begin += distance;
    end += distance;
    origin -= distance;
  }

  /// Calls body(at, valid) for this thread's packs. Whole ones run a copy of the body in which `valid` is a constant.
  template <class Body>
  NORMA_DEVICE void each_pack(const WarpTile<Config>& tile, Body body) const {
    if constexpr (Config::kScalar) {
#pragma unroll 4
      for (int at = begin; at < min(end, tile.last); ++at) body(at, 1);
    } else {
      each_whole(tile, tile.is_unaligned(), body);
      each_edge(tile, body);
    }
  }
  template <class Body>
  NORMA_DEVICE void each_whole(const WarpTile<Config>& tile, bool skewed, Body body) const {
    each_whole_pack<V>(begin, min(end, tile.last), lanes.rank(), lanes.size(), skewed, body);
  }
  template <class Body>
  NORMA_DEVICE void each_edge(const WarpTile<Config>& tile, Body body) const {
    if (tile.is_unaligned()) each_edge_pack<V>(begin, min(end, tile.last), lanes.rank(), lanes.size(), body);
  }

  /// Calls body(ElementBatch) for this thread's elements, in order. They are the same columns wherever a row starts.
  template <class Body>
  NORMA_DEVICE void each_batch(const WarpTile<Config>& tile, Body body) const {
    const int stop = min(end, tile.last);
    int at = begin + lanes.rank();
    const auto whole_batches = [&](int spacing) {
#pragma unroll 1
      for (; at + (kElementBatch - 1) * spacing < stop; at += kElementBatch * spacing)
        body(ElementBatch<kElementBatch>{at, spacing});
    };
    // 16-bit types have no time to compute addresses, so the usual spacings have a copy of the loop with constant ones.
    constexpr bool kHasCopies = !Config::kScalar && sizeof(typename Config::In) == 2;
    if (kHasCopies && lanes.size() == kWarpSize) {
      whole_batches(kWarpSize);
    } else if (kHasCopies && lanes.size() == 16) {
      whole_batches(16);
    } else if (kHasCopies && lanes.size() == 1) {
      whole_batches(1);
    } else if (kHasCopies && lanes.size() == 2) {
      whole_batches(2);
    } else {
      whole_batches(lanes.size());
    }
#pragma unroll 1
    for (; at < stop; at += lanes.size()) body(ElementBatch<1>{at, 0});
  }

  /// Where the per-element parameter of the tile's offset 0 is.
  NORMA_DEVICE int64_t first_parameter(const Norm& norm, const RowPlan& plan) const {
    if (plan.run_length != 0) return min(row, plan.tiling.rows - 1) / plan.run_length * plan.tiling.width + origin;
    return (norm.groups == 1 ? 0 : row % norm.groups * plan.tiling.width) + origin;
  }

  /// Only rows that fit a warp take more than one step.
  NORMA_DEVICE static int step_distance(const RowPlan& plan) {
    return plan.tiling.rows_per_warp * static_cast<int>(plan.tiling.width);
  }

  ThreadGroup lanes;
  int64_t row;
  Index index, segment;  // among the row's chunks and segments
  int64_t base;
  Index origin;  // where the tile's offset 0 is in the segment
  int begin, end;
};

}  // namespace norma::gpu
