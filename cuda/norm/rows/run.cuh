// The entries to the row kernels.
#pragma once

#include "core/backend/norm_job.hpp"
#include "cuda/norm/plan/plan.hpp"
#include "cuda/norm/rows/tensors.cuh"
#include "cuda/runtime/context.hpp"

namespace norma::gpu {

/// What a row kernel needs beside its NormForward or NormBackward.
struct RowExtras {
  Pass pass;
  RowTensors tensors;
};

/// False, with nothing done, if no kernel has the job's steps.
bool run_rows(Queue& queue, const NormJob& job);
template <class Job>
void run_rows(Queue& queue, const Job& job, const RowExtras& extras);

}  // namespace norma::gpu
