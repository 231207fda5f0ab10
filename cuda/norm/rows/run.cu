#include "cuda/norm/rows/run.cuh"

#include "cuda/norm/run.cuh"

namespace norma::gpu {
namespace {

template <class In, class Job>
NormKernel<Job, RowPlan> find_kernel(const Job& job, const RowPlan& plan) {
  const auto with_result = [&]<class Out>(Out /*type*/) {
    return plan.persistent.enabled ? PersistentKernels<In, Job, Out>::find(job, plan) : RowKernels<In, Job, Out>::find(job, plan);
  };
  if constexpr (std::is_same_v<In, float>) {
    if (job.y_dtype == DType::f16) return with_result(F16{});
    if (job.y_dtype == DType::bf16) return with_result(BF16{});
  }
  return with_result(In{});
}

template <class Job>
void run_plan(Queue& queue, const Job& job, const RowExtras& extras) {
  Problem problem = problem_of(queue, job);
  problem.pass = extras.pass;
  const RowPlan plan = plan_rows(problem);
  with_float_type(job.x_dtype, [&]<class In>(In /*type*/) {
    NormRun<In, Job, RowPlan>(queue, job, plan, find_kernel<In, Job>).run(extras.tensors, extras.dbranch_scale);
  });
}

RowTensor contiguous(const void* data) { return {const_cast<void*>(data)}; }

}  // namespace

void run_rows(Queue& queue, const NormForward& job) {
  run_plan(queue, job, {Pass::of(job), {{contiguous(job.x), contiguous(job.residual)}, {contiguous(job.y), contiguous(job.sum)}}});
}
void run_rows(Queue& queue, const NormBackward& job) {
  run_plan(queue, job, {Pass::of(job), {{contiguous(job.x), contiguous(job.dy), contiguous(job.dsum)}, {contiguous(job.dx)}}});
}
void run_rows(Queue& queue, const NormForward& job, const RowExtras& extras) { run_plan(queue, job, extras); }
void run_rows(Queue& queue, const NormBackward& job, const RowExtras& extras) { run_plan(queue, job, extras); }

}  // namespace norma::gpu
