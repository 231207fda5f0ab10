// Where the norms whose groups are columns start.
#pragma once

#include "cuda/norm/params.cuh"
#include "cuda/norm/plan/column_plan.hpp"

namespace norma::gpu {

class Queue;

void run_columns(Queue& queue, const NormForward& job);
void run_columns(Queue& queue, const NormBackward& job);

template <class Job>
using ColumnParams = NormParams<Job, ColumnPlan>;

template <class Config>
NORMA_DEVICE bool has_weight_per_group(const ColumnPlan& plan) {
  return !Config::kCentred || (!Config::kPerPosition && plan.parameters.per_group);
}

/// Finds the kernel for a plan. Each dtype's kernels are compiled in a file of their own.
template <class In, class Job>
struct ColumnKernels {
  static NormKernel<Job, ColumnPlan> find(const Job& job);
};

}  // namespace norma::gpu
