// What the forward and backward column kernels share: a block's slice of a tile, and sums over it. A thread's packs
// are all in the same columns. A few lanes of the block hold the sums of each group of the tile.
#pragma once

#include "cuda/norm/exchange.cuh"
#include "cuda/norm/parameters.cuh"
#include "cuda/primitives/async_copy.cuh"

namespace norma::gpu {

template <class Config, int V, class Job>
class ColumnTile {
  using In = typename Config::In;
  using Acc = typename Config::Acc;

 public:
  NORMA_DEVICE ColumnTile(const NormParams<Job, ColumnPlan>& params, BlockTask task)
      : job_(params.job), plan_(params.plan), group_lanes(params.plan.tiling.lanes_per_group) {
    const int64_t sample = task.group_batch / static_cast<unsigned>(plan_.tiling.tiles);
    first_group_ = (task.group_batch - sample * plan_.tiling.tiles) * plan_.tiling.groups_per_tile;
    const int64_t band =
        plan_.tiling.chunks == 1 ? task.slice : task.slice / static_cast<unsigned>(plan_.tiling.chunks);
    const int64_t skipped = (task.slice - band * plan_.tiling.chunks) * plan_.tiling.threads_x * V;
    groups_ = static_cast<int>(min(int64_t{plan_.tiling.groups_per_tile}, job_.groups - first_group_));
    columns_ = static_cast<int>(min(int64_t{plan_.tiling.threads_x * V}, groups_ * job_.channels - skipped));
    group_width_ = groups_ == 1 ? columns_ : static_cast<int>(job_.channels);
    first_row_ = sample * job_.groups + first_group_;
    first_column = first_group_ * job_.channels + skipped;
    partial_row = sample * plan_.tiling.bands + band;

    y_ = threadIdx.x / plan_.tiling.threads_x;
    column_ = (threadIdx.x - y_ * plan_.tiling.threads_x) * V;
    own_group_ = is_active() ? column_ / group_width_ : 0;
    const int64_t top = band * plan_.tiling.threads_y * plan_.packs_per_thread;
    positions_ = static_cast<int>(min(job_.positions - top, int64_t{plan_.tiling.threads_y * plan_.packs_per_thread}));
    packs_ = is_active() && y_ < positions_ ? ceil_div(positions_ - y_, plan_.tiling.threads_y) : 0;
    first_position_ = sample * job_.positions + top + y_;
  }

  /// Starts the copies of a tensor's slice into shared memory. Each thread copies the packs that it will read.
  NORMA_DEVICE void start_loads(const void* tensor, int index) const {
    const In* source = keep_in_register(static_cast<const In*>(tensor) + offset());
    Raw<In, V>* target = first_slot() + index * plan_.shared_memory.packs_per_tensor;
    const auto copy = [&](bool async) {
#pragma unroll 4
      for (int pack = 0; pack < packs_; ++pack, source += plan_.tiling.stride, target += plan_.threads) {
        start_copy<In, V>(target, source, async);
      }
    };
    plan_.async_copies ? copy(true) : copy(false);
  }

  NORMA_DEVICE void wait() {
    commit_copies();
    if (is_masked()) {
#pragma unroll 4
      for (int pack = 0; pack < packs_; ++pack) {
        padding_ |= (job_.padding[first_position_ + pack * plan_.tiling.threads_y] != 0 ? 1U : 0U) << pack;
      }
    }
    wait_for_all_copies();
  }

  /// Where one of the thread's packs is, in shared memory and in a tensor.
  struct Place {
    const Raw<In, V>* slot;
    int64_t offset;
  };

  /// Calls body(place, padded). Without a mask, that is a copy of the body in which `padded` is a constant.
  template <class Body>
  NORMA_DEVICE void each_pack(Body body) const {
    Place place{first_slot(), offset()};
    const auto advance = [&] { place = {place.slot + plan_.threads, place.offset + plan_.tiling.stride}; };
    if (is_masked()) {
#pragma unroll 1
      for (int pack = 0; pack < packs_; ++pack, advance()) body(place, (padding_ >> pack & 1) != 0 ? kAll<V> : 0);
    } else {
#pragma unroll 2
      for (int pack = 0; pack < packs_; ++pack, advance()) body(place, 0);
    }
  }
  NORMA_DEVICE Pack<Acc, V> staged(int index, Place place) const {
    return load_pack<Acc, In, V>(place.slot + index * plan_.shared_memory.packs_per_tensor);
  }
  NORMA_DEVICE static void store(void* tensor, Place place, const Pack<Acc, V>& values) {
    store_pack(static_cast<In*>(tensor) + place.offset, values);
  }

  /// The elements of each group that are in this slice, and not padding.
  NORMA_DEVICE Acc count() const {
    if (!is_masked()) return Acc(positions_ * group_width_);
    ThreadGroup block(plan_.threads, shared_memory());
    const Acc positions = block.sum(Acc(column_ == 0 ? packs_ - __popc(padding_) : 0));
    return positions * Acc(group_width_);
  }

  /// Adds up each column over the block, passes the result through finish(column, sums), and adds up each group.
  template <class Sums, class Finish>
  NORMA_DEVICE Sums sum_groups(const Pack<Sums, V>& own, Finish finish) {
    auto* sums = reinterpret_cast<Sums*>(shared_memory() + kThreadGroupSharedBytes);
    auto* totals = reinterpret_cast<Sums*>(shared_memory() + plan_.shared_memory.totals_offset);
    if (is_active()) each_element<V>([&](int e) { sums[y_ * plan_.shared_memory.pitch + column_ + e] = own[e]; });
    __syncthreads();
    ThreadGroup column_lanes(plan_.tiling.lanes_per_column);
#pragma unroll 1
    for (int first = 0; first < columns_; first += column_lanes.groups_in_block()) {
      const int column = first + column_lanes.index();
      const Sums total = sum_strided<Acc>(sums + column, column < columns_ ? plan_.tiling.threads_y : 0, column_lanes,
                                          plan_.shared_memory.pitch);
      if (column < columns_ && column_lanes.rank() == 0) totals[column] = finish(column, total);
    }
    __syncthreads();
    return sum_strided<Acc>(totals + group_lanes.index() * group_width_, owns_group() ? group_width_ : 0, group_lanes);
  }

  /// Gives each element the value that its group's lanes hold. A barrier must come between two calls.
  template <class T>
  NORMA_DEVICE Pack<T, V> broadcast(const T& value) const {
    static_assert(sizeof(T) <= kValuesPerColumnGroup * sizeof(Acc));
    T* values = reinterpret_cast<T*>(shared_memory() + plan_.shared_memory.values_offset);
    if (leads_group()) values[group_lanes.index()] = value;
    __syncthreads();
    int group = own_group_;
    int within = column_ - group * group_width_;
    return make_pack<V>([&](int) {
      const T own = values[group];
      if (++within == group_width_ && group + 1 < groups_) {
        within = 0;
        ++group;
      }
      return own;
    });
  }

  /// What all elements of a group share. Only a norm that does not centre has one weight for them.
  struct GroupValues {
    StatsOf<Config> stats;
    Acc weight;
  };

  /// The statistics and parameters of a thread's columns.
  struct Coefficients {
    Pack<GroupValues, V> groups;
    Pack<Acc, V> weights, biases;

    NORMA_DEVICE const StatsOf<Config>& stats(int e) const { return groups[e].stats; }
    NORMA_DEVICE Acc weight(int e) const { return Config::kCentred ? weights[e] : groups[e].weight; }
    NORMA_DEVICE Acc bias(int e) const { return biases[e]; }
  };

  /// Loads the parameters of the thread's columns, and returns the weight of the group whose sums it holds.
  NORMA_DEVICE Acc load_parameters(Coefficients& coefficients) const {
    if constexpr (Config::kCentred) {
      with_parameter_type<In>(job_, [&](auto type) {
        RawParameters<decltype(type), V> raw;
        raw.start_at(job_, first_column + (is_active() ? column_ : 0));
        raw.template load<true>(job_);
        raw.widen_into(coefficients.weights, coefficients.biases);
      });
      return 1;
    } else {
      return parameters_at<In, false>(job_, first_group_ + own_group_index()).weight;
    }
  }

  NORMA_DEVICE bool leads_group() const { return owns_group() && group_lanes.rank() == 0; }
  /// Of the group whose sums this thread holds, among all samples' groups.
  NORMA_DEVICE int64_t row() const { return first_row_ + own_group_index(); }
  NORMA_DEVICE PartialSlot slot() const { return {first_row_, groups_, group_lanes.index(), leads_group()}; }

 private:
  NORMA_DEVICE bool is_masked() const { return Config::kMaskOrSilu && job_.padding != nullptr; }
  NORMA_DEVICE bool owns_group() const { return group_lanes.index() < groups_; }
  NORMA_DEVICE int own_group_index() const { return min(group_lanes.index(), groups_ - 1); }
  NORMA_DEVICE bool is_active() const { return y_ < plan_.tiling.threads_y && column_ < columns_; }
  NORMA_DEVICE int64_t offset() const { return first_position_ * job_.all_channels() + first_column + column_; }
  NORMA_DEVICE Raw<In, V>* first_slot() const {
    return reinterpret_cast<Raw<In, V>*>(shared_memory() + plan_.shared_memory.staging_offset) + threadIdx.x;
  }

  const Job& job_;
  const ColumnPlan& plan_;
  int64_t first_group_, first_row_, first_position_;
  int groups_, columns_, positions_, group_width_;
  int y_, column_, own_group_, packs_;
  unsigned padding_ = 0;  // a bit for each pack

 public:
  ThreadGroup group_lanes;
  int64_t first_column, partial_row;
};

}  // namespace norma::gpu
