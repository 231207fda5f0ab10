// Where the norms whose groups are columns start.
#pragma once

#include "core/backend/moments.hpp"
#include "cuda/norm/params.cuh"
#include "cuda/norm/plan/column_plan.hpp"

namespace norma::gpu {

class Queue;

void run_columns(Queue& queue, const NormForward& job, const MomentTargets& moments);
void run_columns(Queue& queue, const NormBackward& job);

template <class Job>
struct ColumnParams : NormParams<Job, ColumnPlan> {
  MomentTargets moments;  // of a forward pass
};

template <class Job>
using ColumnKernel = void (*)(ColumnParams<Job>);

/// Finds the kernel for a job. Each dtype's kernels are compiled in a file of their own.
template <class In, class Job>
struct ColumnKernels {
  static ColumnKernel<Job> find(const Job& job);
};

}  // namespace norma::gpu
