// The backward pass of rows with a weight for each element. A thread adds up its columns' gradients in registers.
#pragma once

#include "cuda/norm/parameter_grads.cuh"
#include "cuda/norm/rows/persistent.cuh"

namespace norma::gpu {

/// The parts of run_steps() for the backward pass.
template <class Config>
class PersistentBackward : public PersistentWorker<Config> {
  using Base = PersistentWorker<Config>;
  using typename Base::Acc, typename Base::In, typename Base::Out;
  using typename Base::Columns, typename Base::Tile, typename Base::Values;
  using Stats = StatsOf<Config>;
  static constexpr Step kStep = Config::kStep;

 public:
  using Base::Base;
  using Base::job, Base::params, Base::plan, Base::tensors, Base::row_threads, Base::V;
  using Partial = GradSums<Acc>;

  NORMA_DEVICE void load_columns() {
    this->template load_parameters<Config::kCentred && (Config::kMaskOrSilu || Config::kFromOutput)>(weights_, biases_);
    if constexpr (Config::kFromOutput)
      this->each_pack(true, [&](int pack, unsigned valid) { invert_weights(pack, valid); });
    if constexpr (kStep == Step::scaled_add) this->load_branch_scales(branch_scales_);
    if constexpr (kStep == Step::rotary) this->request_rotation(rotation_, 0);
  }

  /// Adds a row to the parameters' gradients, and returns the thread's Σg and Σg·x̂.
  NORMA_DEVICE Partial reduce(const Tile& tile) {
    const Stats stats = stats_ = this->staged_stats(tile);
    if constexpr (kKeeps) keep(tile, stats);
    Partial sums{0, 0};
    this->each_pack(this->is_present(tile), [&](int pack, unsigned valid) {
      const GradInputs<Acc, V> inputs = inputs_at(tile, stats, pack).only(valid);
      each_element<V>([&](int e) {
        dweights_[pack][e] = fma(inputs.dy[e], inputs.x_hat[e], dweights_[pack][e]);
        if constexpr (Config::kCentred) dbiases_[pack][e] += inputs.dy[e];
        const Acc g = rounded_product(inputs.dy[e], weights_[pack][e]);
        sums = {Config::kCentred ? sums.g + g : 0, fma(g, inputs.x_hat[e], sums.g_x_hat)};
      });
    });
    return sums;
  }

  NORMA_DEVICE void apply(const Tile& tile, const Partial& sums) {
    if (!kHasSecondOutput && !tensors.outputs[0]) return;
    const Stats stats = Config::kSingleBlock ? stats_ : this->staged_stats(tile);
    const DxTerms<Acc> dx_terms = this->is(Phase::apply) ? this->staged_dx_terms(tile) : stats.dx_terms(sums, job);
    In* const first = this->stages_output() ? nullptr : this->target(tile, 0);
    this->each_pack(this->is_present(tile), [&](int pack, unsigned valid) {
      const auto of_element = [&](int) { return dx_terms; };
      Values dx = input_grad_of<Config>(inputs_at(tile, stats, pack), coefficients(stats, pack), of_element, 0, job);
      if ((kStep == Step::none || kStep == Step::scaled_add) && tensors.inputs[kStagedDsum]) {
        const Values dsum = this->template staged<In>(tile, kStagedDsum, pack);
        each_element<V>([&](int e) { dx[e] += dsum[e]; });
      }
      if constexpr (kStep == Step::gate_first) {
        dx = through_gate(dx, this->template staged<In>(tile, kStagedX, pack), kept_[pack], tile, pack);
      }
      if constexpr (kStep == Step::scaled_add) through_branch(dx, tile, pack);
      if (!kHasSecondOutput || tensors.outputs[0]) this->store(tile, first, pack, dx, valid);
    });
  }

  NORMA_DEVICE void finish() const {
    if (this->is(Phase::apply)) return;
#pragma unroll 1
    for (int which = 0; which < (kStep == Step::scaled_add ? 3 : (Config::kCentred ? 2 : 1)); ++which) {
      const Array partials = which == 0 ? params.dweight : (which == 1 ? params.dbias : tensors.dbranch_scale);
      if (!partials) continue;
      which == 0 ? stage_sums(dweights_) : (which == 1 ? stage_sums(dbiases_) : stage_sums(dbranch_scales_));
      __syncthreads();
      write_partials(partials);
      __syncthreads();
    }
  }

 private:
  /// A step's costly part is done once for both halves of the pass: the sigmoid of a gate that comes first, and else
  /// the dy that reaches the norm.
  static constexpr bool kKeeps = kStep != Step::none && kStep != Step::scaled_add;

  static constexpr bool kHasSecondOutput = kStep == Step::gate_first || kStep == Step::scaled_add;

  NORMA_DEVICE RowCoefficients<Config, V> coefficients(const Stats& stats, int pack) const {
    return {stats, weights_[pack], biases_[pack], inverse_weights_[pack]};
  }
  NORMA_DEVICE Values gate_at(const Tile& tile, int pack) const {
    return this->template staged<In>(tile, kStagedGateInBackward, pack);
  }
  NORMA_DEVICE static Values sigmoid_of(const Values& x) {
    return make_pack<V>([&](int e) { return quick_sigmoid(x[e]); });
  }

  NORMA_DEVICE void keep(const Tile& tile, const Stats& stats) {
    this->each_pack(this->is_present(tile), [&](int pack, unsigned /*valid*/) {
      const Values x = this->template staged<In>(tile, kStagedX, pack);
      const Values dy = this->template staged<Out>(tile, kStagedDy, pack);
      if constexpr (kStep == Step::gate_first) {
        kept_[pack] = sigmoid_of(gate_at(tile, pack));
      } else if constexpr (kStep == Step::gate) {
        const Values z = output_of<Config>(x, coefficients(stats, pack), 0, job);
        kept_[pack] = through_gate(dy, z, sigmoid_of(gate_at(tile, pack)), tile, pack);
      } else {
        kept_[pack] = grad_inputs_of<Config>(x, dy, coefficients(stats, pack), 0, job).dy;
      }
    });
    if constexpr (kStep == Step::rotary) {
      rotation_.apply(kept_[0], kept_[1], -1);
      this->request_rotation(rotation_, tile.step + 1);
    }
  }

  NORMA_DEVICE GradInputs<Acc, V> inputs_at(const Tile& tile, const Stats& stats, int pack) const {
    Values x = this->template staged<typename Config::Saved>(tile, kStagedX, pack);
    if constexpr (kStep == Step::gate_first) {
      const Values gate = gate_at(tile, pack);
      each_element<V>([&](int e) { x[e] *= gate[e] * kept_[pack][e]; });
    } else if constexpr (kKeeps) {
      return {normalised<Config>(x, coefficients(stats, pack), 0, job), kept_[pack]};
    }
    return grad_inputs_of<Config>(x, this->template staged<Out>(tile, kStagedDy, pack), coefficients(stats, pack), 0,
                                  job);
  }

  /// From the gradient of factor·silu(gate), this writes the gate's and returns the factor's.
  NORMA_DEVICE Values through_gate(const Values& grad, const Values& factor, const Values& sigmoid, const Tile& tile,
                                   int pack) const {
    const Values gate = gate_at(tile, pack);
    const Values dgate = make_pack<V>([&](int e) { return grad[e] * factor[e] * silu_slope(gate[e], sigmoid[e]); });
    if (tensors.outputs[1]) this->store(tile, this->target(tile, 1), pack, dgate, kAll<V>);
    return make_pack<V>([&](int e) { return grad[e] * (gate[e] * sigmoid[e]); });
  }

  /// From the gradient of residual + scale·branch, this writes the branch's and adds to the scale's.
  NORMA_DEVICE void through_branch(const Values& grad, const Tile& tile, int pack) {
    if (tensors.inputs[kStagedBranch]) {
      const Values branch = this->template staged<In>(tile, kStagedBranch, pack);
      each_element<V>([&](int e) { dbranch_scales_[pack][e] = fma(grad[e], branch[e], dbranch_scales_[pack][e]); });
    }
    const Values dbranch = make_pack<V>([&](int e) { return grad[e] * branch_scales_[pack][e]; });
    if (tensors.outputs[1]) this->store(tile, this->target(tile, 1), pack, dbranch, kAll<V>);
  }

  NORMA_DEVICE void invert_weights(int pack, unsigned valid) {
    int zero = -1;
    each_element<V>([&](int e) {
      inverse_weights_[pack][e] = reciprocal(weights_[pack][e]);
      if (weights_[pack][e] == 0 && (valid >> e & 1) != 0) zero = e;
    });
    if (zero < 0) return;
    note_fault(params.fault, Fault::Kind::zero_weight, this->slice_start + this->column_of(pack) + zero, 0);
  }

  /// The sums go through the idle stages as [row, column], so that neighbouring threads write neighbouring columns.
  NORMA_DEVICE Acc* staged_sums() const {
    return reinterpret_cast<Acc*>(shared_memory() + plan.persistent.ring.stages_offset);
  }
  NORMA_DEVICE void stage_sums(const Columns& sums) const {
    this->each_pack(true, [&](int pack, unsigned valid) {
      Acc* own = staged_sums() + row_threads.index() * this->length + this->column_of(pack);
      if constexpr (Config::kAligned) return void(*reinterpret_cast<Values*>(own) = sums[pack]);
      each_element<V>([&](int e) {
        if ((valid >> e & 1) != 0) own[e] = sums[pack][e];
      });
    });
  }

  /// A block adds up its rows, unless they have different parameters.
  NORMA_DEVICE void write_partials(Array partials) const {
    const bool adds_rows = job.groups == 1;
    const int64_t row = adds_rows ? int64_t{this->batch} * plan.persistent.runs + this->run : this->first_row;
    const int64_t first = row * plan.tiling.width + this->slice_start;
    const int count = adds_rows ? this->length : this->block_rows * this->length;
    const int depth = adds_rows ? this->block_rows : 1;
    if (Config::kAligned && plan.parameters.sums.rows > 1) {
      sum_rows<kPackBytes / sizeof(Acc)>(
          count, depth, [&](int at, const auto& total) { store_pack(partials.as<Acc>() + first + at, total); });
    } else {
      sum_rows<1>(count, depth, [&](int at, const auto& total) { partials.store_float(first + at, total[0]); });
    }
  }

  /// Adds up `depth` rows of `count` staged sums.
  template <int Width, class Write>
  NORMA_DEVICE void sum_rows(int count, int depth, Write write) const {
#pragma unroll 1
    for (int at = threadIdx.x * Width; at < count; at += blockDim.x * Width) {
      Pack<Acc, Width> total = load_raw<Acc, Width>(staged_sums() + at);
#pragma unroll 2
      for (int row = 1; row < depth; ++row) {
        const Pack<Acc, Width> next = load_raw<Acc, Width>(staged_sums() + row * count + at);
        each_element<Width>([&](int e) { total[e] += next[e]; });
      }
      write(at, total);
    }
  }

  // Those that a kernel does not use cost nothing.
  Columns weights_, biases_, inverse_weights_, branch_scales_, kept_;
  Columns dweights_ = {}, dbiases_ = {}, dbranch_scales_ = {};
  Stats stats_;  // of the last tile that was summed
  Rotation<Acc, V> rotation_;
};

/// The blocks past the plan's own, if there are any, sum the parameters' gradients by column.
template <class Config>
__global__ void __launch_bounds__(kMaxThreads, 1)
    backward_persistent(const __grid_constant__ NormParams<NormBackward, RowPlan> params) {
  if constexpr (!Config::kMaskOrSilu && Config::kStep == Step::none) {
    const auto tasks = static_cast<unsigned>(params.plan.group_batches * params.plan.slices);
    if (blockIdx.x >= tasks) {
      if (params.job.dweight || params.job.dbias)
        sum_columns<Config>(params.plan.parameters.sums, blockIdx.x - tasks, params.job, params.tensors);
      return;
    }
  }
  run_persistent<Config, PersistentBackward<Config>>(params);
}

}  // namespace norma::gpu
