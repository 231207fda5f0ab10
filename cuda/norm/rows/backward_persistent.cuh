// The backward pass of rows with a weight for each element. A thread keeps the same columns for many rows, and
// their parameters and gradients in registers. The rows stream through shared memory, some stages ahead.
#pragma once

#include "cuda/norm/exchange.cuh"
#include "cuda/norm/parameter_grads.cuh"
#include "cuda/norm/rows/warp_tile.cuh"

namespace norma::gpu {

template <class Config>
class PersistentBackward {
  using In = typename Config::In;
  using Out = typename Config::Out;
  using Acc = typename Config::Acc;
  static constexpr int V = Config::kPack;
  static constexpr int kPacks = Config::kPacksInRegisters;
  static constexpr int kWaitForEver = 0;  // the launch is cooperative
  using Columns = Pack<Acc, V>[kPacks];

 public:
  NORMA_DEVICE PersistentBackward(const NormParams<NormBackward, RowPlan>& params, ThreadGroup& row_threads,
                                  BlockTask task)
      : params_(params),
        job_(params.job),
        plan_(params.plan),
        row_threads_(row_threads),
        task_(task),
        chunk_(plan_, row_threads, task),
        tile_(chunk_.tile(plan_)) {
    each_element<kPacks>([&](int pack) {
      if (chunk_.row < plan_.persistent.row_stride)
        valid_ |= valid_in<V>(offset_of(pack), chunk_.begin, chunk_.end) << (V * pack);
    });
    own_steps_ = chunk_.row < plan_.persistent.row_stride ? steps_from(chunk_.row) : 0;
  }

  /// Each step sums one row, writes the dx of the row that is lag() steps behind, and refills that one's stage.
  NORMA_DEVICE void run() {
    wait_for_earlier_kernels();
#pragma unroll 1
    for (int step = 0; step < plan_.shared_memory.stages; ++step) {
      start_loads(step, step);
      if (step == 0) load_columns();  // not behind all the stages, or the first row would wait for the last
    }

    const int steps = steps_from(chunk_.first_row);
    const auto after = [&](int stage) { return stage + 1 == plan_.shared_memory.stages ? 0 : stage + 1; };
    int stage = 0;
#pragma unroll 1
    for (int step = -lag(); step < steps; ++step) {
      GradSums<Acc> sums{0, 0};
      if (step + lag() < steps) {
        wait_for_copies<kMaxStages>(plan_.shared_memory.stages - 1 - lag());
        __syncwarp();
        const int ahead = step + lag();
        if (!is(Phase::apply)) {
          sums = reduce(ahead, lag() > 0 && step >= 0 ? after(stage) : stage);
          if (is_sliced()) send<Config>(params_, slot(ahead), task_.slice, sums);
        }
      }
      if (step < 0) continue;
      if (is_sliced() && is(Phase::both))
        receive<Config>(params_, slot(step), ThreadGroup(kWarpSize), kWaitForEver, sums);
      if (!is(Phase::reduce) && job_.dx != nullptr) apply(step, stage, sums);
      __syncwarp();
      start_loads(step + plan_.shared_memory.stages, stage);
      stage = after(stage);
    }
    if (is(Phase::apply)) return;
    if (params_.dweight) write_partials(dweights_, params_.dweight);
    if (Config::kCentred && params_.dbias) write_partials(dbiases_, params_.dbias);
  }

 private:
  NORMA_DEVICE bool is(Phase phase) const { return params_.template is<Config>(phase); }
  NORMA_DEVICE bool is_sliced() const { return params_.template is_sliced<Config>(); }
  NORMA_DEVICE int lag() const { return Config::kPlain ? 0 : plan_.persistent.lag; }
  NORMA_DEVICE int steps_from(int64_t row) const {
    return plan_.persistent.steps -
           (row + (plan_.persistent.steps - 1) * plan_.persistent.row_stride < job_.rows() ? 0 : 1);
  }
  NORMA_DEVICE int64_t row_at(int step) const { return chunk_.row + step * plan_.persistent.row_stride; }
  NORMA_DEVICE PartialSlot slot(int step) const { return {row_at(step), 1, 0, threadIdx.x == 0}; }
  NORMA_DEVICE int offset_of(int pack) const {
    return (chunk_.begin & -V) + (chunk_.lanes.rank() + pack * chunk_.lanes.size()) * V;
  }

  NORMA_DEVICE WarpTile<Config> tile_at(int step, int stage) const {
    WarpTile<Config> tile = tile_;
    tile.base += step * (plan_.persistent.row_stride * plan_.tiling.width);
    tile.stage += stage * plan_.shared_memory.stage_bytes;
    if (step + 1 >= plan_.persistent.steps)
      tile.last = static_cast<int>(max(min(plan_.tiling.elements - tile.base, int64_t{tile.last}), int64_t{0}));
    return tile;
  }

  /// Calls body(pack, valid) with a pack number that is known at compile time, as values in registers need.
  template <class Body>
  NORMA_DEVICE void each_pack(bool present, Body body) const {
    const unsigned all = present ? valid_ : 0;
    each_element<kPacks>([&](int pack) {
      const unsigned valid = all >> (V * pack) & kAll<V>;
      if (valid != 0) body(pack, Config::kAligned ? kAll<V> : valid);
    });
  }

  /// A row's statistics arrive with the row, at the end of its stage.
  NORMA_DEVICE Acc* staged_stats(const WarpTile<Config>& tile) const {
    return reinterpret_cast<Acc*>(tile.stage + plan_.shared_memory.stage_bytes) -
           kMaxStatFields * (1 + (row_threads_.index() & (plan_.tiling.rows_per_warp - 1)));
  }

  NORMA_DEVICE void start_loads(int step, int stage) const {
    const WarpTile<Config> tile = tile_at(step, stage);
    if (step < plan_.persistent.steps) start_backward_loads<Config>(tile, job_);
    if (step < own_steps_ && chunk_.lanes.rank() == 0) {
      constexpr int kFields = StatsOf<Config>::kUnmaskedFields;
      const Acc* stats = static_cast<const Acc*>(job_.stats) + row_at(step) * kFields;
      each_element<kFields>([&](int i) {
        start_copy<Acc, 1>(staged_stats(tile) + i, stats + i, Config::kAligned || plan_.async_copies);
      });
    }
    commit_copies();
  }

  NORMA_DEVICE void load_columns() {
    constexpr bool kWithBias = Config::kCentred && (Config::kMaskOrSilu || Config::kFromOutput);
    const int64_t first = chunk_.first_parameter(job_, plan_);
    with_parameter_type<In>(job_, [&](auto type) {
      RawParameters<decltype(type), V> raw[kPacks];
      each_pack(true, [&](int pack, unsigned valid) {
        raw[pack].start_at(job_, first);
        raw[pack].template load<kWithBias>(job_, offset_of(pack), tile_.has_aligned_parameters(), valid);
      });
      each_element<kPacks>([&](int pack) { raw[pack].widen_into(weights_[pack], biases_[pack]); });
    });
    each_element<kPacks>(
        [&](int pack) { each_element<V>([&](int e) { weights_[pack][e] += Acc(job_.weight_offset); }); });
    if constexpr (Config::kFromOutput) each_pack(true, [&](int pack, unsigned valid) { invert_weights(pack, valid); });
  }

  NORMA_DEVICE void invert_weights(int pack, unsigned valid) {
    int zero = -1;
    each_element<V>([&](int e) {
      inverse_weights_[pack][e] = reciprocal(weights_[pack][e]);
      if (weights_[pack][e] == 0 && (valid >> e & 1) != 0) zero = e;
    });
    if (zero >= 0) note_fault(params_.fault, Fault::Kind::zero_weight, chunk_.origin + offset_of(pack) + zero, 0);
  }

  NORMA_DEVICE RowCoefficients<Config, V> coefficients(const StatsOf<Config>& stats, int pack) const {
    return {stats, weights_[pack], biases_[pack], inverse_weights_[pack]};
  }
  NORMA_DEVICE GradInputs<Acc, V> inputs_at(const WarpTile<Config>& tile, const StatsOf<Config>& stats,
                                            int pack) const {
    return grad_inputs_of<Config>(tile.template staged<Acc, typename Config::Saved>(kStagedX, offset_of(pack)),
                                  tile.template staged<Acc, Out>(kStagedDy, offset_of(pack)), coefficients(stats, pack),
                                  0, job_);
  }

  /// Adds a row to the parameters' gradients, and returns Σg and Σg·x̂.
  NORMA_DEVICE GradSums<Acc> reduce(int step, int stage) {
    const WarpTile<Config> tile = tile_at(step, stage);
    const auto stats = StatsOf<Config>::load(staged_stats(tile), 0, job_);
    GradSums<Acc> sums{0, 0};
    each_pack(step < own_steps_, [&](int pack, unsigned valid) {
      const GradInputs<Acc, V> inputs = inputs_at(tile, stats, pack).only(valid);
      each_element<V>([&](int e) {
        dweights_[pack][e] = fma(inputs.dy[e], inputs.x_hat[e], dweights_[pack][e]);
        if constexpr (Config::kCentred) dbiases_[pack][e] += inputs.dy[e];
        const Acc g = rounded_product(inputs.dy[e], weights_[pack][e]);
        sums = {sums.g + g, fma(g, inputs.x_hat[e], sums.g_x_hat)};
      });
    });
    return sum_over<Config>(row_threads_, sums);
  }

  NORMA_DEVICE void apply(int step, int stage, GradSums<Acc> sums) const {
    const WarpTile<Config> tile = tile_at(step, stage);
    const auto stats = StatsOf<Config>::load(staged_stats(tile), 0, job_);
    DxTerms<Acc> dx_terms = stats.dx_terms(sums, job_);
    if (is(Phase::apply) && step < own_steps_) {
      dx_terms = static_cast<const DxTerms<Acc>*>(params_.dx_terms)[row_at(step)];
    }
    In* const start = tile.template start_in<In>(job_.dx);
    each_pack(step < own_steps_, [&](int pack, unsigned valid) {
      const auto of_element = [&](int) { return dx_terms; };
      const auto dx =
          input_grad_of<Config>(inputs_at(tile, stats, pack), coefficients(stats, pack), of_element, 0, job_);
      store_input_grad<Config>(tile, job_, start, offset_of(pack), dx, valid);
    });
    tile.template store_staged<In>(job_.dx);
  }

  /// The sums go through the idle stages as [row, column], so that neighbouring threads write neighbouring
  /// columns.
  NORMA_DEVICE void write_partials(const Columns& sums, Array partials) const {
    const int64_t slice =
        int64_t{plan_.tiling.threads_per_row / plan_.tiling.lanes_per_chunk} * plan_.tiling.chunk_size;
    const int64_t cut = task_.slice * slice - (chunk_.first_row * plan_.tiling.width & (V - 1));
    const int64_t from = !is_sliced() ? 0 : max(cut, int64_t{0});
    const auto length =
        static_cast<int>(!is_sliced() ? plan_.tiling.width : min(cut + slice, plan_.tiling.width) - from);
    const auto rows =
        static_cast<int>(min(plan_.persistent.row_stride - chunk_.first_row, int64_t{plan_.tiling.rows_per_block}));
    Acc* all = reinterpret_cast<Acc*>(shared_memory() + plan_.shared_memory.staging_offset);
    __syncthreads();
    each_pack(true, [&](int pack, unsigned valid) {
      Acc* own = all + row_threads_.index() * length + static_cast<int>(chunk_.origin - from) + offset_of(pack);
      if (!tile_.is_unaligned()) {
        *reinterpret_cast<Pack<Acc, V>*>(own) = sums[pack];
        return;
      }
      each_element<V>([&](int e) {
        if ((valid >> e & 1) != 0) own[e] = sums[pack][e];
      });
    });
    __syncthreads();
    const int64_t first =
        (plan_.persistent.sums_in_block ? task_.group_batch : chunk_.first_row) * plan_.tiling.width + from;
    const int count = plan_.persistent.sums_in_block ? length : rows * length;
    const int depth = plan_.persistent.sums_in_block ? rows : 1;
    if (Config::kAligned && plan_.parameters.sums.rows > 1) {
      sum_rows<kPackBytes / sizeof(Acc)>(all, count, depth, partials.as<Acc>() + first);
    } else {
      with_float_type(partials.dtype,
                      [&](auto type) { sum_rows<1>(all, count, depth, partials.as<decltype(type)>() + first); });
    }
  }

  /// Adds up `depth` rows of `count` values.
  template <int Width, class T>
  NORMA_DEVICE static void sum_rows(const Acc* rows, int count, int depth, T* out) {
#pragma unroll 1
    for (int at = threadIdx.x * Width; at < count; at += blockDim.x * Width) {
      Pack<Acc, Width> total = load_raw<Acc, Width>(rows + at);
#pragma unroll 2
      for (int row = 1; row < depth; ++row) {
        const Pack<Acc, Width> next = load_raw<Acc, Width>(rows + row * count + at);
        each_element<Width>([&](int e) { total[e] += next[e]; });
      }
      store_pack(out + at, total);
    }
  }

  const NormParams<NormBackward, RowPlan>& params_;
  const NormBackward& job_;
  const RowPlan& plan_;
  ThreadGroup& row_threads_;
  BlockTask task_;
  Chunk<Config> chunk_;
  WarpTile<Config> tile_;
  unsigned valid_ = 0;  // a bit for each element
  int own_steps_;
  // Those that a kernel does not use cost nothing.
  Columns weights_, biases_, inverse_weights_;
  Columns dweights_ = {}, dbiases_ = {};
};

/// The blocks past the plan's own, if there are any, sum the parameters' gradients by column.
template <class Config>
__global__ void __launch_bounds__(kMaxThreads, 1)
    backward_persistent(const __grid_constant__ NormParams<NormBackward, RowPlan> params) {
  ThreadGroup row_threads(params.plan.tiling.threads_per_row, shared_memory());
  const auto tasks = static_cast<unsigned>(params.plan.group_batches * params.plan.slices);
  if constexpr (!Config::kMaskOrSilu) {
    if (blockIdx.x >= tasks) {
      if (params.job.dweight || params.job.dbias)
        sum_columns<Config>(params.plan.parameters.sums, blockIdx.x - tasks, params.job);
      return;
    }
  }
  for (unsigned task = blockIdx.x; task < tasks; task += gridDim.x) {
    PersistentBackward<Config>(params, row_threads, params.template task<Config>(task)).run();
    if (Config::kPlain) return;
    __syncthreads();
  }
}

}  // namespace norma::gpu
