// The sums over a slice. The whole block calls these functions, and a few lanes end up with the sums of each group.
#pragma once

#include "cuda/norm/columns/share.cuh"
#include "cuda/norm/parameter_grads.cuh"

namespace norma::gpu {

/// The lanes that hold the sums of one group of a slice.
struct GroupLanes : ThreadGroup {
  NORMA_DEVICE GroupLanes(const ColumnTiling& tiling, const Slice& slice)
      : ThreadGroup(tiling.lanes_per_group), has_group(index() < slice.groups), leads(has_group && rank() == 0) {}

  bool has_group, leads;
};

/// Adds up each column over the threads, passes the result through finish(column, sums), and adds up each group.
template <class Config, class Job, class Sums, int V, class Finish>
NORMA_DEVICE Sums sum_groups(const Share<Config, Job>& share, const Pack<Sums, V>& own, Finish finish) {
  using Acc = typename Config::Acc;
  const ColumnTiling& tiling = share.params.plan.tiling;
  const ColumnSharedMemory& layout = share.params.plan.shared_memory;
  const Slice& slice = share.slice;
  auto* sums = reinterpret_cast<Pack<Sums, 1>*>(shared_memory());
  auto* totals = reinterpret_cast<Sums*>(shared_memory() + layout.totals_offset);
  each_element<V>([&](int e) {
    if ((share.valid >> e & 1) != 0) sums[share.thread_y * layout.pitch + skewed(share.column(e))] = {own[e]};
  });
  __syncthreads();
  ThreadGroup lanes(tiling.lanes_per_column);
  const int at_once = tiling.threads >> (__ffs(lanes.size()) - 1);
#pragma unroll 1
  for (int first = 0; first < slice.columns; first += at_once) {
    const int column = first + lanes.index();
    Sums total{0, 0};
#pragma unroll 4
    for (int y = lanes.rank(); y < tiling.threads_y && column < slice.columns; y += lanes.size()) {
      const Pack<Sums, 1> other = sums[y * layout.pitch + skewed(column)];
      total = add_fields(total, other[0]);
    }
    total = sum_over<Config>(lanes, total);
    if (column < slice.columns && lanes.rank() == 0) totals[column] = finish(column, total);
  }
  __syncthreads();
  GroupLanes group(tiling, slice);
  return sum_strided<Acc>(totals + group.index() * slice.group_width, group.has_group ? slice.group_width : 0, group);
}

/// A slice's groups as sources for compute_moments(), all at once: each group's lanes ask about their own. The first
/// guess of every mean is zero, so the first pass need not hand any to the threads.
template <class Config>
struct ColumnSource {
  using Acc = typename Config::Acc;
  static constexpr int V = Config::kColumns;

  const Share<Config, NormForward>& share;
  bool first_pass = true;

  NORMA_DEVICE SumAndCount<Acc> total(Acc /*scale*/) const {
    int positions = share.slice.positions;
    if (share.is_masked()) {
#pragma unroll 1
      for (int first = 0; first < share.slice.positions; first += kWarpSize) {
        const int own = first + threadIdx.x % kWarpSize;
        positions -= __popc(__ballot_sync(kWholeWarp, own < share.slice.positions && share.tables.is_padding(own)));
      }
    }
    return {0, Acc(positions * share.slice.group_width)};
  }

  NORMA_DEVICE DeviationSums<Acc> deviations(Acc scale, Acc centre) {
    Pack<DeviationSums<Acc>, V> sums = {};
    const auto add = [&](const Pack<Acc, V>& d) {
      each_element<V>([&](int e) {
        sums[e] = {Config::kCentred ? sums[e].sum + d[e] : 0, fma(d[e], d[e], sums[e].squares)};
      });
    };
    if (first_pass && !share.is_masked()) {
      share.each_usual_piece([&](const auto& piece) { add(share.x(piece)); });
    } else {
      const GroupLanes lanes(share.params.plan.tiling, share.slice);
      if (lanes.leads) share.tables.group(lanes.index()).stats = {.centre = centre, .scale = scale};
      __syncthreads();
      const auto guesses = make_pack<V>([&](int e) { return share.tables.group(share.group(e)).stats; });
      share.each_piece([&](const auto& piece) {
        if (piece.padded != 0) return;
        const Pack<Acc, V> x = share.x(piece);
        add(make_pack<V>([&](int e) { return fma(x[e], guesses[e].scale, -guesses[e].centre); }));
      });
    }
    first_pass = false;
    return sum_groups(share, sums, [](int /*column*/, DeviationSums<Acc> total) { return total; });
  }

  NORMA_DEVICE bool any(bool flag) const {
    return __syncthreads_or(flag && GroupLanes(share.params.plan.tiling, share.slice).has_group) != 0;
  }
};

template <class Config>
NORMA_DEVICE Moments<typename Config::Acc> sum_slice(const Share<Config, NormForward>& share) {
  return compute_moments<typename Config::Acc, Config::kCentred>(ColumnSource<Config>{share}, share.params.job);
}

/// Adds up N values over some lanes, at least N of them, and gives the lane of rank i the sum of value i mod N. In each
/// round a lane hands over half of its values, so this takes about N shuffles, and not five for each value.
template <class Acc, int N>
NORMA_DEVICE Acc sum_across_lanes(Pack<Acc, N> values, int lanes) {
#pragma unroll
  for (int half = N / 2; half > 0; half /= 2) {
    const bool is_upper = (threadIdx.x & half) != 0;
    each_element<N / 2>([&](int i) {
      if (i >= half) return;
      const Acc low = values[i], high = values[i + half];
      values[i] = (is_upper ? high : low) + __shfl_xor_sync(kWholeWarp, is_upper ? low : high, half);
    });
  }
#pragma unroll 1
  for (int distance = N; distance < lanes; distance *= 2) values[0] += __shfl_xor_sync(kWholeWarp, values[0], distance);
  return values[0];
}

/// Σg and Σg·x̂ of the thread's columns, if each position has a weight. That weight's partial gradients are sums across
/// the lanes of a position, so all lanes of a warp take each step.
template <class Config>
NORMA_DEVICE auto sum_weighted_positions(const Share<Config, NormBackward>& share) {
  using Acc = typename Config::Acc;
  constexpr int V = Config::kColumns;
  const ColumnTiling& tiling = share.params.plan.tiling;
  const auto coefficients = share.coefficients();
  Pack<GradSums<Acc>, V> own = {};
  const int lane = threadIdx.x & (tiling.threads_x - 1);
  const int positions = share.thread_y < tiling.threads_y ? share.slice.positions : 0;
  const Array partials = lane % 2 == 0 ? share.params.dbias : share.params.dweight;
  auto piece = share.first_piece();
#pragma unroll 1
  for (int first = 0; first < share.slice.positions; first += kPositionBatch * tiling.threads_y) {
    const int own_position = piece.position + lane / 2 * tiling.threads_y;
    Pack<Acc, 2 * kPositionBatch> across = {};
    each_element<kPositionBatch>([&](int i) {
      if (piece.position < positions) {
        const auto c = share.at_position(coefficients, piece.position);
        const GradInputs<Acc, V> inputs = share.grad_inputs(piece, c, Norm{}).only(share.valid);
        each_element<V>([&](int e) {
          const Acc g = rounded_product(inputs.dy[e], c.weight(e));
          own[e] = {own[e].g + g, fma(g, inputs.x_hat[e], own[e].g_x_hat)};
          across[2 * i] += inputs.dy[e];
          across[2 * i + 1] = fma(inputs.dy[e], inputs.x_hat[e], across[2 * i + 1]);
        });
      }
      share.advance(piece);
    });
    const Acc total = sum_across_lanes(across, tiling.threads_x);
    if (partials && lane < 2 * kPositionBatch && own_position < positions)
      partials.store_float(share.slice.partial + own_position * tiling.tiles, total);
  }
  return own;
}

/// Σg and Σg·x̂; or Σdy and Σdy·x̂, if the weight is per group. It also stores the slice's partial gradients.
template <class Config>
NORMA_DEVICE GradSums<typename Config::Acc> sum_slice(const Share<Config, NormBackward>& share) {
  using Acc = typename Config::Acc;
  constexpr int V = Config::kColumns;
  Pack<GradSums<Acc>, V> own = {};
  if constexpr (Config::kPerPosition) {
    own = sum_weighted_positions(share);
  } else {
    share.each_piece_with_coefficients([&](const auto& piece, const auto& c, const Norm& options) {
      const GradInputs<Acc, V> inputs = share.grad_inputs(piece, c, options);
      each_element<V>([&](int e) {
        own[e] = {Config::kCentred ? own[e].g + inputs.dy[e] : 0, fma(inputs.dy[e], inputs.x_hat[e], own[e].g_x_hat)};
      });
    });
  }
  return sum_groups(share, own, [&](int column, GradSums<Acc> total) {
    if (Config::kPerPosition || has_weight_per_group<Config>(share.params.plan)) return total;
    return store_partial_grads<true>(share.params, total, share.tables.parameters(column).weight,
                                     share.slice.partial + column, true);
  });
}

/// One thread puts what follows from the sums over a whole group into the tables. One block of the group `saves` it.
template <class Config, class Acc>
NORMA_DEVICE void finish_group(const ColumnParams<NormForward>& params, const Slice& slice,
                               const Tables<Config>& tables, int group, const Moments<Acc>& moments, bool saves) {
  const auto stats = StatsOf<Config>::of(moments, params.job);
  if (saves) stats.save(params.job.stats, slice.first_row + group, params.job);
  tables.group(group).stats = stats;
}
template <class Config, class Acc>
NORMA_DEVICE void finish_group(const ColumnParams<NormBackward>& params, const Slice& slice,
                               const Tables<Config>& tables, int group, GradSums<Acc> sums, bool saves) {
  if (has_weight_per_group<Config>(params.plan)) {
    sums = store_partial_grads<Config::kCentred>(params, sums, tables.parameters(group).weight, slice.first_row + group,
                                                 saves);
  }
  tables.group(group).dx_terms = tables.group(group).stats.dx_terms(sums, params.job);
}

}  // namespace norma::gpu
