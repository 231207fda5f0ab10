#pragma once

#include "cuda/norm/row_pipeline.cuh"

namespace norma::gpu {

template <class K, bool PerElement>
class RowForward : public RowWorker<K, PerElement, NormForward> {
  using Base = RowWorker<K, PerElement, NormForward>;
  using X = typename K::X;
  using Y = typename K::Y;
  using A = typename K::A;
  using Base::job;
  using Base::share;
  using Base::team;

 public:
  using Base::Base;
  using Base::V;
  using Part = Moments<A>;

  NORMA_DEVICE void fetch_row(const Row& row) const {
    this->template fetch<X>(job.x, row, 0);
    if (!K::kGated && job.residual != nullptr) this->template fetch<X>(job.residual, row, 1);
  }
  NORMA_DEVICE void begin() {
    if (this->launch.phase != Phase::reduce) this->load_parameters(K::kCentred);
  }
  NORMA_DEVICE void end() {}

  NORMA_DEVICE void enter(const Row& row) {
    state_ = this->state_of(row);
    if (this->launch.phase == Phase::apply) state_.stats = StatsOf<K>::load(job.stats, row.index, job);
  }
  NORMA_DEVICE void arrived(const Row& /*row*/) {}

  NORMA_DEVICE Part reduce(const Row& row) {
    if (!K::kGated && job.residual != nullptr) add_residual(row);
    return measure<A, K::kCentred>(Source{*this, row}, job);
  }

  NORMA_DEVICE Part merge(const Part* parts, Team& warp) const {
    return measure<A, K::kCentred>(Parts<A, A, Team, int>{parts, static_cast<int>(this->plan.slices), warp}, job);
  }

  NORMA_DEVICE void apply(const Row& row, const Part& moments) {
    if (this->launch.phase == Phase::both) {
      state_.stats = StatsOf<K>::of(moments, job);
      if (row.active && team.lane() == 0 && share.slice == 0) state_.stats.save(job.stats, row.index, job);
    }
    this->template each_pack<true>(row, [&](int pack, unsigned valid) {
      const auto y =
          output_of<K>(this->template staged<X>(row, 0, pack), typename Base::Coefficients{*this, state_, pack},
                       Base::bits_of(state_.padding, pack), job);
      store_pack(this->template address<Y>(job.y, row, pack), y, valid);
    });
  }

 private:
  /// The rounded sum takes x's place in shared memory.
  NORMA_DEVICE void add_residual(const Row& row) const {
    this->each_pack(row, [&](int pack, unsigned valid) {
      const auto x = this->template staged<X>(row, 0, pack);
      const auto residual = this->template staged<X>(row, 1, pack);
      const Raw<X, V> sum = narrow<X>(make_pack<V>([&](int e) { return x[e] + residual[e]; }));
      *reinterpret_cast<Raw<X, V>*>(this->slot(row, 0, pack)) = sum;
      store_raw<X, V>(this->template address<X>(job.sum, row, pack), sum, valid);
    });
  }

  NORMA_DEVICE unsigned left_out(int pack, unsigned valid) const {
    return (valid ^ kAll<V>) | Base::bits_of(state_.padding, pack);
  }

  /// The team's slice as a source for measure().
  struct Source {
    RowForward& worker;
    const Row& row;

    NORMA_DEVICE Pair<A> total(A scale) const {
      A sum = 0;
      int count = 0;
      worker.each_pack(row, [&](int pack, unsigned valid) {
        auto x = worker.template staged<X>(row, 0, pack);
        clear(x, worker.left_out(pack, valid));
        each_element<V>([&](int e) { sum = fma(x[e], scale, sum); });
        count += V - __popc(worker.left_out(pack, valid));
      });
      if constexpr (K::kGated)
        return worker.team.sum(Pair<A>{sum, A(count)});
      else
        return {worker.team.sum(sum), A(worker.share.length)};
    }

    NORMA_DEVICE Pair<A> deviations(A scale, A centre) const {
      Pair<A> sums{0, 0};
      worker.each_pack(row, [&](int pack, unsigned valid) {
        auto d = worker.template staged<X>(row, 0, pack);
        each_element<V>([&](int e) { d[e] = K::kCentred ? fma(d[e], scale, -centre) : d[e] * scale; });
        clear(d, worker.left_out(pack, valid));
        each_element<V>([&](int e) { sums = {sums.first + d[e], fma(d[e], d[e], sums.second)}; });
      });
      if constexpr (K::kCentred)
        return worker.team.sum(sums);
      else
        return {0, worker.team.sum(sums.second)};
    }

    NORMA_DEVICE static bool any(bool flag) { return Team::any(flag); }
  };

  typename Base::RowState state_;
};

template <class K, bool PerElement>
__global__ void __launch_bounds__(kMaxThreads, kRowBlocks<K, PerElement>)
    forward_rows(const __grid_constant__ NormLaunch<NormForward, RowPlan> launch) {
  run_rows<RowForward<K, PerElement>>(launch);
}

}  // namespace norma::gpu
