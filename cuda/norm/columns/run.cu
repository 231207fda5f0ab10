// Runs a plan for columns: its scratch memory and its launches.
#include "core/backend/modulation.hpp"
#include "cuda/norm/columns/run.cuh"
#include "cuda/norm/prepare.cuh"
#include "cuda/norm/run.cuh"

namespace norma::gpu {
namespace {

/// From the gradients of each sample's weight and bias to those of the job. The threads of a group share a channel.
template <class Acc>
__global__ void modulation_grads(const __grid_constant__ NormBackward job, const Acc* dweights, const Acc* dbiases,
                                 int threads_per_channel) {
  wait_for_earlier_kernels();
  ThreadGroup threads(threads_per_channel, shared_memory());
  each_task(threads, job.all_channels(), [&](int64_t channel, bool active) {
    GradSums<double> total{0, 0};
    for (int64_t sample = threads.rank(); sample < job.samples && active; sample += threads.size()) {
      const int64_t index = sample * job.all_channels() + channel;
      total = add_fields(total, split_modulated_grads<Acc>(job, sample, channel, {dbiases[index], dweights[index]}));
    }
    total = threads.sum(total);
    if (!active || threads.rank() != 0) return;
    if (job.dweight) job.dweight.store_float(channel, total.g_x_hat);
    if (job.dbias) job.dbias.store_float(channel, total.g);
  });
}

template <class Job>
void launch_main(Queue& queue, const ColumnParams<Job>& params) {
  const auto kernel = with_float_type(params.job.x_dtype,
                                      [&]<class In>(In /*type*/) { return ColumnKernels<In, Job>::find(params.job); });
  launch(queue, kernel, main_grid(params.plan), params);
}

template <class Acc, class Job>
void run_plan(Queue& queue, const Job& job) {
  auto params = params_for<ColumnParams<Job>>(queue, job, plan_columns(problem_of(queue, job)));
  const ColumnPlan& plan = params.plan;
  if constexpr (kIsBackward<Job>) {
    params.dweight = partial_grad_of<Acc>(queue, plan.parameters, job.dweight);
    params.dbias = partial_grad_of<Acc>(queue, plan.parameters, job.dbias);
  }
  const bool is_prepared = run_preparation(queue, prepare_exchange<Acc>(queue, params));
  if (plan.strategy == Strategy::two_pass) run_first_pass<Acc>(queue, params, [&] { launch_main(queue, params); });
  // Only cp.async passes by the L1 cache, which may be out of date until the kernel has waited.
  params.inputs_ready = (is_prepared || plan.strategy == Strategy::two_pass) && plan.async_copies;
  launch_main(queue, params);
  if constexpr (kIsBackward<Job>)
    sum_partial_grads<Acc>(queue, plan.parameters, {params.dweight, params.dbias}, {job.dweight, job.dbias});
}

}  // namespace

void run_columns(Queue& queue, const NormForward& job) {
  with_wide_float_type(job.x_dtype, [&](auto type) { run_plan<decltype(type)>(queue, job); });
}

void run_columns(Queue& queue, const NormBackward& job) {
  with_wide_float_type(job.x_dtype, [&](auto type) {
    using Acc = decltype(type);
    if (!job.is_modulated() || !(job.dweight || job.dbias || job.dsample_scale || job.dsample_shift))
      return run_plan<Acc>(queue, job);
    NormBackward each = job;
    each.dweight = {queue.scratch<Acc>(job.samples * job.all_channels()), dtype_of<Acc>()};
    each.dbias = {queue.scratch<Acc>(job.samples * job.all_channels()), dtype_of<Acc>()};
    run_plan<Acc>(queue, each);
    const int threads = threads_for(job.samples, kDefaultThreads);
    launch(queue, modulation_grads<Acc>, starting_early(grid_of_thread_groups(job.all_channels(), threads)), job,
           each.dweight.as<Acc>(), each.dbias.as<Acc>(), threads);
  });
}

}  // namespace norma::gpu
