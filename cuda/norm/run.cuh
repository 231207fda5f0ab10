// What the launches of rows and of columns share.
#pragma once

#include <norma/error.hpp>
#include <string>

#include "cuda/norm/exchange.cuh"
#include "cuda/norm/parameter_grads.cuh"
#include "cuda/primitives/launch.cuh"

namespace norma::gpu {

template <class Job, class Acc>
using PartialOf = std::conditional_t<kIsBackward<Job>, GradSums<Acc>, Moments<Acc>>;

/// Between two passes: each group's partials become its statistics, or its DxTerms.
template <class Acc, bool Centred, class Job>
__global__ void __launch_bounds__(kMaxThreads)
    merge_partials(const __grid_constant__ NormParams<Job, Plan> params, int threads_per_group) {
  wait_for_earlier_kernels();
  const Job& job = params.job;
  ThreadGroup threads(threads_per_group, shared_memory());
  each_task(threads, job.rows(), [&](int64_t row, bool active) {
    const auto* partials = static_cast<const PartialOf<Job, Acc>*>(params.partials) + row * params.plan.slices;
    auto whole = merge<Centred, double>(partials, params.plan.slices, threads, job);
    if (!active || threads.rank() != 0) return;
    if constexpr (!kIsBackward<Job>) {
      Stats<Acc, Centred>::of(whole, job).save(job.stats, row, job);
    } else {
      if (params.plan.parameters.per_group) {
        const Acc weight =
            job.weight ? job.weight.template load_float<Acc>(row % job.groups) + Acc(job.weight_offset) : 1;
        whole = store_partial_grads<Centred>(params, whole, weight, row, true);
      }
      static_cast<DxTerms<Acc>*>(params.dx_terms)[row] =
          Stats<Acc, Centred>::load(job.stats, row, job).dx_terms(whole, job);
    }
  });
}

/// The argument of the main kernel, before it has any scratch memory.
template <class Params, class Job, class AnyPlan>
Params params_for(Queue& queue, const Job& job, const AnyPlan& plan) {
  if (const int64_t blocks = plan.group_batches * plan.slices; blocks > kMaxBlocks) {
    throw Error("norm: got " + std::to_string(job.samples) + " samples, which take " + std::to_string(blocks) +
                " blocks on a GPU, but needs at most 2^30 blocks: split the batch");
  }
  Params params{};
  params.job = job;
  params.plan = plan;
  params.fault = queue.context().fault();
  if (!job.weight) params.job.weight_offset = 0;
  return params;
}

inline Grid main_grid(const Plan& plan, int64_t more_blocks = 0) {
  return {plan.blocks + more_blocks, dim3(plan.threads), plan.shared_bytes,
          plan.exchange.in_cluster ? static_cast<int>(plan.slices) : 1, plan.exchange.cooperative};
}

/// The first of two passes, which `launch_main` starts, and the merge after it. It leaves `params` set for the second.
template <class Acc, class Params, class LaunchMain>
void run_first_pass(Queue& queue, Params& params, LaunchMain launch_main) {
  using Job = decltype(params.job);
  const Job& job = params.job;
  params.partials = queue.scratch<PartialOf<Job, Acc>>(job.rows() * params.plan.slices);
  params.dx_terms = queue.scratch<DxTerms<Acc>>(kIsBackward<Job> ? job.rows() : 0);
  params.phase = Phase::reduce;
  launch_main();
  const int threads = threads_for(params.plan.slices, kMaxThreads);
  launch(queue, job.centred ? merge_partials<Acc, true, Job> : merge_partials<Acc, false, Job>,
         grid_of_thread_groups(job.rows(), threads),
         {.job = job,
          .plan = params.plan,
          .partials = params.partials,
          .dx_terms = params.dx_terms,
          .dweight = params.dweight,
          .dbias = params.dbias},
         threads);
  params.phase = Phase::apply;
}

/// A gradient with one partial for each parameter is written in place.
inline bool has_partial_grads(const ParameterPlan& plan) {
  return !plan.sums_by_column && plan.sums.rows * plan.sums.inner > 1;
}

/// Where the main kernel writes its share of a parameter's gradient.
template <class Acc>
Array partial_grad_of(Queue& queue, const ParameterPlan& plan, Array grad) {
  if (!grad || plan.sums_by_column) return {};
  if (!has_partial_grads(plan)) return grad;
  return {queue.scratch<Acc>(plan.sums.rows * plan.sums.count * plan.sums.inner), dtype_of<Acc>()};
}

template <class Acc>
void sum_partial_grads(Queue& queue, const ParameterPlan& plan, Affine<Array> partials, Affine<Array> grads,
                       bool beside = false) {
  if (!has_partial_grads(plan) || (!grads.weight && !grads.bias)) return;
  const ParameterSums& sums = plan.sums;
  if (!beside && sizeof(Acc) == 4 && sums.inner == 1 && sums.rows <= PartialRows::kMostRows &&
      sums.rows >= PartialRows::kDown && sums.count % 4 == 0 && sums.count < 1 << 20) {
    if (!grads.weight) std::swap(grads.weight, grads.bias), std::swap(partials.weight, partials.bias);
    const int packs = static_cast<int>(sums.count / 4), blocks = ceil_div(packs, PartialRows::kAcross);
    return launch(queue, sum_partial_rows,
                  {grads.bias ? 2 * blocks : blocks, dim3(PartialRows::kThreads), kThreadGroupSharedBytes},
                  {static_cast<int>(sums.rows),
                   packs,
                   blocks,
                   {partials.weight.as<float>(), partials.bias.as<float>()},
                   {grads.weight, grads.bias}});
  }
  launch(queue, sum_partials<Acc>, {sums.blocks, dim3(sums.x * sums.y * sums.z), sums.shared_bytes}, sums, partials,
         grads, beside);
}

inline Problem problem_of(Queue& queue, const Norm& norm, const Pass& pass) {
  Problem problem{norm, pass, queue.properties(), tuning()};
  problem.device.cooperative &= queue.allows_cooperative();
  return problem;
}

}  // namespace norma::gpu
