// The forward pass of the rows that are not held in registers: unaligned, masked and very long ones.
#pragma once

#include "cuda/norm/parameters.cuh"
#include "cuda/norm/rows/skeleton.cuh"

namespace norma::gpu {

/// The parts of run_short_lived() for the forward pass. P is the type of the parameters if there is one for each
/// element, and else void.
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
    Base::template start_loads<In>(kStagedX);
    if (!Config::kMaskOrSilu) Base::template start_loads<In>(kStagedResidual);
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
    if constexpr (!kPerElement) {
      this->load_channel();
    } else if constexpr (Config::kAligned) {
      const int first = this->is(Phase::reduce) ? chunk.end : first_pack();  // a first pass needs none
      each_element<kAhead>([&](int i) {
        ahead_[i] = parameters_;
        request_parameters(ahead_[i], first + i * pack_stride());
      });
    }
    if (this->is(Phase::apply)) coefficients.stats = saved.get(job);
  }

  NORMA_DEVICE void after_loads() const {
    tile.template look_ahead<In>(job.x);
    if (Config::kMaskOrSilu || job.residual == nullptr) return;
    tile.each_pack([&](int at, unsigned valid) { add_residual(at, valid); });
    __syncwarp();
  }

  NORMA_DEVICE Partial reduce() { return compute_moments<Acc, Config::kCentred>(*this, job); }

  NORMA_DEVICE void apply(const Partial& moments) {
    if (this->is(Phase::both)) {
      coefficients.stats = StatsOf<Config>::of(moments, job);
      if (this->leads() && this->task.slice == 0) coefficients.stats.save(job.stats, chunk.row, job);
    }
    Out* const y = tile.template start_in<Out>(job.y);
    if constexpr (Config::kByElement) {
      write_elements(y);
    } else if constexpr (kPerElement) {
      write_with_parameters(y);
    } else {
      write_packs(y);
    }
  }

  NORMA_DEVICE void store_staged() const { tile.template store_staged<Out>(job.y); }

  // The row's slice as a source for compute_moments(). The first guess of the mean is zero.
  NORMA_DEVICE SumAndCount<Acc> total(Acc /*scale*/) const {
    if (!params.template is_sliced<Config>() && !is_masked()) return {0, job.template as<Acc>().width};
    if constexpr (kPerElement) {
      const int64_t usual = int64_t{plan.tiling.chunk_size} * chunk.lanes.groups_in_block();
      return {0, Acc(min(usual, plan.tiling.width - this->task.slice * usual))};
    }
    int count = chunk.lanes.rank() == 0 ? max(min(chunk.end, tile.last) - chunk.begin, 0) : 0;
    if (is_masked()) count -= this->padded_count;
    return {0, row_threads.sum(Acc(count))};
  }

  NORMA_DEVICE DeviationSums<Acc> deviations(Acc scale, Acc centre) const {
    DeviationSums<Acc> sums{0, 0};
    if constexpr (Config::kByElement) {
      chunk.each_batch(tile, [&](auto batch) { add_deviations<Config>(sums, inputs(batch), scale, centre, 0); });
    } else {
      chunk.each_pack(tile, [&](int at, unsigned valid) {
        add_deviations<Config>(sums, input(at), scale, centre, (valid ^ kAll<V>) | padded(at));
      });
    }
    return sum_over<Config>(row_threads, sums);
  }

  NORMA_DEVICE bool any(bool flag) const { return row_threads.any(flag); }

 private:
  using Values = Pack<Acc, V>;
  using Parameters = RawParameters<std::conditional_t<kPerElement, P, In>, V>;
  /// A trip to L2 takes longer than the work on a pack, so the parameters of this many packs are on their way at a
  /// time.
  static constexpr int kAhead =
      std::max<int>(1, kParameterBytesAhead / (sizeof(Parameters::weights) * (Config::kCentred ? 2 : 1)));

  NORMA_DEVICE int first_pack() const { return chunk.begin + chunk.lanes.rank() * V; }
  NORMA_DEVICE int pack_stride() const { return chunk.lanes.size() * V; }
  NORMA_DEVICE bool is_masked() const { return Config::kMaskOrSilu && !kPerElement && job.padding != nullptr; }
  NORMA_DEVICE unsigned padded(int at) const { return kPerElement ? 0 : Base::padded(at); }

  /// The rounded sum takes x's place in shared memory.
  NORMA_DEVICE void add_residual(int at, unsigned valid) const {
    constexpr int kVector = Config::kVector;
    const auto x = tile.template staged<Acc, In, kVector>(kStagedX, at);
    const auto residual = tile.template staged<Acc, In, kVector>(kStagedResidual, at);
    const auto sum = narrow<In>(make_pack<kVector>([&](int e) { return x[e] + residual[e]; }));
    store_raw<In, kVector, Space::shared>(tile.template area<In>(kStagedX) + at, sum);
    store_raw<In, kVector>(static_cast<In*>(job.sum) + tile.base + at, sum, valid);
  }

  NORMA_DEVICE Values input(int at) const { return tile.template staged<Acc, In>(kStagedX, at); }
  template <class Batch>
  NORMA_DEVICE auto inputs(Batch batch) const {
    return make_pack<Batch::kCount>([&](int e) { return input(batch.at(e))[0]; });
  }

  NORMA_DEVICE void take(const Parameters& parameters) {
    if (!kPerElement) return;
    parameters.widen_into(coefficients.weights, coefficients.biases);
    each_element<V>([&](int e) { coefficients.weights[e] += Acc(job.weight_offset); });
  }
  NORMA_DEVICE Values output(const Values& x, int at) const {
    return output_of<Config>(x, coefficients, padded(at), job);
  }

  NORMA_DEVICE void request_parameters(Parameters& parameters, int at) const {
    if (at < chunk.end) parameters.template load<Config::kCentred>(job, at);
  }

  /// Each pack's parameters make room for those of a later one. The last few packs need no more loads.
  NORMA_DEVICE void write_with_parameters(Out* y) {
    const int end = min(chunk.end, tile.last), stride = pack_stride();
    int at = first_pack();
    const auto write = [&](const Parameters& parameters) {
      take(parameters);
      tile.store(y, at, output(input(at), at), kAll<V>, true);
      at += stride;
    };
#pragma unroll 1
    while (at + (kAhead - 1) * stride < end) {
      each_element<kAhead>([&](int i) {
        write(ahead_[i]);
        request_parameters(ahead_[i], at + (kAhead - 1) * stride);
      });
    }
#pragma unroll 1
    while (kAhead > 1 && at < end) {
      write(ahead_[0]);
      each_element<kAhead - 1>([&](int i) { ahead_[i] = ahead_[i + 1]; });
    }
  }

  NORMA_DEVICE void write_packs(Out* y) {
    const auto write = [&](int at, unsigned valid, bool direct) {
      tile.store(y, at, output(input(at), at), valid, direct);
    };
    const auto write_any = [&](int at, unsigned valid) { write(at, valid, false); };
    if (!tile.stages_output()) {
      chunk.each_whole(tile, false, [&](int at, unsigned valid) { write(at, valid, true); });
    } else {
      chunk.each_whole(tile, true, write_any);
    }
    chunk.each_edge(tile, write_any);
  }

  NORMA_DEVICE void write_elements(Out* y) {
    auto parameters = make_pack<kElementBatch>([&](int /*e*/) { return parameters_; });
    chunk.each_batch(tile, [&]<class Batch>(Batch batch) {
      if constexpr (kPerElement)
        each_element<Batch::kCount>([&](int e) { parameters[e].template load<Config::kCentred>(job, batch.at(e)); });
      const auto x = inputs(batch);
      each_element<Batch::kCount>([&](int e) {
        take(parameters[e]);
        tile.store(y, batch.at(e), output({x[e]}, 0), 1);
      });
    });
  }

  Parameters parameters_, ahead_[kAhead];
};

/// Parameters for each element need more registers, unless they are whole packs of 16 bits.
template <class Config, class P>
inline constexpr bool kIsHeavy =
    !std::is_void_v<P> && !(Config::kAligned && std::is_same_v<P, typename Config::In> && Config::kVector == 8);

template <class Config, class P>
__global__ void __launch_bounds__((kResidentThreads<Config, kIsHeavy<Config, P>>), 1)
    forward_rows(const __grid_constant__ NormParams<NormForward, RowPlan> params) {
  run_short_lived<Config, RowForward<Config, P>>(params);
}

}  // namespace norma::gpu
