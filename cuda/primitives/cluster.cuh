// Thread block clusters, from sm_90 on: blocks that run at the same time and can read one another's shared memory.
#pragma once

#include "cuda/primitives/launch.cuh"

namespace norma::gpu {

/// The blocks that a cluster may have on every GPU with clusters, and on some of them.
inline constexpr int kPortableCluster = 8, kLargestCluster = 16;

inline bool has_clusters(const DeviceProperties& device) { return device.code_version >= 90; }

/// Lets the kernel have clusters above the portable size, and returns whether the stream's SMs can hold this grid's.
template <class... Parameters>
bool allow_large_cluster(const Queue& queue, void (*kernel)(Parameters...), const Grid& grid) {
  cudaLaunchAttribute attribute = cluster_attribute(grid.cluster);
  const cudaLaunchConfig_t config{dim3(grid.cluster), grid.threads, static_cast<std::size_t>(grid.shared_bytes),
                                  queue.stream(),     &attribute,   1};
  queue.allow_shared_memory(reinterpret_cast<const void*>(kernel));
  int clusters = 0;
  if (cudaFuncSetAttribute(kernel, cudaFuncAttributeNonPortableClusterSizeAllowed, 1) != cudaSuccess ||
      cudaOccupancyMaxActiveClusters(&clusters, kernel, &config) != cudaSuccess) {
    cudaGetLastError();  // a refusal is an answer, and no error for a later call to find
  }
  return clusters > 0;
}

/// The two halves of a barrier for all threads of the cluster.
NORMA_DEVICE void arrive_in_cluster() {
#if __CUDA_ARCH__ >= 900
  __cluster_barrier_arrive();
#endif
}
/// The first half alone, for a block that has nothing to publish but that it has started.
NORMA_DEVICE void announce_to_cluster() {
#if __CUDA_ARCH__ >= 900
  __cluster_barrier_arrive_relaxed();
#endif
}
NORMA_DEVICE void wait_for_cluster() {
#if __CUDA_ARCH__ >= 900
  __cluster_barrier_wait();
#endif
}

/// The same place in the shared memory of the cluster's block number `rank`, which must not end while it is used.
template <class T>
NORMA_DEVICE T* in_block_of_cluster(T* shared, [[maybe_unused]] int rank) {
#if __CUDA_ARCH__ >= 900
  shared = static_cast<T*>(__cluster_map_shared_rank(shared, rank));
#endif
  return shared;
}

}  // namespace norma::gpu
