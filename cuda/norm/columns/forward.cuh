// The forward pass of a slice: a sweep down for the moments, and a sweep up for y.
#pragma once

#include "cuda/norm/columns/block.cuh"
#include "cuda/norm/exchange.cuh"

namespace norma::gpu {

/// Σd and Σd² of each group, where deviation(x, e) gives the d of the thread's column e.
template <class Config, class Deviation>
NORMA_DEVICE auto sum_deviations(const Block<Config>& block, Deviation deviation) {
  using Sums = DeviationSums<typename Config::Acc>;
  Pack<Sums, Config::kPack> sums = {};
  const auto add = [&](const auto& step) {
    const auto x = block.share.x(step);
    each_element<Config::kPack>([&](int e) {
      const auto d = deviation(x[e], e);
      sums[e] = {Config::kCentred ? sums[e].sum + d : 0, fma(d, d, sums[e].squares)};
    });
  };
  if (block.is_masked()) {
    block.share.template sweep<Direction::down>([&](const auto& step) {
      if (!block.is_padding(step.position)) add(step);
    });
  } else {
    block.share.template sweep<Direction::down>(add);
  }
  return block.sum_groups(sums, [](int /*column*/, Sums total, bool /*saves*/) { return total; });
}

/// A slice with hard input as a source for compute_moments(). Each group's lanes ask about their own.
template <class Config>
struct HardSlice {
  using Acc = typename Config::Acc;
  const typename Config::Params& params;
  BlockTask task;
  GroupLanes lanes;
  SumAndCount<Acc> unscaled;

  NORMA_DEVICE SumAndCount<Acc> total(Acc scale) const { return {scale == 1 ? unscaled.sum : 0, unscaled.count}; }
  NORMA_DEVICE DeviationSums<Acc> deviations(Acc scale, Acc centre) const {
    const Block<Config> block(params, task);
    block.share.fill_from(0);
    if (lanes.leads) block.tables.group(lanes.index()).normaliser = {scale, centre};
    __syncthreads();
    const auto guesses =
        make_pack<Config::kPack>([&](int e) { return block.tables.group_at(block.column(e)).normaliser; });
    return sum_deviations(block, [&](Acc x, int e) { return fma(x, guesses[e].factor, -guesses[e].centre); });
  }
  NORMA_DEVICE bool any(bool flag) const { return __syncthreads_or(flag && lanes.has_group) != 0; }
};

/// The moments of each group's part of the slice. Usually they follow from Σx and Σx².
template <class Config, class Acc = typename Config::Acc>
NORMA_DEVICE Moments<Acc> slice_moments(Block<Config>& block, BlockTask task, const GroupLanes& lanes) {
  int positions = block.slice.positions;
#pragma unroll 1
  for (int first = 0; block.is_masked() && first < block.slice.positions; first += blockDim.x) {
    const int position = first + threadIdx.x;
    positions -= __syncthreads_count(position < block.slice.positions && block.is_padding(position));
  }
  const auto [sum, squares] = sum_deviations(block, [](Acc x, int /*e*/) { return x; });
  const auto count = static_cast<Acc>(positions * block.slice.width);
  const Acc mean = Config::kCentred && count > 0 ? sum * reciprocal(count) : 0;
  const Moments<Acc> moments{count, mean, 0, fma(-mean, sum, squares)};
  // The subtraction loses about two bits if the mean is two standard deviations. A 16-bit type can spare two more, to
  // save reading a long slice again.
  const bool is_long = block.params.plan.packs_per_thread > block.params.plan.ring.slots;
  const bool is_near_zero = mean * sum <= (sizeof(typename Config::In) == 2 && is_long ? 16 : 4) * moments.squares;
  const bool underflows =
      squares < Rescale<Acc>::kTinySquares && (sum != 0 || scale_needed(moments, block.params.job) != 1);
  const bool is_easy = is_near_zero && !underflows && squares <= std::numeric_limits<Acc>::max();
  if (__builtin_expect(__syncthreads_and(is_easy || !lanes.has_group), 1)) return moments;
  const auto exact = compute_moments<Acc, Config::kCentred>(HardSlice<Config>{block.params, task, lanes, {sum, count}},
                                                            block.params.job);
  // Hard input needs many registers. Since the block is worked out anew, none has had to keep it meanwhile.
  new (&block) Block<Config>(block.params, task);
  return is_easy ? moments : exact;  // a group's bits do not depend on its neighbours
}

/// The moments of a group's slices as a source for compute_moments(). Without a mask their count is known, and the
/// first slice's mean is a guess that saves a round of sums.
template <class Acc>
struct SlicesOfGroup : PartialMoments<Acc, Acc, const Lanes, int> {
  const Norm& norm;

  NORMA_DEVICE SumAndCount<Acc> total(Acc scale) const {
    if (norm.padding != nullptr) return PartialMoments<Acc, Acc, const Lanes, int>::total(scale);
    const Acc guess = this->count > 0 && this->partials->scale == scale ? this->partials->centre : 0;
    return {guess * norm.as<Acc>().width, norm.as<Acc>().width};
  }
};

/// For SliceExchange.
template <bool Centred, class Total, class Acc>
NORMA_DEVICE Moments<Acc> merge(const Moments<Acc>* partials, int count, const Lanes& lanes, const Norm& norm) {
  return compute_moments<Acc, Centred>(SlicesOfGroup<Acc>{{partials, count, lanes}, norm}, norm);
}

template <class Config>
NORMA_DEVICE void write_y(const Block<Config>& block) {
  constexpr int V = Config::kPack;
  const NormForward& job = block.params.job;
  if (Config::kHasOptions && job.addend != nullptr) block.share.prefetch_last(job.addend);
  const Coefficients<Config> coefficients = block.coefficients();
  block.template sweep<Direction::up>([&](const auto& step, LoopOptions options) {
    const bool is_padding = options.masked && block.is_padding(step.position);
    const auto addend = options.adds ? block.share.load(job.addend, step) : typename Coefficients<Config>::Values{};
    auto d = coefficients.deviations(block.share.x(step));
    if (is_padding && block.tables.group(0).stats.count == 0) d = {};
    auto y = coefficients.affine(d);
    if constexpr (Config::kPerPosition) {
      const auto parameters = block.tables.parameters(step.position);
      each_element<V>([&](int e) { y[e] = fma(y[e], parameters.weight, parameters.bias); });
    }
    if (options.adds) each_element<V>([&](int e) { y[e] += addend[e]; });
    if (options.silu) each_element<V>([&](int e) { y[e] *= quick_sigmoid(y[e]); });
    if (options.relu) each_element<V>([&](int e) { y[e] = y[e] < 0 ? 0 : y[e]; });
    if (is_padding && job.zero_padding) y = {};
    block.share.store(job.y, step, y);
  });
}

template <class Config>
requires(!Config::kBackward) __global__ void __launch_bounds__(resident_column_threads(false), 1)
    columns(const __grid_constant__ typename Config::Params params) {
  const NormForward& job = params.job;
  SliceExchange<Config, ColumnParams<NormForward>> exchange(
      params, shared_memory() + params.plan.shared_memory.partials_offset);
  exchange.run([&](BlockTask task) {
    Block<Config> block(params, task);
    const Slice& slice = block.slice;
    block.start();
    if (params.phase != Phase::apply) {
      const GroupLanes lanes(params.plan.tiling, slice);
      auto moments = slice_moments(block, task, lanes);
      block.look_ahead();
      if (!exchange.complete({slice.first_row(), slice.groups, lanes.index(), lanes.leads}, lanes, moments))
        return false;
      if (lanes.leads) block.tables.group(lanes.index()).set(StatsOf<Config>::of(moments, job));
      __syncthreads();
    }
    if (task.slice == 0 && threadIdx.x < slice.groups) {
      const StatsOf<Config> stats = block.tables.group(threadIdx.x).stats;
      const int64_t row = slice.first_row() + threadIdx.x;
      if (params.phase == Phase::both) stats.save(job.stats, row, job);
      if constexpr (Config::kHasOptions) {
        if (params.moments.mean) params.moments.write(stats, row, job);
      }
    }
    write_y(block);
    return true;
  });
}

}  // namespace norma::gpu
