// Adds up the gradients of the parameters, in a fixed order: from the main kernel's partial ones, or from x and dy.
#pragma once

#include "cuda/norm/formulas.cuh"
#include "cuda/norm/parameters.cuh"
#include "cuda/norm/rows/tensors.cuh"

namespace norma::gpu {

/// Saves Σdy and Σdy·x̂ as partial gradients if this thread `writes`, and returns their share of Σg and Σg·x̂.
template <bool Centred, class Params, class Acc>
NORMA_DEVICE GradSums<Acc> store_partial_grads(const Params& params, GradSums<Acc> sums, Acc weight, int64_t partial,
                                               bool writes) {
  if (writes && params.dweight) params.dweight.store_float(partial, sums.g_x_hat);
  if (Centred && writes && params.dbias) params.dbias.store_float(partial, sums.g);
  return {rounded_product(sums.g, weight), sums.g_x_hat * weight};
}

/// One block's share. terms_at(index) gives a function of `first`, `i` and `present`. That gives the term of row
/// first + i·plan.z as GradSums, or zeros if there is no such row.
template <class Acc, class TermsAt>
NORMA_DEVICE void sum_parameter_grads(const ParameterSums& plan, unsigned block, Array dweight, Array dbias,
                                      TermsAt terms_at) {
  constexpr int kBatch = ParameterSums::kInFlight;
  const int x = threadIdx.x & (plan.x - 1);
  const int y = threadIdx.x >> (__ffs(plan.x) - 1) & (plan.y - 1);
  const int z = threadIdx.x >> (__ffs(plan.x * plan.y) - 1);
  const int64_t first_parameter = int64_t{block} * plan.y;
  GradSums<double> total{0, 0};
#pragma unroll 1
  for (int64_t k = x; k < plan.inner && z < plan.z && first_parameter + y < plan.count; k += plan.x) {
    const auto term = terms_at((first_parameter + y) * plan.inner + k);
#pragma unroll 1
    for (int64_t first = z; first < plan.rows; first += kBatch * plan.z) {
      const auto left = static_cast<int>(min(plan.rows - first, int64_t{kBatch * plan.z}));
      const auto batch = make_pack<kBatch>([&](int i) { return term(first, i, i * plan.z < left); });
      GradSums<Acc> sum{0, 0};
      each_element<kBatch>([&](int i) { sum = add_fields(sum, batch[i]); });
      total = add_fields(total, convert_fields<double>(sum));
    }
  }

  // Now each parameter gets some neighbouring lanes, which add up what x and z held of it.
  const int sharers = plan.x * plan.z;
  ThreadGroup threads(min(sharers, int{kWarpSize}));
  const bool present = threads.index() < plan.y && first_parameter + threads.index() < plan.count;
  if (sharers > 1) {
    auto* totals = reinterpret_cast<GradSums<double>*>(shared_memory());
    if (z < plan.z) totals[y * (sharers + 1) + z * plan.x + x] = total;
    __syncthreads();
    total = sum_strided<double>(totals + threads.index() * (sharers + 1), present ? sharers : 0, threads);
  }
  if (!present || threads.rank() != 0) return;
  if (dweight) dweight.store_float(first_parameter + threads.index(), total.g_x_hat);
  if (dbias) dbias.store_float(first_parameter + threads.index(), total.g);
}

/// The small kernel that ends most backward passes. It may add up those of a first pass `beside` the second one, which
/// has waited for them before it lets this kernel start. Only the kernels after this one then need it to wait.
template <class Acc>
__global__ void __launch_bounds__(kMaxThreads)
    sum_partials(const __grid_constant__ ParameterSums plan, Affine<Array> partials, Affine<Array> grads, bool beside) {
  beside ? let_next_kernel_start() : wait_for_earlier_kernels();
  sum_parameter_grads<Acc>(plan, blockIdx.x, grads.weight, grads.bias, [&](int64_t index) {
    return [&, index](int64_t first, int i, bool present) {
      const int64_t pitch = plan.count * plan.inner, at = first * pitch + index, step = plan.z * pitch;
      const auto term = [&](Array terms) {
        const Acc* address = keep_in_register(terms.as<Acc>() + at + i * step);  // else the load gets a branch
        return present & (terms.data != nullptr) ? __ldcg(address) : 0;
      };
      return GradSums<Acc>{term(partials.bias), term(partials.weight)};
    };
  });
  if (beside && blockIdx.x == 0) wait_for_earlier_results();
}

/// The block's threads lie in rows of `across`, a power of two. This adds up each column of them, and calls
/// store(column, index, total) in one thread for each total.
template <int Count, class Store>
NORMA_DEVICE void sum_down(Pack<float, Count> values, int across, Store store) {
  auto* const of_warps = reinterpret_cast<Pack<float, Count>*>(shared_memory());
#pragma unroll
  for (int distance = kWarpSize / 2; distance > 1; distance /= 2) {
    if (distance < across) break;
    each_element<Count>([&](int i) { values[i] += __shfl_xor_sync(kWholeWarp, values[i], distance); });
  }
  if (threadIdx.x % kWarpSize < across) of_warps[threadIdx.x / kWarpSize * across + threadIdx.x % kWarpSize] = values;
  __syncthreads();
#pragma unroll 1
  for (int at = threadIdx.x; at < across * Count; at += blockDim.x) {
    float total = 0;
#pragma unroll 4
    for (unsigned warp = 0; warp < blockDim.x / kWarpSize; ++warp)
      total += of_warps[warp * across + at / Count][at % Count];
    store(at / Count, at % Count, total);
  }
}

/// The partial gradients of one wave of persistent blocks, whose rows are whole packs.
struct PartialRows {
  static constexpr int kThreads = 128, kAcross = 4, kInFlight = 6;
  static constexpr int kDown = kThreads / kAcross, kMostRows = kDown * kInFlight;
  int rows, packs, blocks;  // for each gradient
  const float* partials[2];
  Array grads[2];
};

/// The call waits for this kernel, so all of its loads start at once. A block has a few packs of one gradient.
static __global__ void __launch_bounds__(PartialRows::kThreads)
    sum_partial_rows(const __grid_constant__ PartialRows job) {
  using Four = Pack<float, 4>;
  const int which = blockIdx.x >= job.blocks ? 1 : 0, first = (blockIdx.x - which * job.blocks) * PartialRows::kAcross;
  const int pack = first + threadIdx.x % PartialRows::kAcross, row = threadIdx.x / PartialRows::kAcross;
  const Four* const terms = reinterpret_cast<const Four*>(job.partials[which]) + row * job.packs + pack;
  wait_for_earlier_kernels();
  const auto loaded = make_pack<PartialRows::kInFlight>([&](int i) {
    const int further = i * PartialRows::kDown;
    return pack < job.packs && row + further < job.rows ? terms[further * job.packs] : Four{};
  });
  Four sum = {};
  each_element<PartialRows::kInFlight>([&](int i) { each_element<4>([&](int e) { sum[e] += loaded[i][e]; }); });
  sum_down(sum, PartialRows::kAcross, [&](int column, int index, float total) {
    if (first + column < job.packs) job.grads[which].store_float(4 * (first + column) + index, total);
  });
}

/// For blocks that go along with those of a backward pass of plain rows, and read its x and dy once more.
template <class Config>
NORMA_DEVICE void sum_columns(const ParameterSums& plan, unsigned block, const NormBackward& job,
                              const RowTensors& tensors) {
  using Acc = typename Config::Acc;
  wait_for_earlier_kernels();
  if (!job.dweight && !job.dbias) return;
  sum_parameter_grads<Acc>(plan, block, job.dweight, job.dbias, [&](int64_t column) {
    const Affine<Acc> parameters =
        Config::kFromOutput ? parameters_at<typename Config::In, Config::kCentred>(job, column) : Affine<Acc>{1, 0};
    return [&, column, parameters](int64_t first, int i, bool present) {
      const int64_t row = first + (present ? i * plan.z : 0);  // with no branch, all loads of a batch start together
      const Acc x = convert<Acc>(tensors.inputs[kStagedX].strided_row<typename Config::Saved>(row)[column]);
      const Acc dy = convert<Acc>(tensors.inputs[kStagedDy].strided_row<typename Config::Out>(row)[column]);
      const RowCoefficients<Config, 1> coefficients{
          StatsOf<Config>::load(job.stats, row, job), {}, {parameters.bias}, {reciprocal(parameters.weight)}};
      const Acc x_hat = normalised<Config>(Pack<Acc, 1>{x}, coefficients, 0, job)[0];
      return GradSums<Acc>{present ? dy : 0, present ? dy * x_hat : 0};
    };
  });
}

}  // namespace norma::gpu
