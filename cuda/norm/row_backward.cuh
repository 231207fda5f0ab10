#pragma once

#include "cuda/norm/row_pipeline.cuh"

namespace norma::gpu {

/// One pass gives dx and the partial gradients of the parameters. With a weight for each element, a thread sums
/// those in registers over all its rows.
template <class K, bool PerElement>
class RowBackward : public RowWorker<K, PerElement, NormBackward> {
  using Base = RowWorker<K, PerElement, NormBackward>;
  using X = typename K::X;
  using Y = typename K::Y;
  using A = typename K::A;
  using Saved = std::conditional_t<K::kFromOutput, Y, X>;
  using Coefficients = typename Base::Coefficients;
  using Base::job;
  using Base::launch;
  using Base::plan;
  using Base::share;
  using Base::team;

 public:
  using Base::Base;
  using Base::V;
  using Part = Pair<A>;  // Σg and Σg·x̂

  NORMA_DEVICE void fetch_row(const Row& row) const {
    this->template fetch<Saved>(job.x, row, 0);
    this->template fetch<Y>(job.dy, row, 1);
    if (!K::kGated && job.dsum != nullptr) this->template fetch<X>(job.dsum, row, 2);
    if (!row.active || team.lane() % 32 != 0) return;
    const int fields = K::kCentred ? job.stat_fields : 1;
    const A* stats = static_cast<const A*>(job.stats) + row.index * fields;
    each_element<K::kCentred ? (K::kGated ? 4 : 3) : 1>([&](int i) {
      if (i < 3 || i < fields) start_copy<A, 1>(staged_stats(row) + i, stats + i, plan.async_copies);
    });
  }

  NORMA_DEVICE void begin() {
    this->load_parameters(K::kCentred && (K::kGated || K::kFromOutput));
    if constexpr (PerElement) {
      Base::unrolled(Base::kPacks, [&](int pack) {
        dweights_[pack] = dbiases_[pack] = {};
        if constexpr (K::kFromOutput) invert_weights(pack);
      });
    }
  }

  NORMA_DEVICE void enter(const Row& row) { state_ = this->state_of(row); }
  NORMA_DEVICE void arrived(const Row& row) {
    __syncwarp();
    state_.stats = StatsOf<K>::load(staged_stats(row), 0, job);
    __syncwarp();
  }

  NORMA_DEVICE Part reduce(const Row& row) {
    Part sums{0, 0};
    this->template each_pack<true>(row, [&](int pack, unsigned valid) {
      Terms<A, V> terms = terms_at(row, pack);
      if (valid != kAll<V>) {
        clear(terms.normal, ~valid);
        clear(terms.dy, ~valid);
      }
      each_element<V>([&](int e) {
        A g = terms.dy[e];
        if constexpr (PerElement) {
          dweights_[pack][e] = fma(g, terms.normal[e], dweights_[pack][e]);
          if constexpr (K::kCentred) dbiases_[pack][e] += g;
          g = rounded_product(g, this->weights[pack][e]);
        }
        sums = {sums.first + g, fma(g, terms.normal[e], sums.second)};
      });
    });
    if constexpr (K::kCentred)
      sums = team.sum(sums);
    else
      sums = {0, team.sum(sums.second)};
    if constexpr (PerElement) {
      return sums;
    } else {
      if (row.active && team.lane() == 0) {
        const int64_t at = row.index * plan.slices + share.slice;
        if (launch.dweight) launch.dweight.store_float(at, sums.second);
        if (K::kCentred && launch.dbias) launch.dbias.store_float(at, sums.first);
      }
      return {rounded_product(sums.first, state_.weight), sums.second * state_.weight};
    }
  }

  NORMA_DEVICE Part merge(const Part* parts, Team& warp) const {
    return sum_parts<A>(parts, static_cast<int>(plan.slices), warp);
  }

  NORMA_DEVICE void apply(const Row& row, const Part& sums) const {
    if (job.dx == nullptr) return;
    const Pair<A> projection = launch.phase == Phase::apply ? static_cast<const Pair<A>*>(launch.projections)[row.index]
                                                            : state_.stats.projection(sums, job);
    this->template each_pack<true>(row, [&](int pack, unsigned valid) {
      auto dx = input_grad_of<K>(
          terms_at(row, pack), Coefficients{*this, state_, pack}, [&](int) { return projection; },
          Base::bits_of(state_.padding, pack), job);
      if (!K::kGated && job.dsum != nullptr) {
        const auto added = this->template staged<X>(row, 2, pack);
        each_element<V>([&](int e) { dx[e] += added[e]; });
      }
      store_pack(this->template address<X>(job.dx, row, pack), dx, valid);
    });
  }

  NORMA_DEVICE void end() const {
    if constexpr (PerElement) {
      if (launch.phase == Phase::apply) return;
      if (launch.dweight) write_partials(dweights_, launch.dweight);
      if (K::kCentred && launch.dbias) write_partials(dbiases_, launch.dbias);
    }
  }

 private:
  /// A row's statistics arrive with the row, once for each team or warp.
  NORMA_DEVICE A* staged_stats(const Row& row) const {
    const int group = threadIdx.x >> (__ffs(min(plan.team, 32)) - 1);
    return reinterpret_cast<A*>(shared_memory() + row.stage_offset + plan.stats_offset) + 4 * group;
  }

  NORMA_DEVICE Terms<A, V> terms_at(const Row& row, int pack) const {
    return terms_of<K>(this->template staged<Saved>(row, 0, pack), this->template staged<Y>(row, 1, pack),
                       Coefficients{*this, state_, pack}, Base::bits_of(state_.padding, pack), job);
  }

  NORMA_DEVICE void invert_weights(int pack) {
    int zero = -1;
    each_element<V>([&](int e) {
      this->inverse_weights[pack][e] = reciprocal(this->weights[pack][e]);
      if (this->weights[pack][e] == 0) zero = e;
    });
    if (zero >= 0 && pack < share.packs) {
      note_fault(launch.fault, Fault::Kind::zero_weight, share.begin + share.column + pack * share.pitch + zero, 0);
    }
  }

  /// The sums go through the idle stages, so that neighbouring threads write neighbouring columns.
  NORMA_DEVICE void write_partials(const typename Base::Columns& sums, Array partials) const {
    A* all = reinterpret_cast<A*>(shared_memory());
    const int capacity = plan.packs * share.pitch;
    A* own = all + team.index() * capacity;
    __syncthreads();
    Base::unrolled(plan.packs, [&](int pack) {
      *reinterpret_cast<Pack<A, V>*>(own + pack * share.pitch + team.lane() * V) = sums[pack];
    });
    __syncthreads();
    with_float_type(partials.dtype, [&](auto type) {
      using T = decltype(type);
      if (!plan.folds) {
        T* out = partials.as<T>() + share.first_row * job.width() + share.begin;
        for (int column = team.lane(); share.own_steps > 0 && column < share.length; column += team.size()) {
          out[column] = convert<T>(own[share.head + column]);
        }
        return;
      }
      const int teams = plan.threads / plan.team;
      const int first_head = static_cast<int>(share.bundle * teams * job.width() & (V - 1));
#pragma unroll 1
      for (int column = threadIdx.x; column < share.length; column += plan.threads) {
        A total = 0;
#pragma unroll 4
        for (int t = 0; t < teams; ++t)
          total += all[t * capacity + ((first_head + t * share.length) & (V - 1)) + column];
        partials.as<T>()[share.bundle * job.width() + column] = convert<T>(total);
      }
    });
    __syncthreads();
  }

  typename Base::RowState state_;
  typename Base::Columns dweights_, dbiases_;
};

template <class K, bool PerElement>
__global__ void __launch_bounds__(kMaxThreads, kRowBlocks<K, PerElement>)
    backward_rows(const __grid_constant__ NormLaunch<NormBackward, RowPlan> launch) {
  run_rows<RowBackward<K, PerElement>>(launch);
}

}  // namespace norma::gpu
