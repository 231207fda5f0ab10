// How the blocks that share a group trade their parts, through the L2 cache. Each 32-bit word travels with the
// number of its round in one 64-bit store, so a reader that sees the number has the word: no fence, no atomic.
#pragma once

#include "cuda/norm/plan.hpp"
#include "cuda/runtime/launch.cuh"

namespace norma::gpu {

template <class Part>
class Mailbox {
  static constexpr int kWords = sizeof(Part) / 4;
  // A block posts at most one round ahead of its collecting. By the time it posts round n, the others have posted
  // n - 2, and so they have collected n - 4.
  static constexpr int kRounds = 4;

 public:
  /// The 64-bit words that a launch needs, all zero at its start.
  static int64_t size(const Plan& plan) { return plan.blocks / plan.slices * kRounds * plan.mailbox_parts * kWords; }

  NORMA_DEVICE Mailbox(std::uint64_t* all, const Plan& plan) : all_(all), plan_(plan) {
    if (plan.strategy == Strategy::exchange) first_round_ = blockIdx.x / static_cast<unsigned>(plan.slices) * kRounds;
  }

  /// Every thread of the block calls this once in a round. Those that are `sending` each send one part.
  NORMA_DEVICE void post(const Part& part, int index, bool sending) {
    ++posted_;
    if (!sending) return;
    unsigned words[kWords];
    memcpy(words, &part, sizeof part);
    std::uint64_t* slot = round(posted_) + index * kWords;
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      const std::uint64_t word = std::uint64_t{posted_} << 32 | words[i];
      asm volatile("st.relaxed.gpu.global.u64 [%0], %1;" ::"l"(slot + i), "l"(word) : "memory");
    }
  }

  /// The whole block waits for the first `count` parts of the oldest open round, and copies them to shared memory.
  NORMA_DEVICE void collect(Part* shared, int count) {
    const std::uint64_t* slot = round(++collected_);
    __syncthreads();
#pragma unroll 1
    for (int i = threadIdx.x; i < count * kWords; i += blockDim.x) {
      std::uint64_t word = 0;
      do {
        asm volatile("ld.relaxed.gpu.global.u64 %0, [%1];" : "=l"(word) : "l"(slot + i) : "memory");
      } while (word >> 32 != collected_);
      reinterpret_cast<unsigned*>(shared)[i] = static_cast<unsigned>(word);
    }
    __syncthreads();
  }

 private:
  NORMA_DEVICE std::uint64_t* round(unsigned number) const {
    return all_ + (first_round_ + number % kRounds) * static_cast<unsigned>(plan_.mailbox_parts) * kWords;
  }

  std::uint64_t* all_;
  const Plan& plan_;
  unsigned first_round_ = 0, posted_ = 0, collected_ = 0;
};

}  // namespace norma::gpu
