// What the forward and backward column kernels share: a block's slice of a tile, and sums over it. A thread's packs
// are all in the same columns. For each group of the tile there is a small team that holds its sums.
#pragma once

#include "cuda/norm/parameters.cuh"
#include "cuda/norm/slices.cuh"
#include "cuda/primitives/async_copy.cuh"

namespace norma::gpu {

template <class K, int V, class Job>
class ColumnTile {
  using X = typename K::X;
  using A = typename K::A;

 public:
  NORMA_DEVICE ColumnTile(const NormLaunch<Job, ColumnPlan>& launch, Item item)
      : job_(launch.job), plan_(launch.plan), team(launch.plan.group_team) {
    const int64_t sample = item.bundle / static_cast<unsigned>(plan_.tiles);
    first_group_ = (item.bundle - sample * plan_.tiles) * plan_.tile_groups;
    const int64_t band = plan_.pieces == 1 ? item.slice : item.slice / static_cast<unsigned>(plan_.pieces);
    const int64_t skipped = (item.slice - band * plan_.pieces) * plan_.lanes * V;
    groups_ = static_cast<int>(min(int64_t{plan_.tile_groups}, job_.groups - first_group_));
    columns_ = static_cast<int>(min(int64_t{plan_.lanes * V}, groups_ * job_.channels - skipped));
    group_width_ = groups_ == 1 ? columns_ : static_cast<int>(job_.channels);
    first_row_ = sample * job_.groups + first_group_;
    first_column = first_group_ * job_.channels + skipped;
    partial_row = sample * plan_.bands + band;

    y_ = threadIdx.x / plan_.lanes;
    column_ = (threadIdx.x - y_ * plan_.lanes) * V;
    own_group_ = is_active() ? column_ / group_width_ : 0;
    const int64_t top = band * plan_.height * plan_.packs;
    positions_ = static_cast<int>(min(job_.positions - top, int64_t{plan_.height * plan_.packs}));
    packs_ = is_active() && y_ < positions_ ? ceil_div(positions_ - y_, plan_.height) : 0;
    first_position_ = sample * job_.positions + top + y_;
  }

  /// Starts the copies of a tensor's slice into shared memory. Each thread copies the packs that it will read.
  NORMA_DEVICE void fetch(const void* tensor, int index) const {
    const X* source = keep_in_register(static_cast<const X*>(tensor) + offset());
    Raw<X, V>* target = first_slot() + index * plan_.tensor_slots;
    const auto copy = [&](bool async) {
#pragma unroll 4
      for (int pack = 0; pack < packs_; ++pack, source += plan_.stride, target += plan_.threads) {
        start_copy<X, V>(target, source, async);
      }
    };
    plan_.async_copies ? copy(true) : copy(false);
  }

  NORMA_DEVICE void wait() {
    commit_copies();
    if (is_masked()) {
#pragma unroll 4
      for (int pack = 0; pack < packs_; ++pack) {
        padding_ |= (job_.padding[first_position_ + pack * plan_.height] != 0 ? 1U : 0U) << pack;
      }
    }
    wait_for_copies(0);
  }

  /// Where one of the thread's packs is, in shared memory and in a tensor.
  struct Place {
    const Raw<X, V>* slot;
    int64_t offset;
  };

  /// Calls body(place, padded). Without a mask, that is a copy of the body in which `padded` is a constant.
  template <class Body>
  NORMA_DEVICE void each_pack(Body body) const {
    Place place{first_slot(), offset()};
    const auto advance = [&] { place = {place.slot + plan_.threads, place.offset + plan_.stride}; };
    if (is_masked()) {
#pragma unroll 1
      for (int pack = 0; pack < packs_; ++pack, advance()) body(place, (padding_ >> pack & 1) != 0 ? kAll<V> : 0);
    } else {
#pragma unroll 2
      for (int pack = 0; pack < packs_; ++pack, advance()) body(place, 0);
    }
  }
  NORMA_DEVICE Pack<A, V> staged(int index, Place place) const {
    return load_pack<A, X, V>(place.slot + index * plan_.tensor_slots);
  }
  NORMA_DEVICE static void store(void* tensor, Place place, const Pack<A, V>& values) {
    store_pack(static_cast<X*>(tensor) + place.offset, values);
  }

  /// The elements of each group that are in this slice, and not padding.
  NORMA_DEVICE A count() const {
    if (!is_masked()) return A(positions_ * group_width_);
    ThreadGroup block(plan_.threads, shared_memory());
    const A positions = block.sum(A(column_ == 0 ? packs_ - __popc(padding_) : 0));
    return positions * A(group_width_);
  }

  /// Adds up each column over the block, passes the result through finish(column, sums), and adds up each group.
  template <class Finish>
  NORMA_DEVICE Pair<A> sum_groups(const Pack<Pair<A>, V>& own, Finish finish) {
    auto* sums = reinterpret_cast<Pair<A>*>(shared_memory() + kThreadGroupSharedBytes);
    auto* totals = reinterpret_cast<Pair<A>*>(shared_memory() + plan_.totals_offset);
    if (is_active()) each_element<V>([&](int e) { sums[y_ * plan_.pitch + column_ + e] = own[e]; });
    __syncthreads();
    ThreadGroup column_team(plan_.column_team);
#pragma unroll 1
    for (int first = 0; first < columns_; first += column_team.teams()) {
      const int column = first + column_team.index();
      const Pair<A> total = sum_pairs<A>(sums + column, column < columns_ ? plan_.height : 0, column_team, plan_.pitch);
      if (column < columns_ && column_team.rank() == 0) totals[column] = finish(column, total);
    }
    __syncthreads();
    return sum_pairs<A>(totals + team.index() * group_width_, owns_group() ? group_width_ : 0, team);
  }

  /// Gives each element the value that its group's team holds. A barrier must come between two calls.
  template <class T>
  NORMA_DEVICE Pack<T, V> spread(const T& value) const {
    T* values = reinterpret_cast<T*>(shared_memory() + plan_.values_offset);
    if (leads_group()) values[team.index()] = value;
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
    StatsOf<K> stats;
    A weight;
  };

  /// The statistics and parameters of a thread's columns.
  struct Coefficients {
    Pack<GroupValues, V> groups;
    Pack<A, V> weights, biases;

    NORMA_DEVICE const StatsOf<K>& stats(int e) const { return groups[e].stats; }
    NORMA_DEVICE A weight(int e) const { return K::kCentred ? weights[e] : groups[e].weight; }
    NORMA_DEVICE A bias(int e) const { return biases[e]; }
  };

  /// Loads the parameters of the thread's columns, and returns the weight of its team's group.
  NORMA_DEVICE A load_parameters(Coefficients& coefficients) const {
    if constexpr (K::kCentred) {
      with_parameter_type<X>(job_, [&](auto type) {
        RawParameters<decltype(type), V> raw;
        raw.start_at(job_, first_column + (is_active() ? column_ : 0));
        raw.template load<true>(job_);
        raw.widen_into(coefficients.weights, coefficients.biases);
      });
      return 1;
    } else {
      return parameters_at<X, false>(job_, first_group_ + team_group()).first;
    }
  }

  NORMA_DEVICE bool leads_group() const { return owns_group() && team.rank() == 0; }
  /// Of the team's group, among all samples' groups.
  NORMA_DEVICE int64_t row() const { return first_row_ + team_group(); }
  NORMA_DEVICE Seat seat() const { return {first_row_, groups_, team.index(), leads_group()}; }

 private:
  NORMA_DEVICE bool is_masked() const { return K::kGated && job_.padding != nullptr; }
  NORMA_DEVICE bool owns_group() const { return team.index() < groups_; }
  NORMA_DEVICE int team_group() const { return min(team.index(), groups_ - 1); }
  NORMA_DEVICE bool is_active() const { return y_ < plan_.height && column_ < columns_; }
  NORMA_DEVICE int64_t offset() const { return first_position_ * job_.all_channels() + first_column + column_; }
  NORMA_DEVICE Raw<X, V>* first_slot() const {
    return reinterpret_cast<Raw<X, V>*>(shared_memory() + plan_.staging_offset) + threadIdx.x;
  }

  const Job& job_;
  const ColumnPlan& plan_;
  int64_t first_group_, first_row_, first_position_;
  int groups_, columns_, positions_, group_width_;
  int y_, column_, own_group_, packs_;
  unsigned padding_ = 0;  // a bit for each pack

 public:
  ThreadGroup team;
  int64_t first_column, partial_row;
};

}  // namespace norma::gpu
