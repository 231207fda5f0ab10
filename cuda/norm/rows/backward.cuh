// The backward pass of rows whose chunks have one weight each. A chunk's two sums are its partial gradients.
#pragma once

#include "cuda/norm/parameter_grads.cuh"
#include "cuda/norm/rows/skeleton.cuh"

namespace norma::gpu {

/// The parts of run_short_lived() for the backward pass.
template <class Config>
class RowBackward : public RowWorker<Config, NormBackward> {
  using Base = RowWorker<Config, NormBackward>;
  using In = typename Config::In;
  using Out = typename Config::Out;
  using Acc = typename Config::Acc;

 public:
  using Base::Base;
  using Base::coefficients, Base::job, Base::params, Base::plan, Base::chunk, Base::tile, Base::row_threads, Base::V;
  using Partial = GradSums<Acc>;

  NORMA_DEVICE void start_loads() const {
    Base::template start_loads<In>(kStagedX);
    Base::template start_loads<Out>(kStagedDy);
    if (!Config::kMaskOrSilu) Base::template start_loads<In>(kStagedDsum);
  }

  NORMA_DEVICE void find_parameters() { this->find_channel(); }
  NORMA_DEVICE void load_parameters() {
    RawStats<Acc, Config::kCentred> saved;
    if (this->is_present()) saved.load(job.stats, chunk.row, job);
    if (this->is_present() && this->is(Phase::apply))
      dx_terms_ = static_cast<const DxTerms<Acc>*>(params.dx_terms)[chunk.row];
    this->load_channel();
    coefficients.stats = saved.get(job);
  }
  NORMA_DEVICE void after_loads() const {
    tile.template look_ahead<In>(job.x);
    tile.template look_ahead<Out>(job.dy);
  }

  NORMA_DEVICE Partial reduce() {
    Partial sums{0, 0};
    chunk.each_pack(tile, [&](int at, unsigned valid) {
      const GradInputs<Acc, V> inputs = inputs_at(at).only(valid);
      each_element<V>([&](int e) { sums = {sums.g + inputs.dy[e], fma(inputs.dy[e], inputs.x_hat[e], sums.g_x_hat)}; });
    });
    if (!plan.parameters.per_group) {
      const bool writes = chunk.lanes.rank() == 0 && chunk.segment < plan.tiling.segments && this->is_present();
      const int64_t partial = chunk.row * plan.tiling.segments * plan.tiling.chunks_per_segment + chunk.index;
      sums = store_partial_grads<Config::kCentred>(params, sum_over<Config>(chunk.lanes, sums), coefficients.weights[0],
                                                   partial, writes);
      if (!writes) sums = {0, 0};
    }
    dx_terms_ = {};  // tells the compiler that they need no registers during the loop above
    return sum_over<Config>(row_threads, sums);
  }

  NORMA_DEVICE void apply(Partial sums) {
    if (this->is(Phase::both)) {
      // Asking for slice 0 would mean the same, but the masked kernel would then spill that in a worse place.
      const bool writes = this->leads() && chunk.index == 0;
      if (plan.parameters.per_group) {
        sums = store_partial_grads<Config::kCentred>(params, sums, coefficients.weights[0], chunk.row, writes);
      }
      dx_terms_ = coefficients.stats.dx_terms(sums, job);
    }
    if (job.dx == nullptr) return;
    const RowTensor& result = params.tensors.outputs[0];
    In* const dx = !Config::kScalar && !Config::kMaskOrSilu && result.strided
                       ? keep_in_register(result.strided_row<In>(chunk.row) + chunk.origin)
                       : tile.template start_in<In>(job.dx);
    chunk.each_pack(tile, [&](int at, unsigned valid) {
      const GradInputs<Acc, V> inputs = inputs_at(at);
      const unsigned padded = this->padded(at);
      const auto with_padding = [&](unsigned bits) {
        return make_pack<V>([&](int e) {
          const Acc g = rounded_product(inputs.dy[e], coefficients.weights[e]);
          return input_grad_of<Config>(g, inputs.x_hat[e], dx_terms_, coefficients.stats, (bits >> e & 1) != 0);
        });
      };
      auto grad = padded == 0 ? with_padding(0) : with_padding(padded);
      clear(grad, job.zero_padding || coefficients.stats.count == 0 ? padded : 0);
      if (!Config::kMaskOrSilu && job.dsum != nullptr) {
        const auto dsum = tile.template staged<Acc, In>(kStagedDsum, at);
        each_element<V>([&](int e) { grad[e] += dsum[e]; });
      }
      tile.store(dx, at, grad, valid);
    });
  }

  NORMA_DEVICE void store_staged() const {
    if (job.dx != nullptr) tile.template store_staged<In>(job.dx);
  }

 private:
  NORMA_DEVICE GradInputs<Acc, V> inputs_at(int at) const {
    return grad_inputs_of<Config>(tile.template staged<Acc, In>(kStagedX, at),
                                  tile.template staged<Acc, Out>(kStagedDy, at), coefficients, this->padded(at), job);
  }

  DxTerms<Acc> dx_terms_{};
};

template <class Config>
__global__ void __launch_bounds__((kResidentThreads<Config, Config::kSliced>), 1)
    backward_rows(const __grid_constant__ NormParams<NormBackward, RowPlan> params) {
  run_short_lived<Config, RowBackward<Config>>(params);
}

}  // namespace norma::gpu
