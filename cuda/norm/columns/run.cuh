// Where the norms whose groups are columns start.
#pragma once

#include "cuda/norm/params.cuh"
#include "cuda/norm/plan/column_plan.hpp"

namespace norma::gpu {

class Queue;

void run_columns(Queue& queue, const NormForward& job);
void run_columns(Queue& queue, const NormBackward& job);

template <class Job>
inline constexpr bool kIsBackward = std::is_same_v<Job, NormBackward>;

/// The sums of one group's part of a slice.
template <class Job, class Acc>
using ColumnPartial = std::conditional_t<kIsBackward<Job>, GradSums<Acc>, Moments<Acc>>;

/// The one argument of a column kernel.
template <class Job>
struct ColumnParams : NormParams<Job, ColumnPlan> {
  int64_t exchange_words = 0;  // of `partials`, which a ring empties before it uses them
};

template <class Config>
NORMA_DEVICE bool has_weight_per_group(const ColumnPlan& plan) {
  return !Config::kCentred || (!Config::kPerPosition && plan.parameters.per_group);
}

template <class Job>
using ColumnKernel = void (*)(ColumnParams<Job>);

/// Finds the kernel for a plan. Each dtype's kernels are compiled in a file of their own.
template <class In, class Job>
struct ColumnKernels {
  static ColumnKernel<Job> find(const Job& job, const ColumnPlan& plan);
};

}  // namespace norma::gpu
