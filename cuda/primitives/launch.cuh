// How the host starts a kernel.
#pragma once

#include <algorithm>
#include <bit>

#include "cuda/primitives/device.cuh"
#include "cuda/runtime/jobs.hpp"

namespace norma::gpu {

inline constexpr int kDefaultThreads = 256;
inline constexpr int64_t kMaxBlocks = 1 << 30;
/// A kernel has to ask for more dynamic shared memory than this.
inline constexpr int kDefaultSharedLimit = 48 << 10;

struct Grid {
  int64_t blocks;  // kernels loop over their work, so more than kMaxBlocks is fine
  dim3 threads = kDefaultThreads;
  int shared_bytes = 0;
  int cluster = 1;           // blocks; see cluster.cuh
  bool cooperative = false;  // all blocks start at once, so that they can wait for one another
};

/// One thread for each of `count` things.
inline Grid grid_for(int64_t count) { return {ceil_div(count, kDefaultThreads)}; }

/// The smallest power of two, up to `limit`, that gives a thread to each of `count` things.
inline int threads_for(int64_t count, int limit) {
  return static_cast<int>(std::bit_ceil(static_cast<std::uint64_t>(std::clamp<int64_t>(count, 1, limit))));
}

/// A grid with one ThreadGroup of `size` threads for each of `count` things; see each_task.
inline Grid grid_of_thread_groups(int64_t count, int size) {
  const int threads = size > kWarpSize ? size : 4 * kWarpSize;
  return {ceil_div(count, threads / size), dim3(threads), kThreadGroupSharedBytes};
}

inline cudaLaunchAttribute cluster_attribute(int blocks) {
  cudaLaunchAttribute attribute{};
  attribute.id = cudaLaunchAttributeClusterDimension;
  attribute.val.clusterDim = {static_cast<unsigned>(blocks), 1, 1};
  return attribute;
}

/// From sm_90 on, a kernel that is not cooperative starts while the one before it still runs, which hides the launch
/// (programmatic dependent launch). So each must call wait_for_earlier_kernels() before it touches global memory.
template <class... Parameters>
void launch(const Queue& queue, void (*kernel)(Parameters...), const Grid& grid,
            const std::type_identity_t<Parameters>&... arguments) {
  if (queue.is_dry_run()) return;
  if (grid.shared_bytes > kDefaultSharedLimit) queue.allow_shared_memory(reinterpret_cast<const void*>(kernel));
  cudaLaunchAttribute attributes[2] = {cluster_attribute(grid.cluster)};
  cudaLaunchAttribute& attribute = attributes[grid.cluster > 1 ? 1 : 0] = {};
  if (grid.cooperative) {
    attribute.id = cudaLaunchAttributeCooperative;
    attribute.val.cooperative = 1;
  } else if (queue.properties().code_version >= 90) {
    attribute.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attribute.val.programmaticStreamSerializationAllowed = 1;
  }
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(static_cast<unsigned>(std::min<int64_t>(grid.blocks, kMaxBlocks)));
  config.blockDim = grid.threads;
  config.dynamicSmemBytes = grid.shared_bytes;
  config.stream = queue.stream();
  config.attrs = attributes;
  config.numAttrs = (grid.cluster > 1 ? 1 : 0) + (attribute.id == cudaLaunchAttributeIgnore ? 0 : 1);
  check(cudaLaunchKernelEx(&config, kernel, arguments...), "kernel launch");
}

}  // namespace norma::gpu
