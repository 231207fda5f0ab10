// Where the norms whose groups are columns start.
#pragma once

#include "cuda/norm/params.cuh"
#include "cuda/norm/plan/column_plan.hpp"

namespace norma::gpu {

class Queue;

void run_columns(Queue& queue, const NormForward& job);
void run_columns(Queue& queue, const NormBackward& job);

/// Finds the kernel for a plan. Each dtype's kernels are compiled in a file of their own.
template <class In, class Job>
struct ColumnKernels {
  static NormKernel<Job, ColumnPlan> find(const Job& job, const ColumnPlan& plan);
};

}  // namespace norma::gpu
