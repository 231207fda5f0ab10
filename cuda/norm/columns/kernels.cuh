// The kernels for groups that are columns: channels-last GroupNorm, and WeightNorm and L2Norm across an axis.
#pragma once

#include "cuda/norm/columns/tile.cuh"

namespace norma::gpu {

/// A tile's groups as sources for compute_moments(), all at once: each team asks about its own. The first guess of
/// every mean is zero, so the first pass need not hand any to the threads.
template <class K, int V>
struct ColumnSource {
  using A = typename K::A;
  ColumnTile<K, V, NormForward>& tile;
  bool first_pass = true;

  NORMA_DEVICE Pair<A> total(A /*scale*/) const { return {0, tile.count()}; }

  NORMA_DEVICE Pair<A> deviations(A scale, A centre) {
    auto shifts = make_pack<V>([](int) { return Pair<A>{1, 0}; });
    if (!first_pass) shifts = tile.spread(Pair<A>{scale, centre});
    first_pass = false;
    Pack<Pair<A>, V> sums = {};
    tile.each_pack([&](auto place, unsigned padded) {
      if (padded != 0) return;
      const Pack<A, V> x = tile.staged(0, place);
      each_element<V>([&](int e) {
        const A d = K::kCentred ? fma(x[e], shifts[e].first, -shifts[e].second) : x[e] * shifts[e].first;
        sums[e] = {K::kCentred ? sums[e].first + d : 0, fma(d, d, sums[e].second)};
      });
    });
    return tile.sum_groups(sums, [](int /*column*/, Pair<A> total) { return total; });
  }

  NORMA_DEVICE static bool any(bool flag) { return __syncthreads_or(flag) != 0; }
};

template <class K, int V>
__global__ void __launch_bounds__(kMaxThreads, 1)
    forward_columns(const __grid_constant__ NormLaunch<NormForward, ColumnPlan> launch) {
  using A = typename K::A;
  using Tile = ColumnTile<K, V, NormForward>;
  const NormForward& job = launch.job;
  Turns<K, NormLaunch<NormForward, ColumnPlan>> turns(launch);
  turns.run([&](Item item) {
    Tile tile(launch, item);
    launch.start([&] { tile.fetch(job.x, 0); });
    typename Tile::Coefficients coefficients;
    RawStats<A, K::kCentred> saved;
    if (launch.phase == Phase::apply) saved.load(job.stats, tile.row(), job);
    const A weight = tile.load_parameters(coefficients);
    typename Tile::GroupValues group{saved.get(job), weight};
    tile.wait();

    if (launch.phase != Phase::apply) {
      Moments<A> moments = compute_moments<A, K::kCentred>(ColumnSource<K, V>{tile}, job);
      if (!turns.complete(tile.seat(), tile.team, moments)) return false;
      group.stats = StatsOf<K>::of(moments, job);
      if (tile.leads_group() && item.slice == 0) group.stats.save(job.stats, tile.row(), job);
    }
    coefficients.groups = tile.spread(group);
    tile.each_pack([&](auto place, unsigned padded) {
      tile.store(job.y, place, output_of<K>(tile.staged(0, place), coefficients, padded, job));
    });
    return true;
  });
}

template <class K, int V>
__global__ void __launch_bounds__(kMaxThreads, 1)
    backward_columns(const __grid_constant__ NormLaunch<NormBackward, ColumnPlan> launch) {
  using A = typename K::A;
  using Tile = ColumnTile<K, V, NormBackward>;
  const NormBackward& job = launch.job;
  Turns<K, NormLaunch<NormBackward, ColumnPlan>> turns(launch);
  turns.run([&](Item item) {
    Tile tile(launch, item);
    launch.start([&] {
      tile.fetch(job.x, 0);
      tile.fetch(job.dy, 1);
    });
    RawStats<A, K::kCentred> saved;
    saved.load(job.stats, tile.row(), job);
    Pair<A> projection{};
    if (launch.phase == Phase::apply) projection = static_cast<const Pair<A>*>(launch.projections)[tile.row()];
    typename Tile::Coefficients coefficients;
    const A weight = tile.load_parameters(coefficients);
    const typename Tile::GroupValues group{saved.get(job), weight};
    coefficients.groups = tile.spread(group);
    tile.wait();
    const auto terms_at = [&](auto place, unsigned padded) {
      return terms_of<K>(tile.staged(0, place), tile.staged(1, place), coefficients, padded, job);
    };

    if (launch.phase != Phase::apply) {
      Pack<Pair<A>, V> own = {};
      tile.each_pack([&](auto place, unsigned padded) {
        const Terms<A, V> terms = terms_at(place, padded);
        each_element<V>([&](int e) {
          own[e] = {K::kCentred ? own[e].first + terms.dy[e] : 0, fma(terms.dy[e], terms.normal[e], own[e].second)};
        });
      });
      Pair<A> sums = tile.sum_groups(own, [&](int within, Pair<A> total) {
        if constexpr (!K::kCentred) return total;
        const int64_t column = tile.first_column + within;
        return weigh<true>(launch, total, parameters_at<typename K::X, false>(job, column).first,
                           tile.partial_row * job.all_channels() + column, true);
      });
      if (!turns.complete(tile.seat(), tile.team, sums)) return false;
      if constexpr (!K::kCentred) {
        sums = weigh<false>(launch, sums, group.weight, tile.row(), tile.leads_group() && item.slice == 0);
      }
      projection = group.stats.projection(sums, job);
    }
    if (job.dx == nullptr) return true;
    if (launch.phase == Phase::apply) __syncthreads();
    const Pack<Pair<A>, V> projections = tile.spread(projection);
    tile.each_pack([&](auto place, unsigned padded) {
      const auto of_element = [&](int e) { return projections[e]; };
      tile.store(job.dx, place, input_grad_of<K>(terms_at(place, padded), coefficients, of_element, padded, job));
    });
    return true;
  });
}

}  // namespace norma::gpu
