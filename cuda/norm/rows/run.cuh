// The entries to the row kernels.
#pragma once

#include "core/backend/norm_job.hpp"
#include "cuda/norm/plan/plan.hpp"
#include "cuda/norm/rows/tensors.cuh"
#include "cuda/runtime/context.hpp"

namespace norma::gpu {

/// False, with nothing done, if no kernel has the job's steps.
bool run_rows(Queue& queue, const NormJob& job);
template <class Job>
void run_rows(Queue& queue, const Job& job, Pass pass, const RowTensors& tensors);

}  // namespace norma::gpu
