// The entries to the row kernels.
#pragma once

#include "cuda/norm/plan/plan.hpp"
#include "cuda/norm/rows/tensors.cuh"
#include "cuda/runtime/context.hpp"

namespace norma::gpu {

/// What a job may have beyond the plain norm of contiguous rows.
struct RowExtras {
  Pass pass;
  RowTensors tensors;
  Array dbranch_scale = {};
};

void run_rows(Queue& queue, const NormForward& job);
void run_rows(Queue& queue, const NormBackward& job);
void run_rows(Queue& queue, const NormForward& job, const RowExtras& extras);
void run_rows(Queue& queue, const NormBackward& job, const RowExtras& extras);

}  // namespace norma::gpu
