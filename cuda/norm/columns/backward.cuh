// The backward pass of a slice: a sweep down for the sums of the gradient, and a sweep up for dx.
#pragma once

#include "cuda/norm/columns/block.cuh"
#include "cuda/norm/exchange.cuh"
#include "cuda/norm/parameter_grads.cuh"

namespace norma::gpu {

/// A pack's deviations d, and the gradient dz of what Coefficients::affine() makes of them.
template <class Config>
struct PackGradient {
  typename Coefficients<Config>::Values d, dz;
  bool is_padding;

  template <class Step>
  NORMA_DEVICE PackGradient(const Block<Config>& block, const Coefficients<Config>& coefficients, const Step& step,
                            LoopOptions options)
      : d(coefficients.deviations(block.share.x(step))),
        dz(block.share.dy(step)),
        is_padding(options.masked && block.is_padding(step.position)) {
    constexpr int V = Config::kPack;
    if (is_padding) {
      // Whatever padding holds, it changes no gradient where its own is zero.
      if (block.params.job.zero_padding) dz = {};
      const bool is_all_padding = block.tables.group(0).stats.count == 0;
      each_element<V>([&](int e) { d[e] = is_all_padding || dz[e] == 0 ? 0 : d[e]; });
    }
    const auto z = coefficients.affine(d);
    if (options.silu) each_element<V>([&](int e) { dz[e] *= silu_slope(z[e], quick_sigmoid(z[e])); });
    if (options.relu) each_element<V>([&](int e) { dz[e] = z[e] <= 0 ? 0 : dz[e]; });
    if (Config::kPerPosition) each_element<V>([&](int e) { dz[e] *= block.tables.parameters(step.position).weight; });
  }
};

/// With a weight for each position, its gradients are sums across the threads. Each leaves its terms in shared memory.
template <class Config>
struct PositionSums {
  using Sums = GradSums<typename Config::Acc>;
  const Block<Config>& block;

  NORMA_DEVICE Pack<Sums, 1>* terms(int position) const {
    const ColumnPlan& plan = block.params.plan;
    return reinterpret_cast<Pack<Sums, 1>*>(shared_memory() + plan.shared_memory.positions_offset) +
           position * (plan.tiling.across | 1);
  }

  template <class Values>
  NORMA_DEVICE void leave(int position, Values dy, Values x_hat) const {
    clear(dy, block.share.valid ^ kAll<Config::kPack>);
    clear(x_hat, block.share.valid ^ kAll<Config::kPack>);
    Sums own{0, 0};
    each_element<Config::kPack>([&](int e) { own = {own.g + dy[e], fma(dy[e], x_hat[e], own.g_x_hat)}; });
    terms(position)[block.share.lane] = {own};
  }

  /// The whole block calls this, after a barrier.
  NORMA_DEVICE void save() const {
    constexpr int V = Config::kPack;
    const auto& [params, slice, share, tables] = block;
    const ColumnTiling& tiling = params.plan.tiling;
    const int64_t first = (slice.sample * tiling.tiles + slice.tile) * params.job.positions + slice.first_position();
#pragma unroll 1
    for (int position = threadIdx.x; position < slice.positions; position += blockDim.x) {
      const int before =
          static_cast<int>((slice.first_line() + position) * tiling.pitch + slice.first_column()) & (V - 1);
      const int packs = (before + slice.columns() + V - 1) / V;
      Sums total{0, 0};
#pragma unroll 4
      for (int lane = 0; lane < packs; ++lane) total = add_fields(total, terms(position)[lane][0]);
      store_partial_grads<true>(params, total, typename Config::Acc{1}, first + position, true);
    }
  }
};

/// For SliceExchange.
template <bool Centred, class Total, class Acc>
NORMA_DEVICE GradSums<Acc> merge(const GradSums<Acc>* partials, int count, const Lanes& lanes, const Norm& /*norm*/) {
  return lanes.sum(reinterpret_cast<const Pack<GradSums<Acc>, 1>*>(partials), count, 1);
}

/// Σg and Σg·x̂ of each group's part of the slice; or Σdz and Σdz·x̂, if the weight is per group.
template <class Config, class Acc = typename Config::Acc>
NORMA_DEVICE GradSums<Acc> slice_sums(const Block<Config>& block) {
  const Coefficients<Config> coefficients = block.coefficients();
  Pack<GradSums<Acc>, Config::kPack> own = {};  // with d in the place of x̂
  block.template sweep<Direction::down>([&](const auto& step, LoopOptions options) {
    const PackGradient<Config> pack(block, coefficients, step, options);
    each_element<Config::kPack>([&](int e) {
      own[e] = {Config::kCentred ? own[e].g + pack.dz[e] : 0, fma(pack.dz[e], pack.d[e], own[e].g_x_hat)};
    });
    if constexpr (Config::kPerPosition)
      PositionSums<Config>{block}.leave(step.position, block.share.dy(step), coefficients.affine(pack.d));
  });
  const auto whole = block.sum_groups(own, [&](int column, GradSums<Acc> sums, bool saves) {
    const Normaliser<Acc> normaliser = block.tables.group_at(column).normaliser;
    sums.g_x_hat = fma(sums.g_x_hat, normaliser.gain, Config::kCentred ? sums.g * normaliser.offset : 0);
    if (Config::kPerPosition || block.tables.has_weight_per_group()) return sums;
    const int64_t first =
        (block.slice.band * block.params.job.samples + block.slice.sample) * block.params.plan.tiling.pitch +
        block.slice.first_column();
    return store_partial_grads<true>(block.params, sums, block.tables.parameters(column).weight, first + column, saves);
  });
  if constexpr (Config::kPerPosition) PositionSums<Config>{block}.save();
  return whole;
}

template <class Config>
NORMA_DEVICE void write_dx(const Block<Config>& block) {
  constexpr int V = Config::kPack;
  const NormBackward& job = block.params.job;
  const Coefficients<Config> coefficients = block.coefficients();
  const auto terms = make_pack<V>([&](int e) { return block.tables.group_at(block.column(e)).dx_terms; });
  block.template sweep<Direction::up>([&](const auto& step, LoopOptions options) {
    const PackGradient<Config> pack(block, coefficients, step, options);
    auto dx = make_pack<V>([&](int e) {
      // Padding has no part in the statistics.
      const auto through_statistics =
          pack.is_padding ? 0 : fma(pack.d[e], terms[e].slope, Config::kCentred ? terms[e].offset : 0);
      return fma(pack.dz[e], coefficients.columns[e].gain, -through_statistics) * coefficients.columns[e].factor;
    });
    if (pack.is_padding && (job.zero_padding || block.tables.group(0).stats.count == 0)) dx = {};
    block.share.store(job.dx, step, dx);
  });
}

template <class Config>
requires Config::kBackward __global__ void __launch_bounds__(resident_column_threads(true), 1)
    columns(const __grid_constant__ typename Config::Params params) {
  const NormBackward& job = params.job;
  SliceExchange<Config, ColumnParams<NormBackward>> exchange(
      params, shared_memory() + params.plan.shared_memory.partials_offset);
  exchange.run([&](BlockTask task) {
    const Block<Config> block(params, task);
    const Slice& slice = block.slice;
    block.start();
    if (params.phase != Phase::apply) {
      auto sums = slice_sums(block);
      block.look_ahead();
      const GroupLanes lanes(params.plan.tiling, slice);
      if (!exchange.complete({slice.first_row(), slice.groups, lanes.index(), lanes.leads}, lanes, sums)) return false;
      if (const int index = lanes.index(); lanes.leads) {
        if (block.tables.has_weight_per_group())
          sums = store_partial_grads<true>(params, sums, block.tables.parameters(index).weight,
                                           slice.first_row() + index, task.slice == 0);
        block.tables.group(index).set(block.tables.group(index).stats.dx_terms(sums, job));
      }
      __syncthreads();
    }
    if (job.dx != nullptr) write_dx(block);
    return true;
  });
}

}  // namespace norma::gpu
