// The exchange between the persistent blocks that share a row, in parts, so that no step waits for the L2 cache.
#pragma once

#include "cuda/norm/exchange.cuh"

namespace norma::gpu {

/// The launch is cooperative, so the other slices' partials do come.
template <class Config>
class LaggedExchange {
  using Acc = typename Config::Acc;
  using Partial = GradSums<Acc>;
  using Exchange = PartialExchange<Acc, Partial, Config::kCentred>;

 public:
  NORMA_DEVICE LaggedExchange(void* all, const Plan& plan) : exchange_(all), slices_(static_cast<int>(plan.slices)) {}

  /// Each thread asks for one word of a row's partials, and goes on.
  NORMA_DEVICE void request(int64_t row) {
    if (threadIdx.x < slices_ * Exchange::kSent) word_ = exchange_.peek(row * slices_, threadIdx.x);
  }

  /// Puts the partials in shared memory, and asks again for those that had not been sent.
  NORMA_DEVICE void collect(int64_t row, int step) {
#pragma unroll 1
    for (int index = threadIdx.x; index < slices_ * Exchange::kSent; index += blockDim.x, word_ = Exchange::kEmpty) {
      while (word_ == Exchange::kEmpty) word_ = exchange_.peek(row * slices_, index);
      Exchange::unpack(word_, index, area(step));
    }
  }

  /// Comes after collect() and a barrier. Each warp does the same sums.
  NORMA_DEVICE Partial merged(const Norm& norm, int step) const {
    ThreadGroup lanes(min(1 << (32 - __clz(slices_ - 1)), int{kWarpSize}));
    return merge<Config::kCentred, Acc>(area(step), slices_, lanes, norm);
  }

 private:
  /// Steps take turns with two areas, so that one barrier in each is enough.
  NORMA_DEVICE Partial* area(int step) const {
    return reinterpret_cast<Partial*>(shared_memory() + kThreadGroupSharedBytes) + (step & 1) * slices_;
  }

  Exchange exchange_;
  int slices_;
  typename Exchange::Word word_ = Exchange::kEmpty;
};

}  // namespace norma::gpu
