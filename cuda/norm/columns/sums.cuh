// The sums over a slice. The first `tiling.threads` threads of a block call these functions together, and a few lanes
// end up with the sums of each group.
#pragma once

#include "cuda/norm/columns/share.cuh"
#include "cuda/norm/parameter_grads.cuh"
#include "cuda/primitives/named_barrier.cuh"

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
    if ((share.valid >> e & 1) != 0) sums[share.place.y * layout.pitch + skewed(share.column(e))] = {own[e]};
  });
  sync_first_threads(tiling.threads);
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
  sync_first_threads(tiling.threads);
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
    auto guesses = make_pack<V>([](int) { return StatsOf<Config>{}; });
    if (!first_pass) {
      const GroupLanes lanes(share.params.plan.tiling, share.slice);
      if (lanes.leads) share.tables.group(lanes.index()).stats = {.centre = centre, .scale = scale};
      sync_first_threads(share.params.plan.tiling.threads);
      guesses = make_pack<V>([&](int e) { return share.tables.group(share.group(e)).stats; });
    }
    first_pass = false;
    Pack<DeviationSums<Acc>, V> sums = {};
    share.each_piece([&](const auto& piece) {
      if (piece.padded != 0) return;
      const Pack<Acc, V> x = share.x(piece);
      each_element<V>([&](int e) {
        const Acc d = Config::kCentred ? fma(x[e], guesses[e].scale, -guesses[e].centre) : x[e] * guesses[e].scale;
        sums[e] = {Config::kCentred ? sums[e].sum + d : 0, fma(d, d, sums[e].squares)};
      });
    });
    return sum_groups(share, sums, [](int /*column*/, DeviationSums<Acc> total) { return total; });
  }

  NORMA_DEVICE bool any(bool flag) const {
    const ColumnTiling& tiling = share.params.plan.tiling;
    return any_of_first_threads(tiling.threads, flag && GroupLanes(tiling, share.slice).has_group);
  }
};

template <class Config>
NORMA_DEVICE Moments<typename Config::Acc> sum_slice(const Share<Config, NormForward>& share) {
  return compute_moments<typename Config::Acc, Config::kCentred>(ColumnSource<Config>{share}, share.params.job);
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
  ThreadGroup lanes(tiling.threads_x);
  auto piece = share.first_piece();
#pragma unroll 1
  for (int first = 0; first < share.slice.positions; first += tiling.threads_y, share.advance(piece)) {
    const bool has_position = piece.position < share.slice.positions && share.place.y < tiling.threads_y;
    GradSums<Acc> across{0, 0};
    if (has_position) {
      const auto c = share.at_position(coefficients, piece.position);
      const GradInputs<Acc, V> inputs = share.grad_inputs(piece, c, Norm{}).only(share.valid);
      each_element<V>([&](int e) {
        const Acc g = rounded_product(inputs.dy[e], c.weight(e));
        own[e] = {own[e].g + g, fma(g, inputs.x_hat[e], own[e].g_x_hat)};
        across = {across.g + inputs.dy[e], fma(inputs.dy[e], inputs.x_hat[e], across.g_x_hat)};
      });
    }
    store_partial_grads<true>(share.params, lanes.sum(across), Acc{1},
                              share.slice.partial + piece.position * tiling.tiles, has_position && lanes.rank() == 0);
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
    const auto coefficients = share.coefficients();
    share.each_piece_with_options([&](const auto& piece, const Norm& options) {
      const GradInputs<Acc, V> inputs = share.grad_inputs(piece, coefficients, options);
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
