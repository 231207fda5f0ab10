// The forward pass of plain rows. A thread holds a few packs of one row in registers, and its block then ends.
#pragma once

#include "cuda/norm/parameters.cuh"
#include "cuda/norm/params.cuh"
#include "cuda/norm/rows/steps.cuh"

namespace norma::gpu {

/// The sum of leaf(first) to leaf(first + Count - 1), in a balanced tree.
template <int Count, class Leaf>
NORMA_DEVICE auto tree_sum(Leaf leaf, int first = 0) {
  if constexpr (Count == 1) {
    return leaf(first);
  } else {
    const auto left = tree_sum<Count / 2>(leaf, first);
    return add_fields(left, tree_sum<Count / 2>(leaf, first + Count / 2));
  }
}

/// One thread's packs. P is the type of the parameters, of which each element has its own, or each channel.
template <class Config, class P, bool PerElement, int Packs>
class RowInRegisters {
  using In = typename Config::In;
  using Out = typename Config::Out;
  using Acc = typename Config::Acc;
  static constexpr int V = Config::kVector;
  static constexpr Step kStep = Config::kStep;
  static constexpr bool kIsMixed = !std::is_same_v<In, Out>;
  using Values = Pack<Acc, V>;
  using Held = std::conditional_t<kStep == Step::gate_first, Acc, In>;  // x·silu(gate) is not rounded
  using Parameters = RawParameters<P, PerElement ? V : 1>;

  static constexpr int kParameterRegisters = sizeof(Parameters::weights) * (Config::kCentred ? 2 : 1) / 4;
  /// A trip to L2 takes longer than the work on a pack, so the parameters of this many packs come along with x.
  static constexpr int kAhead = std::clamp((Packs > 4 ? 8 : 32) / std::max(kParameterRegisters, 2), 1, Packs);

 public:
  /// The bound on a block's threads, which leaves each 64, 72 or 80 registers.
  static constexpr int kThreads =
      kStep != Step::none ? 768 : (Packs == 4 && kAhead * kParameterRegisters > 16 ? 896 : kMaxBlockThreads);

  /// The packs of a row are the leaves of one tree of sums. A small call gives the packs of each usual thread to
  /// 2^spread() threads, which keep that tree, so a row has the same bits in any batch.
  NORMA_DEVICE explicit RowInRegisters(const NormParams<NormForward, RowPlan>& params)
      : job_(params.job),
        plan_(params.plan),
        tensors_(params.tensors),
        threads_(plan_.tiling.threads_per_row, plan_.in_registers.by_threads, shared_memory()),
        row_(blockIdx.x * plan_.tiling.rows_per_block + threads_.index()) {
    const InRegisters& plan = plan_.in_registers;
    const unsigned lane = threads_.rank() % kWarpSize, lanes = kWarpSize >> spread();
    const unsigned usual_thread = ((threads_.rank() - lane) >> spread()) + (lane & (lanes - 1));
    const unsigned usual_lane = usual_thread % kWarpSize, part = lane >> (5 - spread());
    first_ = (((usual_thread - usual_lane) * Packs << spread()) + usual_lane) * V + distance_to(part * Packs);
    const bool is_idle = kStep == Step::rotary && first_ >= distance_to(1);
    left_ = row_ < unsigned(plan_.tiling.rows) && !is_idle ? width() - first_ : 0;
    const unsigned run = plan.by_run.quotient_of(row_), set = run - plan.by_sets.quotient_of(run) * plan.sets;
    first_parameter_ = PerElement ? set * width() + first_ : set * unsigned(job_.channels);
  }

  template <class T = In>
  NORMA_DEVICE const T* start_of(int input) const {
    const RowTensor& tensor = tensors_.inputs[input];
    return keep_in_register(tensor.strided ? tensor.strided_row<T>(row_) + first_
                                           : static_cast<T*>(tensor.data) + offset());
  }

  /// The block's first thread has L2 fetch the x of a block that is so many further on.
  NORMA_DEVICE void prefetch(const In* x, unsigned blocks) const {
    const unsigned rows = plan_.tiling.rows_per_block, size = rows * width();
    if (threadIdx.x == 0 && !tensors_.inputs[kStagedX].strided &&
        row_ + (blocks + 1) * rows <= unsigned(plan_.tiling.rows))
      prefetch_to_l2(x + std::size_t{blocks} * size, size * sizeof(In));
  }

  /// Reads x, applies the steps that come before the norm, and asks for the first parameters.
  NORMA_DEVICE void load(const In* x) {
    auto raw = make_pack<Packs>([&](int pack) { return load_at(x, pack); });
    if constexpr (kStep == Step::gate || kStep == Step::gate_first) {
      const In* gate = start_of(kStagedGate);
      each_element<Packs>([&](int pack) { gates_[pack] = load_at(gate, pack); });
    } else if (kStep == Step::scaled_add || (kStep == Step::none && !Config::kMaskOrSilu && job_.residual != nullptr)) {
      kStep == Step::scaled_add || (kIsMixed && tensors_.has_narrow_branch) ? add_branch<Out>(raw)
                                                                            : add_branch<In>(raw);
    }
    each_element<kAhead>([&](int pack) { request_parameters(pack); });
    if (kStep == Step::rotary && left_ > 0) rotation_ = Rotation<Acc, V>::of(tensors_, row_, first_);
    each_element<Packs>([&](int pack) {
      if constexpr (kStep != Step::gate_first) {
        held_[pack] = raw[pack];
      } else {
        held_[pack] = gated(widen<Acc, In, V>(raw[pack]), widen<Acc, In, V>(gates_[pack]));
      }
    });
  }

  // The row as a source for compute_moments(). The first guess of the mean is zero.
  NORMA_DEVICE SumAndCount<Acc> total(Acc /*scale*/) const { return {0, job_.template as<Acc>().width}; }
  /// A row of several warps has a block to itself.
  NORMA_DEVICE bool any(bool flag) const { return __any_sync(kWholeWarp, flag) != 0; }
  NORMA_DEVICE DeviationSums<Acc> deviations(Acc scale, Acc centre) {
    DeviationSums<Acc> sums;
    with_usual_apart<Config>({.centre = centre, .scale = scale}, [&](const StatsOf<Config>& from, bool /*usual*/) {
      sums = tree_sum<Packs>([&](int pack) {
        DeviationSums<Acc> leaf{0, 0};
        if (has(pack)) add_deviations<Config>(leaf, input(pack), from.scale, from.centre, 0);
        return leaf;
      });
    });
    if (spread() != 0) {
      // Neighbouring lanes have read neighbouring packs. In the tree, the parts of one usual thread come first.
      const unsigned lane = threadIdx.x % kWarpSize, source = (lane << (5 - spread()) | lane >> spread()) % kWarpSize;
      sums = {__shfl_sync(kWholeWarp, sums.sum, source), __shfl_sync(kWholeWarp, sums.squares, source)};
    }
    return sum_over<Config>(threads_, sums);
  }

  /// Writes y, through the steps that follow the norm, and saves the statistics.
  NORMA_DEVICE void write(const StatsOf<Config>& row_stats) {
    Out* const y = keep_in_register(static_cast<Out*>(job_.y) + offset());
    // The statistics would delay y, but with the most packs there are no registers to keep them in.
    const bool saves = left_ == int(width());
    if (saves && Packs == kMostPacks) row_stats.save(job_.stats, row_, job_);
    const auto write_packs = [&](const StatsOf<Config>& stats, bool usual) {
      Values first_half;
      each_pack([&](int pack, int at) {
        Values z = output_of<Config>(input(pack), coefficients(stats, pack, usual), 0, job_);
        if constexpr (kStep == Step::gate) z = gated(z, widen<Acc, In, V>(gates_[pack]));
        if constexpr (kStep == Step::rotary) {
          if (pack == 0) return void(first_half = z);
          store_pack(y, rotation_.turned(first_half, z, -1));
          z = rotation_.turned(z, first_half, 1);
        }
        store_pack(y + at, z);
        if (kIsMixed && tensors_.wide_y != nullptr) store_pack(static_cast<In*>(tensors_.wide_y) + offset() + at, z);
        if (pack + kAhead < Packs) request_parameters(pack + kAhead);
      });
    };
    with_usual_apart<Config>(row_stats, write_packs, job_.weight_offset == 0);
    if (saves && Packs < kMostPacks) row_stats.save(job_.stats, row_, job_);
  }

 private:
  NORMA_DEVICE int spread() const { return Packs < kUsualPacks && kStep == Step::none ? plan_.in_registers.spread : 0; }
  NORMA_DEVICE unsigned width() const { return plan_.tiling.width; }
  NORMA_DEVICE int distance_to(int pack) const {
    return pack * (Packs == kMostPacks ? kWarpSize * V : plan_.tiling.pack_stride);
  }
  NORMA_DEVICE bool has(int pack) const { return distance_to(pack) < left_; }
  /// With the most packs, there is no register to keep the first column in.
  NORMA_DEVICE std::size_t offset() const {
    return std::size_t{row_} * width() + (Packs == kMostPacks ? width() - left_ : first_);
  }
  NORMA_DEVICE Values input(int pack) const { return widen<Acc, Held, V>(anew<Held, V>(held_[pack])); }

  /// Calls body(pack, at) until a pack is missing. `at` counts elements from the thread's first.
  template <class Body>
  NORMA_DEVICE void each_pack(Body body, int first = 0, int count = Packs) const {
#pragma unroll
    for (int pack = first; pack < first + count; ++pack) {
      if (!has(pack)) return;
      body(pack, distance_to(pack));
    }
  }
  template <class T>
  NORMA_DEVICE Raw<T, V> load_at(const T* start, int pack) const {
    if (!has(pack)) return {};
    // A usual load is a little faster, but the parameters that come late must be found in L1.
    if constexpr (kAhead < Packs && std::is_same_v<T, In>) {
      return load_once<T, V>(start + distance_to(pack));
    } else {
      return load_raw<T, V>(start + distance_to(pack));
    }
  }

  /// The rounded sum takes the stream's place.
  template <class Branch>
  NORMA_DEVICE void add_branch(Pack<Raw<In, V>, Packs>& x) const {
    constexpr int kBatch = std::min(Packs, 4);  // for which there are registers
    const Branch* const first = start_of<Branch>(kStagedResidual);
    In* const sum = static_cast<In*>(job_.sum) + offset();
    each_element<Packs / kBatch>([&](int batch) {
      const auto raw = make_pack<kBatch>([&](int i) { return load_at(first, batch * kBatch + i); });
      const auto add = [&](int pack, int at) {
        const Values stream = widen<Acc, In, V>(x[pack]), branch = widen<Acc, Branch, V>(raw[pack % kBatch]);
        Values scale = make_pack<V>([](int) { return Acc{1}; });
        if constexpr (kStep == Step::scaled_add) scale = branch_scales_at<In>(tensors_, first_parameter_ + at);
        x[pack] = narrow<In>(make_pack<V>([&](int e) { return fma(branch[e], scale[e], stream[e]); }));
        store_raw<In, V>(sum + at, x[pack]);
      };
      each_pack(add, batch * kBatch, kBatch);
    });
  }

  NORMA_DEVICE void request_parameters(int pack) {
    const int at =
        PerElement ? distance_to(pack) : plan_.in_registers.by_channel.quotient_of(first_ + distance_to(pack));
    parameters_[pack] = {};
    parameters_[pack].start_at(job_, first_parameter_);
    if (has(pack)) parameters_[pack].template load<Config::kCentred>(job_, at);
  }

  NORMA_DEVICE RowCoefficients<Config, V> coefficients(const StatsOf<Config>& stats, int pack, bool usual) const {
    Pack<Acc, PerElement ? V : 1> weights, biases;
    parameters_[pack].widen_into(weights, biases);
    const auto weight_offset = Acc(job_.weight_offset);
    const auto weight = [&](int e) { return weights[PerElement ? e : 0]; };
    return {stats, make_pack<V>([&](int e) { return usual ? weight(e) : weight(e) + weight_offset; }),
            make_pack<V>([&](int e) { return biases[PerElement ? e : 0]; })};
  }

  const NormForward& job_;
  const RowPlan& plan_;
  const RowTensors& tensors_;
  ThreadGroup threads_;
  unsigned row_, first_, first_parameter_;  // the thread's row, its first column, and that column's parameter
  int left_;                                // the columns from there on

  // Those that a kernel does not use cost nothing.
  Raw<Held, V> held_[Packs];
  Raw<In, V> gates_[Packs];
  Parameters parameters_[Packs];
  Rotation<Acc, V> rotation_;
};

template <class Config, class P, bool PerElement, int Packs>
__global__ void __launch_bounds__((RowInRegisters<Config, P, PerElement, Packs>::kThreads), 1)
    forward_in_registers(const __grid_constant__ NormParams<NormForward, RowPlan> params) {
  RowInRegisters<Config, P, PerElement, Packs> row(params);
  const unsigned lookahead = params.plan.in_registers.lookahead;
  const auto* x = row.start_of(kStagedX);
  if (blockIdx.x < lookahead) row.prefetch(x, 0);
  wait_for_earlier_kernels();
  if (lookahead != 0) row.prefetch(x, lookahead);
  row.load(x);
  row.write(StatsOf<Config>::of(compute_moments<typename Config::Acc, Config::kCentred>(row, params.job), params.job));
}

}  // namespace norma::gpu
