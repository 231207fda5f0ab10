// The jobs that are compiled only once. backend.cpp declares those that are compiled for each instruction set.
#pragma once

#include "core/backend/backend.hpp"
#include "core/cpu/scratch.hpp"

namespace norma::cpu {

void gemm(const Gemm& job);
bool convolve(const Convolution& job);
void scan(const Scan& job);
void sort(const Sort& job);

/// The bytes for a parallel_for over a batch. Where that has enough for each thread, they take whole products.
inline int64_t shared_bytes(const Gemm& job) {
  return shares_evenly(job.batch) ? job.batch * (job.m * job.k + job.k * job.n + job.m * job.n) * 8 : 0;
}

}  // namespace norma::cpu
