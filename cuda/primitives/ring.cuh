// The pipeline of a persistent block: a ring of stages in shared memory, which producers fill some steps ahead of the
// threads that read them.
#pragma once

#include <climits>

#include "cuda/primitives/async_copy.cuh"
#include "cuda/primitives/barrier.cuh"
#include "cuda/primitives/ring_layout.hpp"

namespace norma::gpu {

static_assert(sizeof(Barrier) == kBarrierBytes);

/// A place in a ring. Filling, summing and writing each have their own, and take the stages in order.
struct RingCursor {
  int stage = 0;
  int parity = 0;  // of the laps so far

  NORMA_DEVICE void advance(int stages) {
    if (++stage < stages) return;
    stage = 0;
    parity ^= 1;
  }
};

/// The producers are the block's first warps. They start a stage's copies and commit it, and the readers wait for it.
/// The caller sees to it that all have read a stage before it is filled again.
class Ring {
 public:
  /// The whole block calls this.
  NORMA_DEVICE explicit Ring(const RingLayout& layout) : layout_(layout) {
    if (threadIdx.x < layout.stages) barrier({static_cast<int>(threadIdx.x)}).init(layout.producers);
    __syncthreads();
  }

  NORMA_DEVICE char* stage(RingCursor at) const {
    return shared_memory() + layout_.stages_offset + at.stage * layout_.stage_bytes;
  }
  NORMA_DEVICE void advance(RingCursor& at) const { at.advance(layout_.stages); }

  /// Copies whole packs to an offset in the stage. The thread of `rank` 0 starts a bulk copy, and the other kinds take
  /// the whole block.
  NORMA_DEVICE void copy(RingCursor at, int offset, const void* global, int bytes, int rank) {
    char* const target = stage(at) + offset;
#if __CUDA_ARCH__ >= 900
    if (layout_.copies == Copies::bulk) {
      if (rank != 0 || bytes == 0) return;
      barrier(at).expect_bytes(bytes);
      asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
                       shared_address(target)),
                   "l"(global), "r"(bytes), "r"(shared_address(&barrier(at)))
                   : "memory");
      return;
    }
#endif
#pragma unroll 2
    for (int done = rank * kPackBytes; done < bytes; done += blockDim.x * kPackBytes) {
      copy_own<unsigned, 4>(target + done, reinterpret_cast<const unsigned*>(static_cast<const char*>(global) + done));
    }
  }

  /// One producer copies at most a pack to a place in the stage that it commits next.
  template <class T, int V = 1>
  NORMA_DEVICE void copy_own(void* shared, const T* global) {
    start_copy<T, V>(shared, global, layout_.copies != Copies::plain);
    has_own_copies_ = true;
  }

  /// Each producing warp calls this once for each stage, after its copies.
  NORMA_DEVICE void commit(RingCursor at) {
    if (has_own_copies_) barrier(at).expect_own_copies();
    has_own_copies_ = false;
    barrier(at).arrive_as_warp();
  }

  /// The whole block waits until all of the stage's copies have arrived.
  NORMA_DEVICE void wait(RingCursor at) const {
    layout_.copies == Copies::plain ? __syncthreads() : barrier(at).wait(at.parity);
  }

  /// The whole block calls this after it has written to idle stages, and before it fills them again.
  NORMA_DEVICE static void reclaim() {
#if __CUDA_ARCH__ >= 900
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
    __syncthreads();
  }

 private:
  NORMA_DEVICE Barrier& barrier(RingCursor at) const {
    return reinterpret_cast<Barrier*>(shared_memory() + layout_.barriers_offset)[at.stage];
  }

  const RingLayout& layout_;
  bool has_own_copies_ = false;
};

/// Keeps persistent blocks abreast. SMs do not get equal shares of a full memory bus, so with equal work some would end
/// long before the others, and those that are left could not fill the bus. Here the blocks count their steps in one
/// word, and a block that is ahead of the mean waits before it loads more.
///
/// Only the speed depends on that word. So block 0 clears it with no barrier, and a block whose wait is in vain, as
/// when the others are not resident, stops waiting. The first thread acts for its block.
class Pacer {
 public:
  /// With no `counter`, it does nothing. A block may be `lead` quarters of a step ahead.
  NORMA_DEVICE Pacer(unsigned* counter, int lead)
      : counter_(counter), needed_(-lead * static_cast<int>(gridDim.x) / 4) {}

  /// Comes first, once the kernel may touch global memory.
  NORMA_DEVICE void start() const {
    if (counter_ != nullptr && blockIdx.x == 0 && threadIdx.x == 0) atomicExch(counter_, 0);
  }

  /// Comes before each refill of a stage, and not before the first filling.
  NORMA_DEVICE void step() {
    if (counter_ == nullptr || threadIdx.x != 0) return;
#pragma unroll 1
    for (int polls = 0; seen_ < needed_; ++polls) {
      seen_ = static_cast<int>(*static_cast<volatile unsigned*>(counter_));
      if (polls == kMaxPolls) needed_ = INT_MIN;
    }
    // The result is not awaited until the next step. That of an addition would be, because the compiler shares it in
    // the warp, and with a limit of UINT_MAX this would become one.
    seen_ = static_cast<int>(atomicInc(counter_, INT_MAX));
    needed_ += static_cast<int>(gridDim.x);
  }

 private:
  static constexpr int kMaxPolls = 64;  // each takes about half a microsecond

  unsigned* counter_;
  int needed_, seen_ = 0;
};

}  // namespace norma::gpu
