// What the forward and backward column kernels share: a block's slice of a tile, and sums over it. A thread's packs
// are all in the same columns. For each group of the tile there is a small team that holds its sums.
#pragma once

#include "cuda/norm/formulas.cuh"
#include "cuda/norm/launch.cuh"
#include "cuda/norm/mailbox.cuh"
#include "cuda/norm/staging.cuh"

namespace norma::gpu {

template <class K, int V, class Job>
class ColumnTile {
  using X = typename K::X;
  using A = typename K::A;

 public:
  NORMA_DEVICE ColumnTile(const NormLaunch<Job, ColumnPlan>& launch, int64_t item)
      : launch_(launch), job_(launch.job), plan_(launch.plan), team(launch.plan.group_team) {
    const int64_t tile = item / plan_.slices;
    slice_ = item - tile * plan_.slices;
    const int64_t sample = tile / plan_.tiles;
    const int64_t first_group = (tile - sample * plan_.tiles) * plan_.tile_groups;
    const int64_t band = slice_ / plan_.pieces;
    const int64_t skipped = (slice_ - band * plan_.pieces) * plan_.lanes * V;
    groups_ = static_cast<int>(min(int64_t{plan_.tile_groups}, job_.groups - first_group));
    columns_ = static_cast<int>(min(int64_t{plan_.lanes * V}, groups_ * job_.channels - skipped));
    group_width_ = columns_ / groups_;
    first_row_ = sample * job_.groups + first_group;
    first_column = first_group * job_.channels + skipped;
    partial_row = sample * plan_.bands + band;

    y_ = threadIdx.x / plan_.lanes;
    column_ = (threadIdx.x - y_ * plan_.lanes) * V;
    const int64_t position = band * plan_.height * plan_.packs + y_;
    const auto left = static_cast<int>(min(job_.positions - position, int64_t{plan_.height * plan_.packs}));
    packs_ = is_active() && left > 0 ? ceil_div(left, plan_.height) : 0;
    first_position_ = sample * job_.positions + position;
  }

  /// Starts the copies of a tensor's slice into shared memory.
  NORMA_DEVICE void fetch(const void* tensor, int index) const {
    const X* source = static_cast<const X*>(tensor) + offset();
    const auto copy = [&](bool async) {
#pragma unroll 4
      for (int pack = 0; pack < packs_; ++pack) start_copy<X, V>(slot(index, pack), source + pack * stride(), async);
    };
    plan_.async_copies ? copy(true) : copy(false);
  }

  NORMA_DEVICE void wait() {
    commit_copies();
    if (K::kGated && job_.padding != nullptr) {
#pragma unroll 4
      for (int pack = 0; pack < packs_; ++pack) {
        padding_ |= (job_.padding[first_position_ + pack * plan_.height] != 0 ? 1U : 0U) << pack;
      }
    }
    wait_for_copies(0);
  }

  /// Calls body(pack, padded).
  template <class Body>
  NORMA_DEVICE void each_pack(Body body) const {
#pragma unroll 2
    for (int pack = 0; pack < packs_; ++pack) body(pack, K::kGated && (padding_ >> pack & 1) != 0 ? kAll<V> : 0);
  }
  NORMA_DEVICE Pack<A, V> staged(int index, int pack) const { return load_pack<A, X, V>(slot(index, pack)); }
  NORMA_DEVICE void store(void* tensor, int pack, const Pack<A, V>& values) const {
    store_pack(static_cast<X*>(tensor) + offset() + pack * stride(), values);
  }

  /// Adds up each column over the block, passes the result through finish(column, sums), and adds up each group.
  template <class Finish>
  NORMA_DEVICE Pair<A> sum_groups(const Pack<Pair<A>, V>& own, Finish finish) {
    auto* sums = reinterpret_cast<Pair<A>*>(sums_area());
    auto* totals = reinterpret_cast<Pair<A>*>(sums_area() + plan_.sums_bytes);
    if (is_active()) each_element<V>([&](int e) { sums[y_ * plan_.pitch + column_ + e] = own[e]; });
    __syncthreads();
    Team column_team(plan_.column_team);
    for (int first = 0; first < columns_; first += plan_.threads / plan_.column_team) {
      const int column = first + column_team.index();
      const Pair<A> total = sum_parts<A>(sums + column, column < columns_ ? plan_.height : 0, column_team, plan_.pitch);
      if (column < columns_ && column_team.lane() == 0) totals[column] = finish(column, total);
    }
    __syncthreads();
    return sum_parts<A>(totals + team.index() * group_width_, owns_group() ? group_width_ : 0, team);
  }

  /// Gives each element the value that its group's team holds.
  template <class T>
  NORMA_DEVICE Pack<T, V> spread(const T& value) const {
    T* values =
        reinterpret_cast<T*>(sums_area() + plan_.sums_bytes + round_up(plan_.lanes * V * int{sizeof(Pair<A>)}, 16));
    __syncthreads();
    if (leads_group()) values[team.index()] = value;
    __syncthreads();
    int group = is_active() ? column_ / group_width_ : 0;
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

  /// Takes this slice's part of the team's group, and returns the whole group's. In a first pass, only saves it.
  template <class Part, class Merge>
  NORMA_DEVICE Part complete(const Part& part, Mailbox<Part>& mailbox, Merge merge) {
    if (launch_.phase == Phase::reduce && leads_group()) {
      static_cast<Part*>(launch_.parts)[row() * plan_.slices + slice_] = part;
    }
    if (plan_.strategy != Strategy::exchange) return part;
    const auto slices = static_cast<int>(plan_.slices);
    auto* parts = reinterpret_cast<Part*>(sums_area());
    mailbox.post(part, team.index() * slices + static_cast<int>(slice_), leads_group());
    mailbox.collect(parts, groups_ * slices);
    return merge(parts + team.index() * slices, owns_group() ? slices : 0);
  }

  /// The statistics and parameters of a thread's columns.
  struct Coefficients {
    Pack<StatsOf<K>, V> all_stats;
    Pack<A, V> weights, biases;

    NORMA_DEVICE const StatsOf<K>& stats(int e) const { return all_stats[e]; }
    NORMA_DEVICE A weight(int e) const { return weights[e]; }
    NORMA_DEVICE A bias(int e) const { return biases[e]; }
  };

  NORMA_DEVICE void load_parameters(Coefficients& coefficients) const {
    const auto load = [&](Array source, A missing) {
      if (!source) return make_pack<V>([&](int) { return missing; });
      return gather_parameters<A, V>(source, 0, first_column + column_, weight_run(), is_active() ? kAll<V> : 0);
    };
    coefficients.weights = load(job_.weight, 1);
    if constexpr (K::kCentred) coefficients.biases = load(job_.bias, 0);
  }

  NORMA_DEVICE int64_t weight_run() const { return job_.weight_per_group ? job_.channels : 1; }
  NORMA_DEVICE bool owns_group() const { return team.index() < groups_; }
  NORMA_DEVICE bool leads_group() const { return owns_group() && team.lane() == 0; }
  NORMA_DEVICE bool is_first_slice() const { return slice_ == 0; }
  /// Of the team's group, among all samples' groups.
  NORMA_DEVICE int64_t row() const { return first_row_ + min(team.index(), groups_ - 1); }

 private:
  NORMA_DEVICE bool is_active() const { return y_ < plan_.height && column_ < columns_; }
  NORMA_DEVICE int64_t offset() const { return first_position_ * job_.all_channels() + first_column + column_; }
  NORMA_DEVICE int64_t stride() const { return plan_.height * job_.all_channels(); }
  NORMA_DEVICE char* sums_area() const { return shared_memory() + plan_.staging_bytes; }
  NORMA_DEVICE Raw<X, V>* slot(int index, int pack) const {
    return reinterpret_cast<Raw<X, V>*>(shared_memory()) + (index * plan_.packs + pack) * plan_.threads + threadIdx.x;
  }

  const NormLaunch<Job, ColumnPlan>& launch_;
  const Job& job_;
  const ColumnPlan& plan_;
  int64_t slice_, first_row_, first_position_;
  int groups_, columns_, group_width_;
  int y_, column_, packs_;
  unsigned padding_ = 0;  // a bit for each pack

 public:
  Team team;
  int64_t first_column, partial_row;
};

}  // namespace norma::gpu
