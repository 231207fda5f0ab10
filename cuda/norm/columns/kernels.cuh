// The kernels for groups that are columns: channels-last GroupNorm, and WeightNorm and L2Norm across an axis.
#pragma once

#include "cuda/norm/columns/tile.cuh"
#include "cuda/norm/parameter_grads.cuh"

namespace norma::gpu {

/// A tile's groups as sources for compute_moments(), all at once: each group's lanes ask about their own. The first
/// guess of every mean is zero, so the first pass need not hand any to the threads.
template <class Config, int V>
struct ColumnSource {
  using Acc = typename Config::Acc;
  /// d = x·scale − centre
  struct Centring {
    Acc scale, centre;
  };

  ColumnTile<Config, V, NormForward>& tile;
  bool first_pass = true;

  NORMA_DEVICE SumAndCount<Acc> total(Acc /*scale*/) const { return {0, tile.count()}; }

  NORMA_DEVICE DeviationSums<Acc> deviations(Acc scale, Acc centre) {
    auto centrings = make_pack<V>([](int) { return Centring{1, 0}; });
    if (!first_pass) centrings = tile.broadcast(Centring{scale, centre});
    first_pass = false;
    Pack<DeviationSums<Acc>, V> sums = {};
    tile.each_pack([&](auto place, unsigned padded) {
      if (padded != 0) return;
      const Pack<Acc, V> x = tile.staged(kStagedX, place);
      each_element<V>([&](int e) {
        const Acc d =
            Config::kCentred ? fma(x[e], centrings[e].scale, -centrings[e].centre) : x[e] * centrings[e].scale;
        sums[e] = {Config::kCentred ? sums[e].sum + d : 0, fma(d, d, sums[e].squares)};
      });
    });
    return tile.sum_groups(sums, [](int /*column*/, DeviationSums<Acc> total) { return total; });
  }

  NORMA_DEVICE static bool any(bool flag) { return __syncthreads_or(flag) != 0; }
};

template <class Config, int V>
__global__ void __launch_bounds__(kMaxThreads, 1)
    forward_columns(const __grid_constant__ NormParams<NormForward, ColumnPlan> params) {
  using Acc = typename Config::Acc;
  using Tile = ColumnTile<Config, V, NormForward>;
  const NormForward& job = params.job;
  SliceFallback<Config, NormParams<NormForward, ColumnPlan>> fallback(params);
  fallback.run([&](BlockTask task) {
    Tile tile(params, task);
    params.start([&] { tile.start_loads(job.x, kStagedX); });
    typename Tile::Coefficients coefficients;
    RawStats<Acc, Config::kCentred> saved;
    if (params.phase == Phase::apply) saved.load(job.stats, tile.row(), job);
    const Acc weight = tile.load_parameters(coefficients);
    typename Tile::GroupValues group{saved.get(job), weight};
    tile.wait();

    if (params.phase != Phase::apply) {
      Moments<Acc> moments = compute_moments<Acc, Config::kCentred>(ColumnSource<Config, V>{tile}, job);
      if (!fallback.complete(tile.slot(), tile.group_lanes, moments)) return false;
      group.stats = StatsOf<Config>::of(moments, job);
      if (tile.leads_group() && task.slice == 0) group.stats.save(job.stats, tile.row(), job);
    }
    coefficients.groups = tile.broadcast(group);
    tile.each_pack([&](auto place, unsigned padded) {
      tile.store(job.y, place, output_of<Config>(tile.staged(kStagedX, place), coefficients, padded, job));
    });
    return true;
  });
}

template <class Config, int V>
__global__ void __launch_bounds__(kMaxThreads, 1)
    backward_columns(const __grid_constant__ NormParams<NormBackward, ColumnPlan> params) {
  using Acc = typename Config::Acc;
  using Tile = ColumnTile<Config, V, NormBackward>;
  const NormBackward& job = params.job;
  SliceFallback<Config, NormParams<NormBackward, ColumnPlan>> fallback(params);
  fallback.run([&](BlockTask task) {
    Tile tile(params, task);
    params.start([&] {
      tile.start_loads(job.x, kStagedX);
      tile.start_loads(job.dy, kStagedDy);
    });
    RawStats<Acc, Config::kCentred> saved;
    saved.load(job.stats, tile.row(), job);
    DxTerms<Acc> dx_terms{};
    if (params.phase == Phase::apply) dx_terms = static_cast<const DxTerms<Acc>*>(params.dx_terms)[tile.row()];
    typename Tile::Coefficients coefficients;
    const Acc weight = tile.load_parameters(coefficients);
    const typename Tile::GroupValues group{saved.get(job), weight};
    coefficients.groups = tile.broadcast(group);
    tile.wait();
    const auto inputs_at = [&](auto place, unsigned padded) {
      return grad_inputs_of<Config>(tile.staged(kStagedX, place), tile.staged(kStagedDy, place), coefficients, padded,
                                    job);
    };

    if (params.phase != Phase::apply) {
      Pack<GradSums<Acc>, V> own = {};
      tile.each_pack([&](auto place, unsigned padded) {
        const GradInputs<Acc, V> inputs = inputs_at(place, padded);
        each_element<V>([&](int e) {
          own[e] = {Config::kCentred ? own[e].g + inputs.dy[e] : 0, fma(inputs.dy[e], inputs.x_hat[e], own[e].g_x_hat)};
        });
      });
      GradSums<Acc> sums = tile.sum_groups(own, [&](int within, GradSums<Acc> total) {
        if constexpr (!Config::kCentred) return total;
        const int64_t column = tile.first_column + within;
        return store_partial_grads<true>(params, total, parameters_at<typename Config::In, false>(job, column).weight,
                                         tile.partial_row * job.all_channels() + column, true);
      });
      if (!fallback.complete(tile.slot(), tile.group_lanes, sums)) return false;
      if constexpr (!Config::kCentred) {
        sums =
            store_partial_grads<false>(params, sums, group.weight, tile.row(), tile.leads_group() && task.slice == 0);
      }
      dx_terms = group.stats.dx_terms(sums, job);
    }
    if (job.dx == nullptr) return true;
    if (params.phase == Phase::apply) __syncthreads();
    const Pack<DxTerms<Acc>, V> of_columns = tile.broadcast(dx_terms);
    tile.each_pack([&](auto place, unsigned padded) {
      const auto of_element = [&](int e) { return of_columns[e]; };
      tile.store(job.dx, place, input_grad_of<Config>(inputs_at(place, padded), coefficients, of_element, padded, job));
    });
    return true;
  });
}

}  // namespace norma::gpu
