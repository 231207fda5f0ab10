// Adds up the gradients of the parameters, in a fixed order: from the main kernel's partial ones, or from x and dy.
#pragma once

#include "cuda/norm/formulas.cuh"
#include "cuda/norm/parameters.cuh"

namespace norma::gpu {

/// One block's share. terms_at(index) gives a function of the row, which gives the term of {dbias, dweight}.
template <class A, class TermsAt>
NORMA_DEVICE void sum_parameter_grads(const GradientSums& plan, unsigned block, Array dweight, Array dbias,
                                      TermsAt terms_at) {
  constexpr int kBatch = GradientSums::kInFlight;
  const int x = threadIdx.x & (plan.x - 1);
  const int y = threadIdx.x >> (__ffs(plan.x) - 1) & (plan.y - 1);
  const int z = threadIdx.x >> (__ffs(plan.x * plan.y) - 1);
  const int64_t first_parameter = int64_t{block} * plan.y;
  Pair<double> total{0, 0};
#pragma unroll 1
  for (int64_t k = x; k < plan.run && z < plan.z && first_parameter + y < plan.count; k += plan.x) {
    const auto term = terms_at((first_parameter + y) * plan.run + k);
#pragma unroll 1
    for (int64_t first = z; first < plan.rows; first += kBatch * plan.z) {
      const auto left = static_cast<int>(min(plan.rows - first, int64_t{kBatch * plan.z}));
      const auto batch = make_pack<kBatch>([&](int i) { return term(first + (i * plan.z < left ? i * plan.z : 0)); });
      Pair<A> sum{0, 0};
      each_element<kBatch>([&](int i) {
        if (i * plan.z < left) sum = {sum.first + batch[i].first, sum.second + batch[i].second};
      });
      total = {total.first + sum.first, total.second + sum.second};
    }
  }

  // Now each parameter gets a team of neighbouring threads, which adds up what x and z held of it.
  auto* totals = reinterpret_cast<Pair<double>*>(shared_memory());
  const int sharers = plan.x * plan.z;
  if (z < plan.z) totals[y * (sharers + 1) + z * plan.x + x] = total;
  __syncthreads();
  ThreadGroup team(min(sharers, 32));
  const bool present = team.index() < plan.y && first_parameter + team.index() < plan.count;
  total = sum_pairs<double>(totals + team.index() * (sharers + 1), present ? sharers : 0, team);
  if (!present || team.rank() != 0) return;
  if (dweight) dweight.store_float(first_parameter + team.index(), total.second);
  if (dbias) dbias.store_float(first_parameter + team.index(), total.first);
}

/// The small kernel that ends most backward passes.
template <class A>
__global__ void __launch_bounds__(kMaxThreads)
    sum_partials(const __grid_constant__ GradientSums plan, const A* dweights, const A* dbiases, Array dweight,
                 Array dbias) {
  wait_for_earlier_kernels();
  sum_parameter_grads<A>(plan, blockIdx.x, dweight, dbias, [&](int64_t index) {
    return [&, index](int64_t row) {
      const int64_t at = row * (plan.count * plan.run) + index;
      return Pair<A>{dbias ? dbiases[at] : 0, dweight ? dweights[at] : 0};
    };
  });
}

/// For blocks that go along with those of a backward pass of plain rows, and read its x and dy once more.
template <class K>
NORMA_DEVICE void sum_columns(const GradientSums& plan, unsigned block, const NormBackward& job) {
  using A = typename K::A;
  wait_for_earlier_kernels();
  sum_parameter_grads<A>(plan, block, job.dweight, job.dbias, [&](int64_t column) {
    const Pair<A> parameters = K::kFromOutput ? parameters_at<typename K::X, K::kCentred>(job, column) : Pair<A>{1, 0};
    return [&, column, parameters](int64_t row) {
      const A x = convert<A>(static_cast<const typename K::Saved*>(job.x)[row * plan.count + column]);
      const A dy = convert<A>(static_cast<const typename K::Y*>(job.dy)[row * plan.count + column]);
      const RowCoefficients<K, 1> coefficients{
          StatsOf<K>::load(job.stats, row, job), {}, {parameters.second}, {reciprocal(parameters.first)}};
      return Pair<A>{dy, dy * normalised<K>(Pack<A, 1>{x}, coefficients, 0, job)[0]};
    };
  });
}

}  // namespace norma::gpu
