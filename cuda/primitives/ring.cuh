// The pipeline of a persistent warp: its loads run some steps ahead of its arithmetic, and no faster than memory.
#pragma once

#include "cuda/primitives/async_copy.cuh"

namespace norma::gpu {

/// A place in a warp's ring of stages in shared memory. Filling, summing and writing each have their own, and take the
/// stages in order.
class RingCursor {
 public:
  NORMA_DEVICE RingCursor(char* first, int stages, int stage_bytes)
      : first_(first), ring_bytes_(stages * stage_bytes), stage_bytes_(stage_bytes) {}

  /// Returns the stage, and moves on to the next.
  NORMA_DEVICE char* take() {
    char* const stage = first_ + offset_;
    offset_ = offset_ + stage_bytes_ == ring_bytes_ ? 0 : offset_ + stage_bytes_;
    return stage;
  }

 private:
  char* first_;
  int offset_ = 0, ring_bytes_, stage_bytes_;
};

/// Holds a warp to its share of the memory's bandwidth. SMs do not get equal shares of an overloaded bus, so with equal
/// work some would end long before the others, and those that are left could not fill it.
class Pacer {
 public:
  /// With a step of 0, it never waits.
  NORMA_DEVICE explicit Pacer(int step_nanoseconds) : step_(step_nanoseconds), due_(step_ != 0 ? now() : 0) {}

  NORMA_DEVICE void wait_for_next_step() {
    if (step_ == 0) return;
    due_ += step_;
    // The difference is huge for a warp that is late, and also if the clock has been set back.
    while (due_ - now() < kLongestWait) {
    }
  }

 private:
  static constexpr unsigned kLongestWait = 50'000;

  NORMA_DEVICE static unsigned now() {
    unsigned nanoseconds = 0;
    asm volatile("mov.u32 %0, %%globaltimer_lo;" : "=r"(nanoseconds));
    return nanoseconds;
  }

  unsigned step_, due_;
};

}  // namespace norma::gpu
