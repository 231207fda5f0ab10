// The kernels for groups that are columns: channels-last GroupNorm, and WeightNorm and L2Norm across an axis.
#pragma once

#include "cuda/norm/column_tile.cuh"

namespace norma::gpu {

/// A tile's groups as sources for measure(), all at once: each team asks about its own.
template <class K, int V>
struct ColumnSource {
  using A = typename K::A;
  ColumnTile<K, V, NormForward>& tile;

  NORMA_DEVICE Pair<A> total(A scale) const {
    return sum_valid(scale, 0, [](Pair<A> sums, A x) { return Pair<A>{sums.first + x, sums.second + 1}; });
  }
  NORMA_DEVICE Pair<A> deviations(A scale, A centre) const {
    return sum_valid(scale, centre, [](Pair<A> sums, A d) {
      return Pair<A>{K::kCentred ? sums.first + d : 0, fma(d, d, sums.second)};
    });
  }
  NORMA_DEVICE static bool any(bool flag) { return __syncthreads_or(flag) != 0; }

 private:
  template <class Add>
  NORMA_DEVICE Pair<A> sum_valid(A scale, A centre, Add add) const {
    const Pack<Pair<A>, V> shifts = tile.spread(Pair<A>{scale, centre});
    Pack<Pair<A>, V> sums = {};
    tile.each_pack([&](int pack, unsigned padded) {
      if (padded != 0) return;
      const Pack<A, V> x = tile.staged(0, pack);
      each_element<V>([&](int e) { sums[e] = add(sums[e], fma(x[e], shifts[e].first, -shifts[e].second)); });
    });
    return tile.sum_groups(sums, [](int /*column*/, Pair<A> total) { return total; });
  }
};

template <class K, int V>
__global__ void __launch_bounds__(kMaxThreads, 1)
    forward_columns(const __grid_constant__ NormLaunch<NormForward, ColumnPlan> launch) {
  using A = typename K::A;
  using Tile = ColumnTile<K, V, NormForward>;
  const NormForward& job = launch.job;
  Mailbox<Moments<A>> mailbox(launch.mailbox, launch.plan);
  for (int64_t turn = blockIdx.x; turn < launch.plan.items; turn += gridDim.x) {
    Tile tile(launch, launch.item(turn));
    wait_for_earlier_kernels();
    tile.fetch(job.x, 0);
    typename Tile::Coefficients coefficients;
    StatsOf<K> stats;
    if (launch.phase != Phase::reduce) tile.load_parameters(coefficients);
    if (launch.phase == Phase::apply) stats = StatsOf<K>::load(job.stats, tile.row(), job);
    tile.wait();

    if (launch.phase != Phase::apply) {
      const Moments<A> own = measure<A, K::kCentred>(ColumnSource<K, V>{tile}, job);
      const Moments<A> moments = tile.complete(own, mailbox, [&](const Moments<A>* parts, int count) {
        return measure<A, K::kCentred>(Parts<A, A, Team, int>{parts, count, tile.team}, job);
      });
      if (launch.phase == Phase::reduce) continue;
      stats = StatsOf<K>::of(moments, job);
      if (tile.leads_group() && tile.is_first_slice()) stats.save(job.stats, tile.row(), job);
    }
    coefficients.all_stats = tile.spread(stats);
    tile.each_pack([&](int pack, unsigned padded) {
      tile.store(job.y, pack, output_of<K>(tile.staged(0, pack), coefficients, padded, job));
    });
  }
}

template <class K, int V>
__global__ void __launch_bounds__(kMaxThreads, 1)
    backward_columns(const __grid_constant__ NormLaunch<NormBackward, ColumnPlan> launch) {
  using A = typename K::A;
  using Tile = ColumnTile<K, V, NormBackward>;
  const NormBackward& job = launch.job;
  Mailbox<Pair<A>> mailbox(launch.mailbox, launch.plan);
  for (int64_t turn = blockIdx.x; turn < launch.plan.items; turn += gridDim.x) {
    Tile tile(launch, launch.item(turn));
    wait_for_earlier_kernels();
    tile.fetch(job.x, 0);
    tile.fetch(job.dy, 1);
    const auto stats = StatsOf<K>::load(job.stats, tile.row(), job);
    typename Tile::Coefficients coefficients;
    tile.load_parameters(coefficients);
    coefficients.all_stats = tile.spread(stats);
    Pair<A> projection{};
    if (launch.phase == Phase::apply) projection = static_cast<const Pair<A>*>(launch.projections)[tile.row()];
    tile.wait();
    const auto terms_at = [&](int pack, unsigned padded) {
      return terms_of<K>(tile.staged(0, pack), tile.staged(1, pack), coefficients, padded, job);
    };

    if (launch.phase != Phase::apply) {
      Pack<Pair<A>, V> sums = {};
      tile.each_pack([&](int pack, unsigned padded) {
        const Terms<A, V> terms = terms_at(pack, padded);
        each_element<V>([&](int e) {
          sums[e] = {K::kCentred ? sums[e].first + terms.dy[e] : 0, fma(terms.dy[e], terms.normal[e], sums[e].second)};
        });
      });
      // A column's Σdy and Σdy·x̂ are its partial gradients, and times its weight, its share of the group's sums.
      const Pair<A> own = tile.sum_groups(sums, [&](int within, Pair<A> total) {
        const int64_t column = tile.first_column + within;
        const A weight = job.weight ? job.weight.load_float<A>(column / tile.weight_run()) : 1;
        if (launch.dbias) launch.dbias.store_float(tile.partial_row * job.all_channels() + column, total.first);
        if (launch.dweight) launch.dweight.store_float(tile.partial_row * job.all_channels() + column, total.second);
        return Pair<A>{total.first * weight, total.second * weight};
      });
      projection = stats.projection(
          tile.complete(own, mailbox,
                        [&](const Pair<A>* parts, int count) { return sum_parts<A>(parts, count, tile.team); }),
          job);
    }
    if (launch.phase == Phase::reduce || job.dx == nullptr) continue;
    const Pack<Pair<A>, V> projections = tile.spread(projection);
    tile.each_pack([&](int pack, unsigned padded) {
      const auto of_element = [&](int e) { return projections[e]; };
      tile.store(job.dx, pack, input_grad_of<K>(terms_at(pack, padded), coefficients, of_element, padded, job));
    });
  }
}

}  // namespace norma::gpu
