// The piece of a tile that a block works on, and each thread's share of it.
#pragma once

#include "cuda/norm/columns/run.cuh"
#include "cuda/primitives/async_copy.cuh"

namespace norma::gpu {

/// The compile-time options of a column kernel.
template <class InType, class Job, Centre Around, bool WeightPerPosition = false>
struct ColumnVariant {
  using In = InType;
  using Acc = Wide<In>;
  using Params = ColumnParams<Job>;
  static constexpr int kPack = kPackBytes / sizeof(In);
  static constexpr bool kBackward = kIsBackward<Job>, kCentred = Around == Centre::mean, kSingleBlock = false;
  static constexpr bool kPerPosition = WeightPerPosition;
  /// A mask, an activation, and a scale and a shift for each sample.
  static constexpr bool kHasOptions = kCentred && !kPerPosition;
};

class Slice {
 public:
  unsigned sample, tile, band, chunk;
  int groups, positions;
  int width;  // the columns that each of its groups has here

  NORMA_DEVICE Slice(const Norm& norm, const ColumnTiling& tiling, BlockTask task) : norm_(norm), tiling_(tiling) {
    sample = tiling.by_tiles.quotient_of(task.group_batch);
    tile = task.group_batch - sample * unsigned(tiling.tiles);
    band = tiling.by_chunks.quotient_of(task.slice);
    chunk = task.slice - band * unsigned(tiling.chunks);
    groups = tile + 1 == unsigned(tiling.tiles) ? tiling.last_groups : tiling.groups;
    positions = band + 1 == unsigned(tiling.bands) ? tiling.last_positions : tiling.positions;
    width = chunk + 1 == unsigned(tiling.chunks) ? tiling.last_width : tiling.columns;
  }

  NORMA_DEVICE int columns() const { return groups * width; }
  NORMA_DEVICE int64_t first_group() const { return product(tile, tiling_.groups); }
  NORMA_DEVICE int64_t first_position() const { return product(band, tiling_.positions); }
  NORMA_DEVICE int64_t first_column() const { return first_group() * norm_.channels + product(chunk, tiling_.columns); }
  /// Its first group and its first position, among those of all samples.
  NORMA_DEVICE int64_t first_row() const { return sample * norm_.groups + first_group(); }
  NORMA_DEVICE int64_t first_line() const { return sample * norm_.positions + first_position(); }

 private:
  NORMA_DEVICE static int64_t product(unsigned a, unsigned b) { return std::uint64_t{a} * b; }

  const Norm& norm_;
  const ColumnTiling& tiling_;
};

enum class Direction { down, up };

/// One thread's share of a slice: one pack of neighbouring columns, at every `down`-th position. The packs pass through
/// a ring in shared memory that no other thread touches, so they need no barrier. A sweep down leaves its last packs
/// there, and a sweep up begins with them. So a share that fits the ring is read once.
template <class Config>
class Share {
  using In = typename Config::In;
  using Acc = typename Config::Acc;
  static constexpr int V = Config::kPack, kInputs = Config::kBackward ? 2 : 1;
  static constexpr int kInFlight = packs_in_flight(Config::kBackward);
  static constexpr int kWarpBytes = kWarpSize * kPackBytes;  // of one input in one slot

 public:
  /// One of the thread's packs.
  struct Step {
    int position;    // in the slice
    int64_t offset;  // in x, in bytes
    int slot;        // its address in shared memory
  };

  int row, lane;     // among the block's threads
  int first_column;  // which is negative if the thread's pack starts before the slice
  unsigned valid;    // a bit for each of the thread's columns that is in the slice

  NORMA_DEVICE Share(const typename Config::Params& params, const Slice& slice)
      : params_(params), ring_(params.plan.ring) {
    const ColumnTiling& tiling = params.plan.tiling;
    const unsigned thread = fresh_thread_index();
    row = static_cast<int>(tiling.by_across.quotient_of(thread));
    lane = thread - row * tiling.across;
    const int64_t start = (slice.first_line() + row) * tiling.pitch + slice.first_column();
    first_column = lane * V - static_cast<int>(start & (V - 1));
    const int end = min(max(slice.columns() - first_column, 0), V);
    valid = row < tiling.down ? kAll<V> >> (V - end) & kAll<V> << max(-first_column, 0) : 0;
    steps_ = valid != 0 ? tiling.by_down.quotient_of(slice.positions - row + tiling.down - 1) : 0;
    // A second pass starts as the first one ended.
    origin_ = params.phase == Phase::apply ? max(steps_ - ring_.slots, 0) : 0;
    first_offset_ = (start + first_column) * sizeof(In);
    cut_ = steps_ > 0 && first_offset_ + (steps_ - 1) * ring_.stride + kPackBytes > ring_.end ? 1 : 0;
    first_slot_ = shared_address(shared_memory()) + params.plan.shared_memory.ring_offset + thread * kPackBytes +
                  thread / kWarpSize * (kInputs - 1) * kWarpBytes;
    asm("" : "+r"(first_slot_));  // or it is worked out again in each step
  }

  NORMA_DEVICE Pack<Acc, V> x(const Step& step) const { return load_pack<Acc, In, V>(staged(step.slot, 0)); }
  NORMA_DEVICE Pack<Acc, V> dy(const Step& step) const { return load_pack<Acc, In, V>(staged(step.slot, 1)); }
  NORMA_DEVICE void store(void* tensor, const Step& step, const Pack<Acc, V>& values) const {
    store_pack(reinterpret_cast<In*>(static_cast<char*>(tensor) + step.offset), values, valid);
  }

  /// Has L2 fetch the packs of one more tensor with which a sweep up begins.
  NORMA_DEVICE void prefetch_last(const void* tensor) const {
#pragma unroll 1
    for (int i = max(steps_ - kInFlight, 0); i < steps_; ++i)
      prefetch_line_to_l2(static_cast<const char*>(tensor) + first_offset_ + i * ring_.stride);
  }
  /// A pack of that tensor, which has to end with a whole one. It passes by the ring, so L2 fetches a later one.
  NORMA_DEVICE Pack<Acc, V> load(const void* tensor, const Step& step) const {
    const int64_t later = step.offset - kInFlight * ring_.stride;
    if (later >= first_offset_) prefetch_line_to_l2(static_cast<const char*>(tensor) + later);
    return widen<Acc, In, V>(
        load_once<In, V>(reinterpret_cast<const In*>(static_cast<const char*>(tensor) + step.offset)));
  }

  /// Has L2 fetch the x that fill() will copy.
  NORMA_DEVICE void prefetch() const {
#pragma unroll 1
    for (int i = 0; i < min(steps_, kInFlight); ++i) prefetch_line_to_l2(input(first_offset_ + i * ring_.stride, 0));
  }

  /// Starts the copies that a sweep needs to begin. Each closes a batch, even one past the end, so that a sweep always
  /// waits for the same number of batches.
  NORMA_DEVICE void fill() const {
    each_element<kInFlight>([&](int i) { fill_slot(i); });
  }
  /// Goes on from one slot, up to as many as the plan wants on their way at first.
  NORMA_DEVICE void fill_from(int slot) const {
#pragma unroll 1
    for (int i = slot; i < ring_.ahead; ++i) fill_slot(i);
  }

  /// Calls body(step) for each pack, and then starts the copy of a later one.
  template <Direction Way, class Body>
  NORMA_DEVICE void sweep(Body body) const {
    constexpr bool kDown = Way == Direction::down;
    constexpr int kSign = kDown ? 1 : -1;
    const int down = params_.plan.tiling.down, first = kDown ? 0 : max(steps_ - 1, 0);
    const int slot = kDown ? 0 : first - origin_ - ring_.by_slots.quotient_of(first - origin_) * ring_.slots;
    const int distance = kDown ? ring_.ahead : ring_.slots;  // a sweep up finds the ring full
    const int last_slot = first_slot_ + (ring_.slots - 1) * ring_.slot_bytes;
    const auto next = [&](int at) {
      return at == (kDown ? last_slot : first_slot_) ? (kDown ? first_slot_ : last_slot)
                                                     : at + kSign * ring_.slot_bytes;
    };
    Step step{row + first * down, first_offset_ + first * ring_.stride, first_slot_ + slot * ring_.slot_bytes};
    const auto take = [&](auto then) {
      wait_for_copies<kInFlight - 1>(kInFlight - 1);
      body(step);
      then();
      commit_copies();
      step = {step.position + kSign * down, step.offset + kSign * ring_.stride, next(step.slot)};
    };
    int left = steps_;
    const int cut = kDown ? cut_ : 0;
    if (!kDown && cut_ != 0) copy_cut_pack(step);
    if (left > distance + cut) {
      int64_t reach = kSign * distance * ring_.stride;
      asm("" : "+l"(reach));
      int free_slot = first_slot_ + (distance - 1) * ring_.slot_bytes;
#pragma unroll 1
      for (; left > distance + cut; --left)
        take([&] { copy(step.offset + reach, kDown ? free_slot = next(free_slot) : step.slot); });
    }
#pragma unroll 1
    for (int stop = cut; left > 0; stop = 0) {
#pragma unroll 1
      for (; left > stop; --left) take([] {});
      if (left > 0) copy_cut_pack(step);
    }
  }

 private:
  NORMA_DEVICE static char* staged(int slot, int which) {
    return static_cast<char*>(__cvta_shared_to_generic(unsigned(slot))) + which * kWarpBytes;
  }
  NORMA_DEVICE const In* input(int64_t offset, int which) const {
    const void* tensor = params_.job.x;
    if constexpr (Config::kBackward) tensor = which == 0 ? tensor : params_.job.dy;
    return reinterpret_cast<const In*>(static_cast<const char*>(tensor) + offset);
  }

  NORMA_DEVICE void fill_slot(int i) const {
    const int64_t offset = first_offset_ + origin_ * ring_.stride + i * ring_.stride;
    if (origin_ + i < steps_ - cut_) copy(offset, first_slot_ + i * ring_.slot_bytes);
    commit_copies();
  }

  NORMA_DEVICE void copy(int64_t offset, int slot) const {
    each_element<kInputs>([&](int which) { start_copy<In, V>(staged(slot, which), input(offset, which), true); });
  }
  NORMA_DEVICE void copy_cut_pack(const Step& step) const {
#pragma unroll 1
    for (int e = 0; e < int(ring_.end - step.offset) / int{sizeof(In)}; ++e) {
      each_element<kInputs>(
          [&](int which) { reinterpret_cast<In*>(staged(step.slot, which))[e] = input(step.offset, which)[e]; });
    }
  }

  const typename Config::Params& params_;
  const ColumnRing& ring_;
  int steps_, origin_;  // the second is the step that the ring's first slot gets first
  int cut_;             // 1 if the tensor ends inside the last pack, which is then copied when it is needed
  int first_slot_;
  int64_t first_offset_;
};

}  // namespace norma::gpu
