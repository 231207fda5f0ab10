#pragma once

#include <cstddef>
#include <norma/device.hpp>

#ifdef NORMA_HAS_CUDA
#include <cuda_runtime_api.h>
#endif

namespace checks {

inline bool gpu_has_memory([[maybe_unused]] std::size_t gibibytes) {
#ifdef NORMA_HAS_CUDA
  cudaDeviceProp properties{};
  return norma::gpu::device_count() > 0 && cudaGetDeviceProperties(&properties, 0) == cudaSuccess &&
         properties.totalGlobalMem >= gibibytes << 30;
#else
  return false;
#endif
}

}  // namespace checks
