// The exchange between the persistent blocks that share a row, in parts, so that no step waits for the L2 cache.
#pragma once

#include "cuda/norm/exchange.cuh"

namespace norma::gpu {

/// The launch is cooperative, so the other slices' partials do come.
template <class Config, class Partial>
class LaggedExchange {
  using Acc = typename Config::Acc;
  using Word = std::conditional_t<sizeof(Acc) == 4, std::uint32_t, std::uint64_t>;
  static constexpr Word kEmpty = ~Word{0};
  static constexpr int kFields = sizeof(Partial) / sizeof(Acc);
  static constexpr int kSent = Config::kCentred ? kFields : (std::is_same_v<Partial, Moments<Acc>> ? 2 : 1);
  static constexpr int kUnsent = kFields - kSent;

 public:
  NORMA_DEVICE LaggedExchange(void* all, const Plan& plan)
      : all_(static_cast<Word*>(all)), slices_(static_cast<int>(plan.slices)) {}

  /// Each thread asks for one word of a row's partials, and goes on.
  NORMA_DEVICE void request(int64_t row) {
    if (threadIdx.x < slices_ * kSent) word_ = peek(row, threadIdx.x);
  }

  /// Puts the partials in shared memory, and asks again for those that had not been sent. Steps take turns with two
  /// areas.
  NORMA_DEVICE void collect(int64_t row, int step) {
#pragma unroll 1
    for (int index = threadIdx.x; index < slices_ * kSent; index += blockDim.x, word_ = kEmpty) {
      while (word_ == kEmpty) word_ = peek(row, index);
      Acc* partial = reinterpret_cast<Acc*>(area(step) + index / kSent);
      memcpy(partial + kUnsent + index % kSent, &word_, sizeof word_);
      if (index % kSent == 0) each_element<kUnsent>([&](int field) { partial[field] = 0; });
    }
  }

  /// Comes after collect() and a barrier. Each warp does the same sums.
  NORMA_DEVICE Partial merged(int step, const Norm& norm) const {
    ThreadGroup lanes(min(1 << (32 - __clz(slices_ - 1)), int{kWarpSize}));
    return merge<Config::kCentred, Acc>(area(step), slices_, lanes, norm);
  }

 private:
  NORMA_DEVICE Word peek(int64_t row, int index) const {
    return cuda::atomic_ref<Word, cuda::thread_scope_device>(all_[row * slices_ * kSent + index])
        .load(cuda::memory_order_relaxed);
  }
  NORMA_DEVICE Partial* area(int step) const {
    return reinterpret_cast<Partial*>(shared_memory() + kThreadGroupSharedBytes) + (step & 1) * slices_;
  }

  Word* all_;
  int slices_;
  Word word_ = kEmpty;
};

}  // namespace norma::gpu
