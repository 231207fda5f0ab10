// Copies from global to shared memory that run in the background. A thread waits only for its own.
#pragma once

#include "cuda/primitives/pack.cuh"

namespace norma::gpu {

/// Without `async`, or before sm_80, the copy goes through registers and is done on return.
template <class T, int V>
NORMA_DEVICE void start_copy(void* shared, const T* global, bool async) {
#if __CUDA_ARCH__ >= 800
  constexpr int kBytes = sizeof(T) * V;
  if constexpr (kBytes >= 4) {
    if (async) {
      const unsigned address = shared_address(shared);
      if constexpr (kBytes == kPackBytes) {
        // L2 fetches the 256 bytes around, which a narrow tile's neighbours are about to ask for.
        asm volatile("cp.async.cg.shared.global.L2::256B [%0], [%1], 16;" ::"r"(address), "l"(global) : "memory");
      } else {
        asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(address), "l"(global), "n"(kBytes) : "memory");
      }
      return;
    }
  }
#endif
  *static_cast<Raw<T, V>*>(shared) = load_raw<T, V>(global);
}

NORMA_DEVICE void prefetch_to_l1(const void* global) { asm volatile("prefetch.global.L1 [%0];" ::"l"(global)); }
NORMA_DEVICE void prefetch_line_to_l2(const void* global) { asm volatile("prefetch.global.L2 [%0];" ::"l"(global)); }

/// Reads from L2, as a background copy of 16 bytes does.
template <class T>
NORMA_DEVICE T load_past_l1(const T* global) {
  if constexpr (std::is_class_v<T>) {
    return {__ldcg(&global->bits)};
  } else {
    return __ldcg(global);
  }
}

/// Closes a batch of copies.
NORMA_DEVICE void commit_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

/// Waits for all of this thread's batches.
NORMA_DEVICE void wait_for_all_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group 0;" ::: "memory");
#endif
}

}  // namespace norma::gpu
