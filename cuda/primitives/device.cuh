// What every kernel uses. It leaves out the host's runtime, which takes nvcc seconds to read.
#pragma once

#include "core/backend/scalar.hpp"
#include "cuda/runtime/device_properties.hpp"

#define NORMA_DEVICE __device__ __forceinline__

namespace norma::gpu {

using namespace backend;

/// The mask of a shuffle or a vote in which all lanes take part.
inline constexpr unsigned kWholeWarp = 0xffffffffU;

/// Waits until the kernels before this one have ended and their results can be read.
NORMA_DEVICE void wait_for_earlier_results() {
#if __CUDA_ARCH__ >= 900
  cudaGridDependencySynchronize();
#endif
}

/// The next kernel may start once all blocks have called this or have ended.
NORMA_DEVICE void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  cudaTriggerProgrammaticLaunchCompletion();
#endif
}

/// Each kernel calls this, or its first half, before it touches global memory.
NORMA_DEVICE void wait_for_earlier_kernels() {
  wait_for_earlier_results();
  let_next_kernel_start();
}

NORMA_DEVICE int64_t global_thread() { return int64_t{blockIdx.x} * blockDim.x + threadIdx.x; }
NORMA_DEVICE int64_t global_threads() { return int64_t{gridDim.x} * blockDim.x; }

/// The block's dynamic shared memory, aligned to a pack.
NORMA_DEVICE char* shared_memory() {
  extern __shared__ uint4 dynamic_shared[];
  return reinterpret_cast<char*>(dynamic_shared);
}

/// threadIdx.x, read anew, so that what follows from it is not computed before a loop and then kept in registers.
NORMA_DEVICE int fresh_thread_index() {
  int index = 0;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
  return index;
}

/// A pointer into shared memory, as PTX takes it.
NORMA_DEVICE unsigned shared_address(const void* shared) {
  return static_cast<unsigned>(__cvta_generic_to_shared(shared));
}

}  // namespace norma::gpu
