// Where a norm starts on a GPU.
#include "cuda/norm/columns/run.cuh"
#include "cuda/norm/run.cuh"

namespace norma::gpu {
namespace {

template <class In, class Job>
NormKernel<Job, RowPlan> find_row_kernel(const Job& job, const RowPlan& plan) {
  if constexpr (std::is_same_v<In, float>) {
    if (job.y_dtype == DType::f16) return NormKernels<In, Job, F16>::find(job, plan);
    if (job.y_dtype == DType::bf16) return NormKernels<In, Job, BF16>::find(job, plan);
  }
  return NormKernels<In, Job>::find(job, plan);
}

template <class Job>
void run_norm(Queue& queue, const Job& job) {
  if (job.channels_last) return run_columns(queue, job);
  with_float_type(job.x_dtype, [&](auto type) {
    using In = decltype(type);
    NormRun<In, Job, RowPlan>(queue, job, plan_rows(problem_of(queue, job)), find_row_kernel<In, Job>).run();
  });
}

}  // namespace

Tuning& tuning() {
  thread_local Tuning overrides;
  return overrides;
}

void norm_forward(Queue& queue, const NormForward& job) { run_norm(queue, job); }
void norm_backward(Queue& queue, const NormBackward& job) { run_norm(queue, job); }

}  // namespace norma::gpu
