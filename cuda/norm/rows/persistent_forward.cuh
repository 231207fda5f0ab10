// The forward pass of the rows that short-lived blocks do badly: those that are unaligned or wider than a block, and
// those with a fused step.
#pragma once

#include "cuda/norm/rows/persistent.cuh"

namespace norma::gpu {

/// The parts of run_steps() for the forward pass.
template <class Config>
class PersistentForward : public PersistentWorker<Config, NormForward> {
  using Base = PersistentWorker<Config, NormForward>;
  using typename Base::Acc, typename Base::In, typename Base::Out;
  using typename Base::Columns, typename Base::Tile, typename Base::Values;
  static constexpr Step kStep = Config::kStep;

 public:
  using Base::Base;
  using Base::job, Base::tensors, Base::row_threads, Base::V;
  using Partial = Moments<Acc>;

  NORMA_DEVICE void load_columns() {
    if (!this->is(Phase::reduce)) this->template load_parameters<Config::kCentred>(weights_, biases_);
    if constexpr (kStep == Step::scaled_add) this->load_branch_scales(branch_scales_);
    if constexpr (kStep == Step::rotary) this->request_rotation(rotation_, 0);
  }

  NORMA_DEVICE Partial reduce(const Tile& tile) {
    if constexpr (kKeepsInput) {
      this->each_pack(this->is_present(tile),
                      [&](int pack, unsigned valid) { kept_[pack] = input_of(tile, pack, valid); });
    }
    return compute_moments<Acc, Config::kCentred>(Source{*this, tile}, job);
  }

  NORMA_DEVICE void apply(const Tile& tile, const Partial& moments) {
    const auto stats = this->is(Phase::apply) ? this->staged_stats(tile) : StatsOf<Config>::of(moments, job);
    if (this->is(Phase::both) && this->leads(tile) && this->task.slice == 0)
      stats.save(job.stats, this->row_in(tile), job);
    Out* const y = this->template target<Out>(tile, 0);
    Values first_half;
    this->each_pack(this->is_present(tile), [&](int pack, unsigned valid) {
      const Values x = input(tile, pack, valid);
      if (adds()) this->store(this->template target<In>(tile, 1), pack, x, valid);
      Values z = output_of<Config>(x, RowCoefficients<Config, V>{stats, weights_[pack], biases_[pack]}, 0, job);
      if constexpr (kStep == Step::gate) z = gated(z, tile, pack, valid);
      if constexpr (kStep == Step::rotary) {
        if (pack == 0) return void(first_half = z);
        rotation_.apply(first_half, z, 1);
        this->store(y, 0, first_half, valid);
      }
      this->store(y, pack, z, valid);
    });
    if constexpr (kStep == Step::rotary) this->request_rotation(rotation_, tile.step + 1);
  }

  NORMA_DEVICE void finish() const {}

 private:
  /// Other inputs cost less to read again than to keep in registers.
  static constexpr bool kKeepsInput = kStep == Step::gate_first || kStep == Step::scaled_add;

  /// The row's slice as a source for compute_moments(). The first guess of the mean is zero.
  struct Source {
    const PersistentForward& worker;
    const Tile& tile;

    NORMA_DEVICE SumAndCount<Acc> total(Acc /*scale*/) const { return {0, Acc(worker.length)}; }
    NORMA_DEVICE DeviationSums<Acc> deviations(Acc scale, Acc centre) const {
      DeviationSums<Acc> sums{0, 0};
      worker.each_pack(worker.is_present(tile), [&](int pack, unsigned valid) {
        add_deviations<Config>(sums, worker.input(tile, pack, valid), scale, centre, valid ^ kAll<V>);
      });
      return sum_over<Config>(worker.row_threads, sums);
    }
    NORMA_DEVICE bool any(bool flag) const { return worker.row_threads.any(flag); }
  };

  NORMA_DEVICE bool adds() const {
    return kStep == Step::scaled_add || (kStep == Step::none && tensors.inputs[kStagedResidual]);
  }

  NORMA_DEVICE Values gated(const Values& x, const Tile& tile, int pack, unsigned valid) const {
    const Values gate = this->template staged<In>(tile, kStagedGate, pack, valid);
    return make_pack<V>([&](int e) { return x[e] * (gate[e] * quick_sigmoid(gate[e])); });
  }

  /// What is normalised: x, its product with the gate, or its rounded sum with the residual.
  NORMA_DEVICE Values input_of(const Tile& tile, int pack, unsigned valid) const {
    const Values x = this->template staged<In>(tile, kStagedX, pack, valid);
    if (kStep == Step::gate_first) return gated(x, tile, pack, valid);
    if (!adds()) return x;
    const Values residual = this->template staged<In>(tile, kStagedResidual, pack, valid);
    return widen<Acc, In, V>(narrow<In>(make_pack<V>([&](int e) {
      return kStep == Step::scaled_add ? fma(x[e], branch_scales_[pack][e], residual[e]) : x[e] + residual[e];
    })));
  }
  NORMA_DEVICE Values input(const Tile& tile, int pack, unsigned valid) const {
    return kKeepsInput ? kept_[pack] : input_of(tile, pack, valid);
  }

  // Those that a kernel does not use cost nothing.
  Columns weights_, biases_, branch_scales_, kept_;
  typename Base::Rotation rotation_;
};

template <class Config>
__global__ void __launch_bounds__(kMaxThreads, 1)
    forward_persistent(const __grid_constant__ NormParams<NormForward, RowPlan> params) {
  run_persistent<Config, PersistentForward<Config>>(params);
}

}  // namespace norma::gpu
