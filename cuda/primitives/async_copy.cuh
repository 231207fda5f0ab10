// Copies from global to shared memory that run in the background. A thread waits only for its own.
// This is PTX because CUDA's __pipeline functions take no hint for L2, and let the compiler move loads past a wait.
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

NORMA_DEVICE void prefetch_line_to_l2(const void* global) { asm volatile("prefetch.global.L2 [%0];" ::"l"(global)); }

/// Has L2 fetch some whole packs, from sm_90 on. That is safe even while an earlier kernel writes them, because L2 is
/// never out of date.
NORMA_DEVICE void prefetch_to_l2([[maybe_unused]] const void* global, [[maybe_unused]] int bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(global), "r"(bytes));
#endif
}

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

/// Waits until at most `pending` of this thread's batches are on their way. The instruction takes a constant.
template <int Most, int Count = 0>
NORMA_DEVICE void wait_for_copies([[maybe_unused]] int pending) {
#if __CUDA_ARCH__ >= 800
  if constexpr (Count < Most) {
    if (pending > Count) return wait_for_copies<Most, Count + 1>(pending);
  }
  asm volatile("cp.async.wait_group %0;" ::"n"(Count) : "memory");
#endif
}
NORMA_DEVICE void wait_for_all_copies() { wait_for_copies<0>(0); }

}  // namespace norma::gpu
