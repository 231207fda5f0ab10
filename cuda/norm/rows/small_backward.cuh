// The backward pass of a small call, in one launch. Some blocks write dx, with their rows in registers. The others read
// x and dy once more for the parameters' gradients, which takes less time than a second launch does.
#pragma once

#include "cuda/norm/parameter_grads.cuh"
#include "cuda/norm/params.cuh"

namespace norma::gpu {

/// Each element has its own parameters, or each channel.
template <class Config, bool PerElement>
class SmallBackward {
  using In = typename Config::In;
  using Acc = typename Config::Acc;
  static constexpr int V = Config::kVector, kPacks = kUsualPacks;
  using Values = Pack<Acc, V>;

 public:
  NORMA_DEVICE explicit SmallBackward(const NormParams<NormBackward, RowPlan>& params)
      : job_(params.job), plan_(params.plan), tensors_(params.tensors) {}

  NORMA_DEVICE void write_dx(unsigned block) const {
    ThreadGroup threads(plan_.tiling.threads_per_row, plan_.in_registers.by_threads, shared_memory());
    const int row = block * plan_.tiling.rows_per_block + threads.index(), first = threads.rank() * V;
    const int left = row < plan_.tiling.rows ? int(plan_.tiling.width) - first : 0;
    const auto each_pack = [&](auto body) {
      each_element<kPacks>([&](int pack) {
        if (pack * plan_.tiling.pack_stride < left) body(pack, pack * plan_.tiling.pack_stride);
      });
    };
    const In *x = input(kStagedX, row) + first, *dy = input(kStagedDy, row) + first;
    const In* dsum = input(kStagedDsum, row) + first;
    In* const dx = keep_in_register(tensors_.outputs[0].template strided_row<In>(row) + first);
    const int set = row - plan_.in_registers.by_sets.quotient_of(row) * plan_.in_registers.sets;
    each_pack([&](int /*pack*/, int at) { prefetch_line_to_l2(x + at); });
    wait_for_earlier_kernels();

    Loaded loaded[kPacks];
    Raw<In, V> dsums[kPacks] = {};
    Pack<Acc, PerElement ? V : 1> weights[kPacks], unused;
    RawStats<Acc, Config::kCentred> saved;
    if (left > 0) saved.load(job_.stats, row, job_);
    each_pack([&](int pack, int at) {
      loaded[pack] = {load_raw<In, V>(x + at), load_raw<In, V>(dy + at)};
      if (tensors_.inputs[kStagedDsum]) dsums[pack] = load_raw<In, V>(dsum + at);
    });
    with_parameter_type<In>(job_, [&](auto type) {
      RawParameters<decltype(type), PerElement ? V : 1> raw[kPacks];
      each_pack([&](int pack, int at) {
        raw[pack].start_at(job_, set * job_.channels + plan_.in_registers.by_channel.quotient_of(first + at));
        raw[pack].template load<false>(job_);
      });
      each_pack([&](int pack, int /*at*/) { raw[pack].widen_into(weights[pack], unused); });
    });

    const StatsOf<Config> stats = saved.get(job_);
    Values x_hats[kPacks], gs[kPacks];
    GradSums<Acc> sums{0, 0};
    each_pack([&](int pack, int /*at*/) {
      const auto [x_hat, grad] = inputs_of(loaded[pack], stats);
      x_hats[pack] = x_hat;
      each_element<V>([&](int e) {
        gs[pack][e] = rounded_product(grad[e], weights[pack][PerElement ? e : 0] + Acc(job_.weight_offset));
        sums = {sums.g + gs[pack][e], fma(gs[pack][e], x_hats[pack][e], sums.g_x_hat)};
      });
    });
    const DxTerms<Acc> terms = stats.dx_terms(sum_over<Config>(threads, sums), job_);
    each_pack([&](int pack, int at) {
      Values grad = widen<Acc, In, V>(dsums[pack]);
      each_element<V>([&](int e) { grad[e] += input_grad_of<Config>(gs[pack][e], x_hats[pack][e], terms, stats); });
      store_pack(dx + at, grad);
    });
  }

  /// A block has a few packs of columns, and its threads share the rows.
  NORMA_DEVICE void sum_columns(unsigned block) const {
    const int across = plan_.parameters.sums.x, shift = __ffs(across) - 1;
    const int first = block * across * V, column = first + (threadIdx.x & (across - 1)) * V;
    Pack<Acc, Config::kCentred ? 2 * V : V> sums = {};
    each_term(
        threadIdx.x >> shift, blockDim.x >> shift, column < plan_.tiling.width ? plan_.tiling.rows : 0,
        [&](int row) {
          return int2{row, column};
        },
        [&](int e, Acc x_hat, Acc dy) {
          sums[e] = fma(dy, x_hat, sums[e]);
          if constexpr (Config::kCentred) sums[V + e] += dy;
        });
    sum_down(sums, across, [&](int pack, int index, Acc total) {
      const Array grad = index < V ? job_.dweight : job_.dbias;
      if (grad && first + pack * V < plan_.tiling.width) grad.store_float(first + pack * V + index % V, total);
    });
  }

  /// A thread group has a channel, and its threads share the packs of all samples.
  NORMA_DEVICE void sum_channels(unsigned block) const {
    const ParameterSums& plan = plan_.parameters.sums;
    ThreadGroup threads(plan.x, shared_memory());
    const int parameter = block * plan.y + threads.index(), channels = job_.channels, positions = job_.positions;
    const int group = parameter / channels, first = parameter % channels * positions;
    const auto place_of = [&](int term) {
      const int sample = plan_.in_registers.by_channel.quotient_of(term * V);
      return int2{sample * int(job_.groups) + group, first + term * V - sample * positions};
    };
    GradSums<Acc> sums{0, 0};
    each_term(threads.rank(), threads.size(), parameter < plan.count ? plan.rows : 0, place_of,
              [&](int /*e*/, Acc x_hat, Acc dy) {
                sums = {sums.g + dy, fma(dy, x_hat, sums.g_x_hat)};
              });
    sums = threads.sum(sums);
    if (threads.rank() != 0 || parameter >= plan.count) return;
    if (job_.dweight) job_.dweight.store_float(parameter, sums.g_x_hat);
    if (job_.dbias) job_.dbias.store_float(parameter, sums.g);
  }

 private:
  struct Loaded {
    Raw<In, V> x, dy;
  };

  NORMA_DEVICE const In* input(int which, int row) const {
    return keep_in_register(tensors_.inputs[which].template strided_row<In>(row));
  }
  NORMA_DEVICE GradInputs<Acc, V> inputs_of(const Loaded& loaded, const StatsOf<Config>& stats) const {
    return grad_inputs_of<Config>(widen<Acc, In, V>(loaded.x), widen<Acc, In, V>(loaded.dy),
                                  RowCoefficients<Config, V>{stats}, 0, job_);
  }

  /// Calls add(e, x̂, dy) for the elements of every `stride`-th pack, whose row and column place_of(index) gives.
  template <class PlaceOf, class Add>
  NORMA_DEVICE void each_term(int first, int stride, int count, PlaceOf place_of, Add add) const {
    wait_for_earlier_kernels();
#pragma unroll 1
    for (; first < count; first += kPacks * stride) {
      Loaded loaded[kPacks];
      RawStats<Acc, Config::kCentred> saved[kPacks];
      each_element<kPacks>([&](int i) {
        if (first + i * stride >= count) return;
        const auto [row, column] = place_of(first + i * stride);
        loaded[i] = {load_raw<In, V>(input(kStagedX, row) + column), load_raw<In, V>(input(kStagedDy, row) + column)};
        saved[i].load(job_.stats, row, job_);
      });
      each_element<kPacks>([&](int i) {
        if (first + i * stride >= count) return;
        const GradInputs<Acc, V> inputs = inputs_of(loaded[i], saved[i].get(job_));
        each_element<V>([&](int e) { add(e, inputs.x_hat[e], inputs.dy[e]); });
      });
    }
  }

  const NormBackward& job_;
  const RowPlan& plan_;
  const RowTensors& tensors_;
};

/// The blocks of the parameters take longer, so they come first.
template <class Config, bool PerElement>
__global__ void __launch_bounds__(kMaxThreads, 1)
    small_backward(const __grid_constant__ NormParams<NormBackward, RowPlan> params) {
  const SmallBackward<Config, PerElement> backward(params);
  const auto for_parameters = static_cast<unsigned>(params.plan.parameters.sums.blocks);
  if (blockIdx.x >= for_parameters && params.tensors.outputs[0]) {
    backward.write_dx(blockIdx.x - for_parameters);
  } else if (blockIdx.x < for_parameters && (params.job.dweight || params.job.dbias)) {
    PerElement ? backward.sum_columns(blockIdx.x) : backward.sum_channels(blockIdx.x);
  } else {
    wait_for_earlier_kernels();
  }
}

}  // namespace norma::gpu
