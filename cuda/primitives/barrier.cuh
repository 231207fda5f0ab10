// A barrier in shared memory at which arriving and waiting are separate steps, and at which copies can arrive too.
#pragma once

#include "cuda/primitives/device.cuh"

namespace norma::gpu {

/// An mbarrier, which exists from sm_80 on. A phase ends after a fixed number of arrivals, and the next one begins.
/// Whoever has waited for a phase sees all that was written before its arrivals.
class alignas(8) Barrier {
 public:
  /// One thread calls this, and a __syncthreads() follows.
  NORMA_DEVICE void init([[maybe_unused]] int arrivals_per_phase) {
#if __CUDA_ARCH__ >= 800
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals_per_phase) : "memory");
#endif
#if __CUDA_ARCH__ >= 900
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");  // so that bulk copies see it
#endif
  }

  /// One arrival for all lanes of the warp, which call this together.
  NORMA_DEVICE void arrive_as_warp() {
    __syncwarp();
    if (threadIdx.x % kWarpSize != 0) return;
#if __CUDA_ARCH__ >= 800
    asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
#endif
  }

  /// The current phase also waits for the cp.async copies that this thread has started.
  NORMA_DEVICE void expect_own_copies() {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.mbarrier.arrive.shared.b64 [%0];" ::"r"(shared_address(this)) : "memory");
#endif
  }

  /// The current phase also waits for so many bytes of bulk copies.
  NORMA_DEVICE void expect_bytes([[maybe_unused]] int bytes) {
#if __CUDA_ARCH__ >= 900
    asm volatile("mbarrier.expect_tx.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(bytes) : "memory");
#endif
  }

  /// Waits for the end of the current phase if its number has this parity, and else returns. The first is number 0.
  NORMA_DEVICE void wait(int parity) const {
    while (!has_ended(parity)) {
    }
  }

 private:
  NORMA_DEVICE bool has_ended([[maybe_unused]] int parity) const {
    unsigned ended = 1;
#if __CUDA_ARCH__ >= 900
    asm volatile("{.reg .pred p; mbarrier.try_wait.parity.shared.b64 p, [%1], %2; selp.u32 %0, 1, 0, p;}"
                 : "=r"(ended)
                 : "r"(shared_address(this)), "r"(parity)
                 : "memory");
#elif __CUDA_ARCH__ >= 800
    asm volatile("{.reg .pred p; mbarrier.test_wait.parity.shared.b64 p, [%1], %2; selp.u32 %0, 1, 0, p;}"
                 : "=r"(ended)
                 : "r"(shared_address(this)), "r"(parity)
                 : "memory");
#endif
    return ended != 0;
  }

  unsigned long long state_;  // which only the instructions read
};

}  // namespace norma::gpu
