// The backward pass of rows with a weight for each element. A thread keeps its columns' parameters and their gradients
// in registers. It copies its own packs of the next rows into its warp's ring, so no other thread waits for them.
#pragma once

#include "core/backend/map.hpp"
#include "cuda/norm/parameter_grads.cuh"
#include "cuda/norm/rows/lagged_exchange.cuh"
#include "cuda/norm/rows/persistent_place.cuh"
#include "cuda/norm/rows/steps.cuh"
#include "cuda/primitives/ring.cuh"

namespace norma::gpu {

template <class Config>
constexpr PersistentKind persistent_kind() {
  return {sizeof(typename Config::In), Config::kCentred, Config::kMaskOrSilu,
          Config::kFromOutput,         Config::kStep,    !std::is_same_v<typename Config::In, typename Config::Out>};
}

/// One task of a block. With `Keeps`, x̂ and g stay in registers from a row's sums to its dx. Without, they are found
/// again from the stage, which leaves registers for more columns.
template <class Config, bool Keeps>
class PersistentBackward {
  using In = typename Config::In;
  using Out = typename Config::Out;
  using Saved = typename Config::Saved;
  using Acc = typename Config::Acc;
  using Stats = StatsOf<Config>;
  static constexpr int V = Config::kVector, kFields = Stats::kUnmaskedFields;
  static constexpr Step kStep = Config::kStep;
  static constexpr int kPacks = packs_in_registers(persistent_kind<Config>(), Keeps);
  static constexpr bool kGated = kStep == Step::gate || kStep == Step::gate_first;
  static constexpr bool kHasBranch = kStep == Step::add || kStep == Step::scaled_add;
  static constexpr bool kSumsBranch = kHasBranch && !std::is_same_v<In, Out>;
  static constexpr bool kHasDsum = (kStep == Step::none && !Config::kMaskOrSilu) || kHasBranch;
  static constexpr int kPrefetchedSteps = 2;  // more would delay the first dy
  using Values = Pack<Acc, V>;
  using Columns = Values[kPacks];

 public:
  NORMA_DEVICE PersistentBackward(const NormParams<NormBackward, RowPlan>& params, ThreadGroup& threads, BlockTask task)
      : params_(params),
        job_(params.job),
        plan_(params.plan),
        tensors_(params.tensors),
        threads_(threads),
        slice_(task.slice),
        place_(plan_, threads, task) {}

  /// Has L2 fetch the x of the first steps while the kernel before this one ends.
  NORMA_DEVICE void prefetch() const {
    const bool is_whole_packs = Config::kPlain && place_.length * sizeof(Saved) % kPackBytes == 0;
    if (!is_whole_packs || threads_.rank() != 0) return;
    each_element<kPrefetchedSteps>([&](int step) {
      const ThreadRow row = place_.after(place_.first, step);
      if (!row.is_present()) return;
      prefetch_to_l2(place_.template address<Saved>(tensors_.inputs[kStagedX], row), place_.length * sizeof(Saved));
    });
  }

  /// Each turn sums one row, and writes the row that is `lag` steps behind, whose other slices have sent their sums.
  NORMA_DEVICE void run() {
    const int stages = plan_.persistent.stages, lag = Config::kSingleBlock ? 0 : plan_.persistent.lag;
    RingCursor summed(warp_area(), stages, plan_.persistent.stage_bytes), written = summed;
    Pacer pacer(plan_.persistent.step_nanoseconds);
    load_columns([&, filled = summed]() mutable {
#pragma unroll 1
      for (int step = 0; step < stages; ++step) fill(filled.take(), place_.after(place_.first, step));
    });

    LaggedExchange<Config> exchange(params_.partials, plan_);
    ThreadRow behind = place_.after(place_.first, -lag);
#pragma unroll 1
    for (int step = 0; step - lag < place_.block_steps; ++step, behind = place_.after(behind, 1)) {
      const ThreadRow row = place_.after(behind, lag);
      const bool collects = lag > 0 && step >= lag;
      char* stage = summed.take();
      const auto refill = [&] {
        pacer.wait_for_next_step();
        // The next step's sums would wait behind the copies.
        if (lag > 0 && behind.steps_left > 1) exchange.request(place_.after(behind, 1).index);
        fill(stage, place_.after_ring(behind));
      };
      wait_for_copies<kMaxStages - 1>(stages - 1 - lag);
      __syncwarp();  // since one lane copies a row's statistics

      Stats stats = stats_in(stage);
      GradSums<Acc> sums{0, 0};
      if (!is(Phase::apply)) sums = reduce(stage, stats, row);
      const bool frees_early = Keeps && !kGated && !has_dsum();
      if (frees_early) refill();
      if (collects) exchange.collect(behind.index, step);
      if (!is(Phase::apply)) sums = sum_over<Config>(threads_, sums);  // whose barrier collect() needs

      if (params_.template is_sliced<Config>()) {
        if (!is(Phase::apply) && row.is_present()) send<Config>(params_, {row.index}, slice_, sums);
        if (step < lag) continue;
        stats = stats_in(stage = written.take());
        if (lag > 0) sums = exchange.merged(job_, step);
      }
      if (!is(Phase::reduce)) {
        const auto* merged = static_cast<const DxTerms<Acc>*>(params_.dx_terms);
        write(stage, stats, is(Phase::apply) ? merged[row.index] : stats.dx_terms(sums, job_), behind);
      }
      if (!frees_early) refill();
    }
    if (is(Phase::apply)) return;
    write_partials(dweights_, params_.dweight);
    if (Config::kCentred) write_partials(dbiases_, params_.dbias);
    if (kStep == Step::scaled_add) write_partials(dbranch_scales_, tensors_.dbranch_scale);
    if (kSumsBranch) write_partials(branch_sums_, tensors_.branch_sums);
  }

 private:
  NORMA_DEVICE bool is(Phase phase) const { return params_.template is<Config>(phase); }
  NORMA_DEVICE bool has_dsum() const { return kHasDsum && tensors_.inputs[kStagedDsum]; }
  NORMA_DEVICE static int lane() { return threadIdx.x % kWarpSize; }
  NORMA_DEVICE char* warp_area() const {
    const RowSharedMemory& shared = plan_.shared_memory;
    return shared_memory() + shared.staging_offset + threadIdx.x / kWarpSize * shared.warp_bytes;
  }

  // A stage is [input, pack, lane], and then has the statistics of the warp's rows.
  NORMA_DEVICE char* slot(char* stage, int input, int pack) const {
    return stage + input * plan_.shared_memory.tensor_bytes + (pack * kWarpSize + lane()) * kPackBytes;
  }
  template <class T>
  NORMA_DEVICE Values staged(char* stage, int input, int pack) const {
    return load_pack<Acc, T, V>(slot(stage, input, pack));
  }
  NORMA_DEVICE Acc* fields_in(char* stage) const {
    const int row_in_warp = threads_.index() & (plan_.tiling.rows_per_warp - 1);
    return reinterpret_cast<Acc*>(stage + plan_.persistent.stats_offset) + row_in_warp * kFields;
  }
  NORMA_DEVICE Stats stats_in(char* stage) const {
    Stats stats = Stats::load(fields_in(stage), 0, job_);
    stats.count = job_.template as<Acc>().width;  // which tells the compiler that there is no mask
    return stats;
  }

  /// Starts the copies of a row.
  NORMA_DEVICE void fill(char* stage, const ThreadRow& row) const {
    __syncwarp();
    if (row.is_present()) {
      copy<Saved>(stage, kStagedX, row);
      copy<Out>(stage, kStagedDy, row);
      if (kGated || has_dsum()) copy<In>(stage, kStagedDsum, row);
      if (kStep == Step::scaled_add && tensors_.inputs[kStagedBranch]) copy<Out>(stage, kStagedBranch, row);
      const Acc* saved = static_cast<const Acc*>(job_.stats) + row.index * kFields;
      if (threads_.rank() % kWarpSize == 0)
        each_element<kFields>([&](int i) { start_copy<Acc, 1>(fields_in(stage) + i, saved + i, is_async()); });
    }
    commit_copies();
  }
  NORMA_DEVICE bool is_async() const { return Config::kAligned || Config::kSingleBlock || plan_.async_copies; }

  /// Packs that hang over a row's ends are read whole, except at the end of the tensor.
  template <class T>
  NORMA_DEVICE void copy(char* stage, int input, const ThreadRow& row) const {
    const T* source = place_.template address<const T>(tensors_.inputs[input], row);
    const int64_t left = plan_.tiling.elements - row.offset;
    place_.each_pack(row, [&](int pack, unsigned /*valid*/) {
      T* const target = reinterpret_cast<T*>(slot(stage, input, pack));
      const int at = place_.distance_to(pack);
      if (Config::kAligned || at + V <= left) {
        start_copy<T, V>(target, source + at, is_async());
      } else {
#pragma unroll 1
        for (int e = 0; at + e < left; ++e) target[e] = source[at + e];
      }
    });
  }

  /// The parameters are asked for before the first copies start, because they would wait behind all of those.
  template <class StartCopies>
  NORMA_DEVICE void load_columns(StartCopies start_copies) {
    constexpr bool kWithBias = Config::kCentred && (Config::kMaskOrSilu || Config::kFromOutput || kStep == Step::gelu);
    const int64_t set = job_.groups == 1 ? place_.run : place_.first.index % job_.groups;
    const int64_t first = set * plan_.tiling.width + place_.slice_start + place_.column;
    with_parameter_type<In>(job_, [&](auto type) {
      RawParameters<decltype(type), V> raw[kPacks];
      place_.each_pack(place_.first, [&](int pack, unsigned valid) {
        raw[pack].start_at(job_, first + place_.distance_to(pack));
        Config::kAligned ? raw[pack].template load<kWithBias>(job_) : raw[pack].template gather<kWithBias>(job_, valid);
      });
      start_copies();
      each_element<kPacks>([&](int pack) { raw[pack].widen_into(weights_[pack], biases_[pack]); });
    });
    place_.each_pack(place_.first, [&](int pack, unsigned valid) {
      each_element<V>([&](int e) { weights_[pack][e] += Acc(job_.weight_offset); });
      if constexpr (Config::kFromOutput) invert_weights(pack, valid);
      if constexpr (kStep == Step::scaled_add)
        branch_scales_[pack] = branch_scales_at<In>(tensors_, first + place_.distance_to(pack));
    });
    request_rotation(place_.first);
  }

  NORMA_DEVICE void invert_weights(int pack, unsigned valid) {
    int zero = -1;
    each_element<V>([&](int e) {
      inverse_weights_[pack][e] = reciprocal(weights_[pack][e]);
      if (weights_[pack][e] == 0 && (valid >> e & 1) != 0) zero = e;
    });
    const int64_t first = place_.slice_start + place_.column + place_.distance_to(pack);
    if (zero >= 0) note_fault(params_.fault, Fault::Kind::zero_weight, first + zero, 0);
  }

  /// A row's cosines and sines are asked for a step before they are needed.
  NORMA_DEVICE void request_rotation(const ThreadRow& row) {
    if (kStep != Step::rotary) return;
    place_.each_pack(row, [&](int pack, unsigned /*valid*/) {
      if (pack == 0) rotation_ = Rotation<Acc, V>::of(tensors_, row.index, place_.column);
    });
  }

  NORMA_DEVICE RowCoefficients<Config, V> coefficients(const Stats& stats, int pack) const {
    return {stats, weights_[pack], biases_[pack], inverse_weights_[pack]};
  }

  /// x̂ and the dy that reaches the norm, through the steps around it.
  NORMA_DEVICE GradInputs<Acc, V> inputs_at(char* stage, const Stats& stats, int pack) const {
    Values x = staged<Saved>(stage, kStagedX, pack), dy = staged<Out>(stage, kStagedDy, pack);
    if constexpr (kStep == Step::gate_first) x = gated(x, staged<In>(stage, kStagedGateInBackward, pack));
    if constexpr (kStep == Step::gate) dy = gated(dy, staged<In>(stage, kStagedGateInBackward, pack));
    if constexpr (kStep == Step::rotary)
      dy = rotation_.turned(dy, staged<Out>(stage, kStagedDy, 1 - pack), pack == 0 ? 1 : -1);
    return grad_inputs_of<Config>(x, dy, coefficients(stats, pack), 0, job_);
  }
  NORMA_DEVICE Values weighted(const Values& dy, int pack) const {
    return make_pack<V>([&](int e) { return rounded_product(dy[e], weights_[pack][e]); });
  }

  /// Turns the staged gradient of gelu(y) into that of y, once for both sweeps. Both are rounded as in memory.
  NORMA_DEVICE void apply_gelu_slope(char* stage, const Stats& stats, int pack) const {
    const Values exact = output_of<Config>(staged<In>(stage, kStagedX, pack), coefficients(stats, pack), 0, job_);
    const Values y = widen<Acc, In, V>(narrow<In>(exact)), dy = staged<In>(stage, kStagedDy, pack);
    *reinterpret_cast<Raw<In, V>*>(slot(stage, kStagedDy, pack)) =
        narrow<In>(make_pack<V>([&](int e) { return formula<MapOp::gelu_grad>(dy[e], y[e], Acc{0}); }));
  }

  /// Adds a row to the parameters' gradients, and returns the thread's Σg and Σg·x̂.
  NORMA_DEVICE GradSums<Acc> reduce(char* stage, const Stats& row_stats, const ThreadRow& row) {
    GradSums<Acc> sums{0, 0};
    const auto add_row = [&](const Stats& stats, bool /*usual*/) {
      place_.each_pack(row, [&](int pack, unsigned valid) {
        if constexpr (kStep == Step::gelu) apply_gelu_slope(stage, stats, pack);
        const GradInputs<Acc, V> inputs = inputs_at(stage, stats, pack).only(valid);
        const Values g = weighted(inputs.dy, pack);
        each_element<V>([&](int e) {
          dweights_[pack][e] = fma(inputs.dy[e], inputs.x_hat[e], dweights_[pack][e]);
          dbiases_[pack][e] += inputs.dy[e];
          sums = {sums.g + g[e], fma(g[e], inputs.x_hat[e], sums.g_x_hat)};
        });
        if constexpr (Keeps) x_hats_[pack] = inputs.x_hat, gs_[pack] = g;
      });
    };
    with_usual_apart<Config>(row_stats, add_row, kHasUsualCopy);
    request_rotation(place_.after(row, 1));
    return sums;
  }

  /// Writes a row's dx, and the gradient of its gate or of its branch.
  NORMA_DEVICE void write(char* stage, const Stats& row_stats, DxTerms<Acc> terms, const ThreadRow& row) {
    In* const dx = place_.template address<In>(tensors_.outputs[0], row);
    const auto write_row = [&](const Stats& stats, bool /*usual*/) {
      place_.each_pack(row, [&](int pack, unsigned valid) {
        const GradInputs<Acc, V> again = inputs_at(stage, stats, pack);
        const Values x_hat = Keeps ? x_hats_[pack] : again.x_hat, g = Keeps ? gs_[pack] : weighted(again.dy, pack);
        Values grad = make_pack<V>([&](int e) { return input_grad_of<Config>(g[e], x_hat[e], terms, stats); });
        if (has_dsum()) {
          const Values dsum = staged<In>(stage, kStagedDsum, pack);
          each_element<V>([&](int e) { grad[e] += dsum[e]; });
        }
        if constexpr (kGated || kHasBranch) through_step(grad, x_hat, stage, row, pack);
        if (!tensors_.outputs[0]) return;
        if (!stages_output()) return store_pack(dx + place_.distance_to(pack), grad, valid);
        store_raw<In, V, Space::shared>(results() + result_offset_ + place_.distance_to(pack), narrow<In>(grad), valid);
      });
    };
    with_usual_apart<Config>(row_stats, write_row, kHasUsualCopy);
    if (stages_output() && tensors_.outputs[0]) store_results(dx - result_offset_, row);
  }

  /// Writes the second output. `grad` is that of the norm's input, and becomes that of x.
  NORMA_DEVICE void through_step(Values& grad, const Values& x_hat, char* stage, const ThreadRow& row, int pack) {
    Values second = grad;
    if constexpr (kStep == Step::scaled_add) {
      second = make_pack<V>([&](int e) { return grad[e] * branch_scales_[pack][e]; });
      if (tensors_.inputs[kStagedBranch]) {
        const Values branch = staged<Out>(stage, kStagedBranch, pack);
        each_element<V>([&](int e) { dbranch_scales_[pack][e] = fma(grad[e], branch[e], dbranch_scales_[pack][e]); });
      }
    } else if constexpr (kGated) {
      // The gate's gradient is that of the gated product, times the other factor and the slope of SiLU.
      const Values gate = staged<In>(stage, kStagedGateInBackward, pack);
      const Values other = staged<In>(stage, kStep == Step::gate ? kStagedDy : kStagedX, pack);
      each_element<V>([&](int e) {
        const Acc sigmoid = quick_sigmoid(gate[e]);
        second[e] = other[e] * (kStep == Step::gate ? x_hat[e] * weights_[pack][e] : grad[e]);
        second[e] *= silu_slope(gate[e], sigmoid);
        if (kStep == Step::gate_first) grad[e] *= gate[e] * sigmoid;
      });
    }
    if (kSumsBranch) each_element<V>([&](int e) { branch_sums_[pack][e] += second[e]; });
    if (tensors_.outputs[1])
      store_pack(place_.template address<Out>(tensors_.outputs[1], row) + place_.distance_to(pack), second);
  }

  // The short unaligned rows of a warp are neighbours. Their results meet in shared memory, to leave in whole packs.
  NORMA_DEVICE bool stages_output() const { return !Config::kAligned && plan_.tiling.stages_output; }
  NORMA_DEVICE In* results() const { return reinterpret_cast<In*>(warp_area() + plan_.shared_memory.results_offset); }
  NORMA_DEVICE void store_results(In* dx, const ThreadRow& row) const {
    const int begin = -__shfl_sync(kWholeWarp, place_.column, 0);
    const int rows = __popc(__ballot_sync(kWholeWarp, threads_.rank() == 0 && row.is_present()));
    const auto store = [&](int at, unsigned valid) {
      store_raw<In, V>(dx + at, load_raw<In, V>(results() + at), valid);
    };
    __syncwarp();
    each_whole_pack<V>(begin, begin + rows * place_.length, lane(), kWarpSize, false, store);
    each_edge_pack<V>(begin, begin + rows * place_.length, lane(), kWarpSize, store);
  }

  /// Writes the block's share of a parameter's gradient. The threads' sums meet in the idle rings as [row, column], and
  /// the rows are added up unless they have different parameters.
  NORMA_DEVICE void write_partials(const Columns& sums, Array partials) const {
    if (!partials) return;
    Acc* const all = reinterpret_cast<Acc*>(shared_memory() + plan_.shared_memory.staging_offset);
    __syncthreads();
    place_.each_pack(place_.first, [&](int pack, unsigned valid) {
      Acc* const own = all + threads_.index() * place_.length + place_.column + place_.distance_to(pack);
      if (Config::kAligned) *reinterpret_cast<Values*>(own) = sums[pack];
      each_element<V>([&](int e) {
        if (!Config::kAligned && (valid >> e & 1) != 0) own[e] = sums[pack][e];
      });
    });
    __syncthreads();

    const bool adds_rows = job_.groups == 1;
    const int64_t row =
        adds_rows ? int64_t{place_.batch} * plan_.persistent.runs + place_.run : place_.first.index - threads_.index();
    const int64_t first = row * plan_.tiling.width + place_.slice_start;
    const int count = place_.length * (adds_rows ? 1 : place_.block_rows), depth = adds_rows ? place_.block_rows : 1;
    const auto add_rows = [&]<int Width>(auto store) {
#pragma unroll 1
      for (int at = threadIdx.x * Width; at < count; at += blockDim.x * Width) {
        Pack<Acc, Width> total = load_raw<Acc, Width>(all + at);
#pragma unroll 4
        for (int other = 1; other < depth; ++other) {
          const Pack<Acc, Width> next = load_raw<Acc, Width>(all + other * count + at);
          each_element<Width>([&](int e) { total[e] += next[e]; });
        }
        store(first + at, total);
      }
    };
    if (Config::kAligned && plan_.parameters.sums.rows > 1) {
      add_rows.template operator()<4>([&](int64_t at, auto total) { store_pack(partials.as<Acc>() + at, total); });
    } else {
      add_rows.template operator()<1>([&](int64_t at, auto total) { partials.store_float(at, total[0]); });
    }
  }

  /// Rare variants are short instead.
  static constexpr bool kHasUsualCopy = kStep == Step::none && (Config::kAligned || Config::kSingleBlock);

  const NormParams<NormBackward, RowPlan>& params_;
  const NormBackward& job_;
  const RowPlan& plan_;
  const RowTensors& tensors_;
  ThreadGroup& threads_;
  unsigned slice_;
  PersistentPlace<Config, kPacks> place_;
  /// From the warp's first pack to the thread's.
  const int result_offset_ =
      Config::kAligned ? 0 : int(place_.first.offset) - __shfl_sync(kWholeWarp, int(place_.first.offset), 0);

  // Those that a kernel does not use cost nothing.
  Columns weights_, biases_, inverse_weights_, branch_scales_, x_hats_, gs_;
  Columns dweights_ = {}, dbiases_ = {}, dbranch_scales_ = {}, branch_sums_ = {};
  Rotation<Acc, V> rotation_;
};

/// The blocks past the plan's own, if there are any, sum the parameters' gradients by column. A block has several tasks
/// only if its launch is cooperative.
template <class Config, bool Keeps = false>
__global__ void __launch_bounds__(kMaxThreads, 1)
    backward_persistent(const __grid_constant__ NormParams<NormBackward, RowPlan> params) {
  const auto tasks = static_cast<unsigned>(params.plan.group_batches * params.plan.slices);
  if constexpr (!Config::kMaskOrSilu && Config::kStep == Step::none) {
    if (blockIdx.x >= tasks)
      return sum_columns<Config>(params.plan.parameters.sums, blockIdx.x - tasks, params.job, params.tensors);
  }
  constexpr auto kBarrier = Config::kSingleBlock ? ThreadGroup::Barrier::own : ThreadGroup::Barrier::of_block;
  ThreadGroup threads(params.plan.tiling.threads_per_row, shared_memory(), kBarrier);
  for (unsigned task = blockIdx.x; task < tasks; task += gridDim.x) {
    PersistentBackward<Config, Keeps> backward(params, threads, params.template task<Config>(task));
    backward.prefetch();
    wait_for_earlier_kernels();
    backward.run();
    if (Config::kSingleBlock) return;
    __syncthreads();
  }
}

}  // namespace norma::gpu
