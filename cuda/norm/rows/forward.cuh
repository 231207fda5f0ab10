// The forward pass of rows.
#pragma once

#include "cuda/norm/parameters.cuh"
#include "cuda/norm/rows/skeleton.cuh"

namespace norma::gpu {

/// The steps of run_rows() for the forward pass. P is the type of the parameters if there is one for each element, and
/// else void.
template <class Config, class P>
class RowForward : public RowWorker<Config, NormForward> {
  using Base = RowWorker<Config, NormForward>;
  using In = typename Config::In;
  using Out = typename Config::Out;
  using Acc = typename Config::Acc;
  static constexpr bool kPerElement = !std::is_void_v<P>;

 public:
  using Base::Base;
  using Base::coefficients, Base::job, Base::params, Base::plan, Base::chunk, Base::tile, Base::row_threads, Base::V;
  using Partial = Moments<Acc>;

  NORMA_DEVICE void start_loads() const {
    tile.template start_loads<In>(job.x, kStagedX);
    if (!Config::kMaskOrSilu && job.residual != nullptr) tile.template start_loads<In>(job.residual, kStagedResidual);
  }

  NORMA_DEVICE void find_parameters() {
    if constexpr (kPerElement) {
      parameters_.start_at(job, chunk.first_parameter(job, plan));
    } else {
      this->find_channel();
    }
  }

  NORMA_DEVICE void load_parameters() {
    RawStats<Acc, Config::kCentred> saved;
    if (this->is(Phase::apply) && this->is_present()) saved.load(job.stats, chunk.row, job);
    if constexpr (kPerElement) {
      if (!this->is(Phase::reduce) && is_direct()) request(((chunk.begin + V - 1) & -V) + chunk.lanes.rank() * V);
    } else {
      this->load_channel();
    }
    if (this->is(Phase::apply)) coefficients.all_stats = saved.get(job);
  }

  /// With a residual, the rounded sum takes x's place in shared memory.
  NORMA_DEVICE void after_loads() const {
    if (!kPerElement) tile.template look_ahead<In>(job.x);
    if (Config::kMaskOrSilu || job.residual == nullptr) return;
    constexpr int kVector = Config::kVector;
    tile.each_pack([&](int at, unsigned valid) {
      const auto x = tile.template staged<Acc, In, kVector>(kStagedX, at);
      const auto residual = tile.template staged<Acc, In, kVector>(kStagedResidual, at);
      const auto sum = narrow<In>(make_pack<kVector>([&](int e) { return x[e] + residual[e]; }));
      store_raw<In, kVector, Space::shared>(tile.template area<In>(kStagedX) + at, sum);
      store_raw<In, kVector>(static_cast<In*>(job.sum) + tile.base + at, sum, valid);
    });
    __syncwarp();
  }

  NORMA_DEVICE Partial reduce() { return compute_moments<Acc, Config::kCentred>(*this, job); }

  NORMA_DEVICE void apply(const Partial& moments) {
    if (this->is(Phase::both)) {
      coefficients.all_stats = StatsOf<Config>::of(moments, job);
      if (this->leads() && this->task.slice == 0) coefficients.all_stats.save(job.stats, chunk.row, job);
    }
    Out* const y = tile.template start_in<Out>(job.y);
    const auto write = [&](int at, unsigned valid, bool direct) {
      if constexpr (kPerElement) take_parameters(at, valid, direct);
      tile.store(y, at, output_of<Config>(tile.template staged<Acc, In>(kStagedX, at), coefficients, padded(at), job),
                 valid, direct);
    };
    const auto write_any = [&](int at, unsigned valid) { write(at, valid, false); };
    if constexpr (Config::kScalar) {
      chunk.each_pack(tile, write_any);
    } else {
      if (is_direct()) {
        chunk.each_whole(tile, false, [&](int at, unsigned valid) { write(at, valid, true); });
      } else {
        chunk.each_whole(tile, true, write_any);
      }
      chunk.each_edge(tile, write_any);
    }
  }

  NORMA_DEVICE void store_staged() const { tile.template store_staged<Out>(job.y); }

  // The row's slice as a source for compute_moments(). The first guess of the mean is zero.
  NORMA_DEVICE SumAndCount<Acc> total(Acc /*scale*/) const {
    if (!params.template is_sliced<Config>() && !is_masked()) return {0, job.template as<Acc>().width};
    int count = chunk.lanes.rank() == 0 ? max(min(chunk.end, tile.last) - chunk.begin, 0) : 0;
    if (is_masked()) count -= this->padded_count;
    return {0, row_threads.sum(Acc(count))};
  }

  NORMA_DEVICE DeviationSums<Acc> deviations(Acc scale, Acc centre) const {
    DeviationSums<Acc> sums{0, 0};
    chunk.each_pack(tile, [&](int at, unsigned valid) {
      auto d = tile.template staged<Acc, In>(kStagedX, at);
      each_element<V>([&](int e) { d[e] = Config::kCentred ? fma(d[e], scale, -centre) : d[e] * scale; });
      clear(d, (valid ^ kAll<V>) | padded(at));
      each_element<V>([&](int e) { sums = {sums.sum + d[e], fma(d[e], d[e], sums.squares)}; });
    });
    return sum_over<Config>(row_threads, sums);
  }

  NORMA_DEVICE bool any(bool flag) const { return row_threads.any(flag); }

 private:
  NORMA_DEVICE bool is_masked() const { return Config::kMaskOrSilu && !kPerElement && job.padding != nullptr; }
  NORMA_DEVICE unsigned padded(int at) const { return kPerElement ? 0 : Base::padded(at); }

  /// Whole packs come in order, with aligned parameters, and go straight to memory.
  NORMA_DEVICE bool is_direct() const {
    return !tile.stages_output() && (!kPerElement || tile.has_aligned_parameters());
  }

  NORMA_DEVICE void request(int at) {
    if (at + V <= chunk.end) parameters_.template load<Config::kCentred>(job, at);
  }

  /// The parameters of a direct pack are loaded while the thread works on the one before.
  NORMA_DEVICE void take_parameters(int at, unsigned valid, bool direct) {
    if (!direct) parameters_.template load<Config::kCentred>(job, at, tile.has_aligned_parameters(), valid);
    parameters_.widen_into(coefficients.weights, coefficients.biases);
    if (!Config::kCentred) each_element<V>([&](int e) { coefficients.weights[e] += Acc(job.weight_offset); });
    if (direct) request(at + chunk.lanes.size() * V);
  }

  RawParameters<std::conditional_t<kPerElement, P, In>, V> parameters_;
};

template <class Config, class P>
__global__ void __launch_bounds__(kResidentThreads<Config, !std::is_void_v<P>>, 1)
    forward_rows(const __grid_constant__ NormParams<NormForward, RowPlan> params) {
  run_rows<Config, RowForward<Config, P>>(params);
}

}  // namespace norma::gpu
