// Like __syncthreads(), for only the first warps of a block, while the others do something else.
#pragma once

#include "cuda/primitives/device.cuh"

namespace norma::gpu {

NORMA_DEVICE void sync_first_threads(int threads) {
  __syncwarp();
  asm volatile("bar.sync 1, %0;" ::"r"(threads) : "memory");
}

/// It also returns whether any of them has the flag.
NORMA_DEVICE bool any_of_first_threads(int threads, bool flag) {
  unsigned any = flag ? 1 : 0;
  __syncwarp();
  asm volatile("{.reg .pred p; setp.ne.u32 p, %0, 0; bar.red.or.pred p, 1, %1, p; selp.u32 %0, 1, 0, p;}"
               : "+r"(any)
               : "r"(threads)
               : "memory");
  return any != 0;
}

}  // namespace norma::gpu
