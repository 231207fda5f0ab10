#include "cuda/norm/columns/run.cuh"
#include "cuda/norm/run.cuh"

namespace norma::gpu {
namespace {

template <class Job>
void run_plan(Queue& queue, const Job& job) {
  with_float_type(job.x_dtype, [&](auto type) {
    using In = decltype(type);
    NormRun<In, Job, ColumnPlan>(queue, job, plan_columns(problem_of(queue, job)), ColumnKernels<In, Job>::find).run();
  });
}

}  // namespace

void run_columns(Queue& queue, const NormForward& job) { run_plan(queue, job); }
void run_columns(Queue& queue, const NormBackward& job) { run_plan(queue, job); }

}  // namespace norma::gpu
