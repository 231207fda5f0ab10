#pragma once

#include <algorithm>

#include "cuda/runtime/jobs.hpp"

#define NORMA_DEVICE __device__ __forceinline__

namespace norma::gpu {

// From sm_90 on, a kernel is started while the one before it still runs, which hides the start.

NORMA_DEVICE void wait_for_earlier_results() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

NORMA_DEVICE void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

/// Every kernel calls this, or its first half, before it touches memory.
NORMA_DEVICE void wait_for_earlier_kernels() {
  wait_for_earlier_results();
  let_next_kernel_start();
}

NORMA_DEVICE int64_t global_thread() { return int64_t{blockIdx.x} * blockDim.x + threadIdx.x; }
NORMA_DEVICE int64_t global_threads() { return int64_t{gridDim.x} * blockDim.x; }

struct Grid {
  int64_t blocks;  // kernels loop over their work, so more than a grid can hold is fine
  dim3 threads = 256;
  int shared_bytes = 0;
  bool cooperative = false;  // its blocks wait for one another, so all must be resident at once
};

/// One thread for each of `count` things.
inline Grid grid_for(int64_t count) { return {ceil_div(count, 256)}; }

template <class... Parameters>
void launch(const Queue& queue, void (*kernel)(Parameters...), const Grid& grid,
            const std::type_identity_t<Parameters>&... arguments) {
  if (queue.is_dry_run()) return;
  if (grid.shared_bytes > (48 << 10)) {
    check(
        cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, queue.properties().shared_per_block),
        "cudaFuncSetAttribute");
  }
  cudaLaunchAttribute attribute{};
  if (grid.cooperative) {
    attribute.id = cudaLaunchAttributeCooperative;
    attribute.val.cooperative = 1;
  } else if (queue.properties().code_version >= 90) {
    attribute.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attribute.val.programmaticStreamSerializationAllowed = 1;
  }
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(static_cast<unsigned>(std::min<int64_t>(grid.blocks, 1 << 30)));
  config.blockDim = grid.threads;
  config.dynamicSmemBytes = grid.shared_bytes;
  config.stream = queue.stream();
  config.attrs = &attribute;
  config.numAttrs = attribute.id == cudaLaunchAttributeIgnore ? 0 : 1;
  check(cudaLaunchKernelEx(&config, kernel, arguments...), "kernel launch");
}

}  // namespace norma::gpu
