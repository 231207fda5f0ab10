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
ColumnParams<Job> plan_for(Queue& queue, const Job& job) {
  const Pass pass{
      .backward = kIsBackward<Job>, .has_parameters = job.weight || job.bias, .input_count = kIsBackward<Job> ? 2 : 1};
  return params_for<ColumnParams<Job>>(queue, job, plan_columns(problem_of(queue, job, pass)));
}

template <class Acc, class Job>
void run_sweeps(Queue& queue, ColumnParams<Job> params) {
  const auto kernel = with_float_type(params.job.x_dtype,
                                      [&]<class In>(In /*type*/) { return ColumnKernels<In, Job>::find(params.job); });
  const auto launch_main = [&] { launch(queue, kernel, main_grid(params.plan), params); };
  const bool is_prepared = run_preparation(queue, prepare_exchange<Acc>(queue, params));
  if (params.plan.strategy == Strategy::two_pass) run_first_pass<Acc>(queue, params, launch_main);
  params.inputs_ready = is_prepared || params.phase == Phase::apply;
  if (params.inputs_ready) params.plan.early_blocks = 0;
  launch_main();
}

template <class Acc>
void run_backward(Queue& queue, const NormBackward& job) {
  auto params = plan_for(queue, job);
  const ParameterPlan& parameters = params.plan.parameters;
  params.dweight = partial_grad_of<Acc>(queue, parameters, job.dweight);
  params.dbias = partial_grad_of<Acc>(queue, parameters, job.dbias);
  run_sweeps<Acc>(queue, params);
  sum_partial_grads<Acc>(queue, parameters, {params.dweight, params.dbias}, {job.dweight, job.dbias},
                         params.plan.strategy == Strategy::two_pass);
}

}  // namespace

void run_columns(Queue& queue, const NormForward& job, const MomentTargets& moments) {
  auto params = plan_for(queue, job);
  params.moments = moments;
  with_wide_float_type(job.x_dtype, [&]<class Acc>(Acc /*type*/) { run_sweeps<Acc>(queue, params); });
}

void run_columns(Queue& queue, const NormBackward& job) {
  with_wide_float_type(job.x_dtype, [&]<class Acc>(Acc /*type*/) {
    if (!job.is_modulated() || !(job.dweight || job.dbias || job.dsample_scale || job.dsample_shift))
      return run_backward<Acc>(queue, job);
    NormBackward each = job;
    each.dweight = {queue.scratch<Acc>(job.samples * job.all_channels()), dtype_of<Acc>()};
    each.dbias = {queue.scratch<Acc>(job.samples * job.all_channels()), dtype_of<Acc>()};
    run_backward<Acc>(queue, each);
    const int threads = threads_for(job.samples, kDefaultThreads);
    launch(queue, modulation_grads<Acc>, grid_of_thread_groups(job.all_channels(), threads), job,
           each.dweight.as<Acc>(), each.dbias.as<Acc>(), threads);
  });
}

}  // namespace norma::gpu
