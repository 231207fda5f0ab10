// How the blocks that share a group get from the partial sums of their slices to the sums of the whole group, for rows
// and columns alike. A Partial is Moments in the forward pass, and GradSums in the backward pass.
#pragma once

#include <cuda/atomic>

#include "cuda/norm/formulas.cuh"
#include "cuda/norm/params.cuh"

namespace norma::gpu {

inline constexpr unsigned kEmptyWord = 0xffffffffU;

/// Partials that travel through the L2 cache. Every word starts as a NaN that no block sends, so a reader that sees
/// anything else has the word, and no fence is needed. A norm that does not centre sends only the last fields of a
/// partial: Σg·x̂, or the squares and the scale.
template <class Acc, class Partial, bool Centred>
class PartialExchange {
  static constexpr int kFields = sizeof(Partial) / sizeof(Acc);
  static constexpr int kPollNanoseconds = 200;

 public:
  using Word = std::conditional_t<sizeof(Acc) == 4, std::uint32_t, std::uint64_t>;
  static constexpr Word kEmpty = ~Word{0};
  static constexpr int kSent = Centred ? kFields : (std::is_same_v<Partial, Moments<Acc>> ? 2 : 1);
  static constexpr int kUnsent = kFields - kSent;

  /// How many kEmptyWord it takes to empty the places of so many partials.
  static int64_t words(int64_t partials) { return partials * kSent * int64_t{sizeof(Word) / sizeof(kEmptyWord)}; }

  NORMA_DEVICE explicit PartialExchange(void* all) : all_(static_cast<Word*>(all)) {}

  NORMA_DEVICE void post(int64_t index, const Partial& partial) const {
    Word words[kFields];
    memcpy(words, &partial, sizeof partial);
#pragma unroll
    for (int i = 0; i < kSent; ++i) {
      const Word word = words[kUnsent + i];
      at(index * kSent + i).store(word == kEmpty ? kEmpty >> 1 : word, cuda::memory_order_relaxed);
    }
  }

  /// Word `index` of the partials from `first` on, or kEmpty.
  NORMA_DEVICE Word peek(int64_t first, int index) const {
    return at(first * kSent + index).load(cuda::memory_order_relaxed);
  }
  /// Puts such a word in its place among partials in shared memory.
  NORMA_DEVICE static void unpack(Word word, int index, Partial* shared) {
    Acc* partial = reinterpret_cast<Acc*>(shared + index / kSent);
    memcpy(partial + kUnsent + index % kSent, &word, sizeof word);
    if (index % kSent == 0) each_element<kUnsent>([&](int field) { partial[field] = 0; });
  }

  /// The whole block copies `count` partials to shared memory. False if one has not come after `max_polls` polls.
  NORMA_DEVICE bool collect(int64_t first, int count, Partial* shared, int max_polls) const {
    __syncthreads();
    const bool complete = fetch<4>(first, count, shared, threadIdx.x, blockDim.x, max_polls);
    return __syncthreads_or(!complete) == 0;
  }

  /// The same for one warp, which waits for ever.
  NORMA_DEVICE void collect_as_warp(int64_t first, int count, Partial* shared) const {
    __syncwarp();
    fetch<(kSent > 2 ? 10 : 4)>(first, count, shared, threadIdx.x % kWarpSize, kWarpSize, 0);
    __syncwarp();
  }

 private:
  /// This thread's share, with Batch loads in flight.
  template <int Batch>
  NORMA_DEVICE bool fetch(int64_t first, int count, Partial* shared, int rank, int threads, int max_polls) const {
    bool missing = false;
    // Many blocks read the same few lines, so each asks for a word only until it has it, and neighbours ask together.
#pragma unroll 1
    for (int own = rank; own < count * kSent && !missing; own += Batch * threads) {
      const auto index = [&](int i) { return own + i * threads; };
      auto words = make_pack<Batch>([&](int i) { return index(i) < count * kSent ? kEmpty : 0; });
#pragma unroll 1
      for (int polls = 1;; ++polls) {
        each_element<Batch>([&](int i) {
          if (words[i] == kEmpty) words[i] = peek(first, index(i));
        });
        missing = false;
        each_element<Batch>([&](int i) { missing |= words[i] == kEmpty; });
        if (!missing || polls == max_polls) break;
        __nanosleep(kPollNanoseconds);
      }
      each_element<Batch>([&](int i) {
        if (index(i) < count * kSent) unpack(words[i], index(i), shared);
      });
    }
    return !missing;
  }

  using Atomic = cuda::atomic_ref<Word, cuda::thread_scope_device>;
  NORMA_DEVICE Atomic at(int64_t word) const { return Atomic(all_[word]); }

  Word* all_;
};

/// Merges the partials of a group's slices, in the precision Total and in a fixed order.
template <bool Centred, class Total, class Acc, class Index>
NORMA_DEVICE GradSums<Acc> merge(const GradSums<Acc>* partials, Index count, ThreadGroup& threads,
                                 const Norm& /*norm*/) {
  return sum_strided<Total>(partials, count, threads);
}
template <bool Centred, class Total, class Acc, class Index>
NORMA_DEVICE Moments<Acc> merge(const Moments<Acc>* partials, Index count, ThreadGroup& threads, const Norm& norm) {
  return compute_moments<Acc, Centred>(PartialMoments<Acc, Total, ThreadGroup, Index>{partials, count, threads}, norm);
}

/// One thread of a row's block leaves its slice's partial for the other blocks, or for the launch that merges them.
template <class Config, class Params, class Partial>
NORMA_DEVICE void send(const Params& params, int64_t row, unsigned slice, const Partial& partial) {
  if (threadIdx.x != 0) return;
  const int64_t index = row * params.plan.slices + slice;
  if (params.phase == Phase::reduce) {
    static_cast<Partial*>(params.partials)[index] = partial;
  } else {
    PartialExchange<typename Config::Acc, Partial, Config::kCentred>(params.partials).post(index, partial);
  }
}

/// Sets `whole` from the partials of all of a row's slices, unless some are late.
template <class Config, class Params, class Partial>
NORMA_DEVICE bool receive(const Params& params, int64_t row, Partial& whole) {
  using Acc = typename Config::Acc;
  const auto slices = static_cast<int>(params.plan.slices);
  auto* partials = reinterpret_cast<Partial*>(shared_memory() + kThreadGroupSharedBytes);
  const PartialExchange<Acc, Partial, Config::kCentred> exchange(params.partials);
  if (!exchange.collect(row * slices, slices, partials, params.plan.exchange.max_polls)) return false;
  ThreadGroup warp(kWarpSize);
  whole = merge<Config::kCentred, Acc>(partials, slices, warp, params.job);
  return true;
}

/// Lets a short-lived block finish even if the others of its exchange have not started. Blocks start in order, so in
/// practice they come at once. Nothing guarantees that: if they do not, it sums their slices itself and returns to its
/// own.
template <class Config, class Params>
class SliceFallback {
 public:
  NORMA_DEVICE explicit SliceFallback(const Params& params)
      : params_(params), task_(params.template task<Config>(blockIdx.x)) {}

  /// Calls attempt(task) until that returns true.
  template <class Attempt>
  NORMA_DEVICE void run(Attempt attempt) {
    while (!attempt(task_) && !Config::kSingleBlock && params_.phase != Phase::reduce) {
      const auto slices = static_cast<unsigned>(params_.plan.slices);
      task_.slice = task_.slice + 1 == slices ? 0 : task_.slice + 1;
      at_own_ = task_.slice == blockIdx.x % slices;
      __syncthreads();
    }
  }

  /// Turns the slice's partial into the group's. False if the attempt ends here.
  template <class Partial>
  NORMA_DEVICE bool complete(int64_t row, Partial& partial) const {
    if (!params_.template is_sliced<Config>()) return true;
    send<Config>(params_, row, task_.slice, partial);
    return params_.phase != Phase::reduce && at_own_ && receive<Config>(params_, row, partial);
  }

 private:
  const Params& params_;
  BlockTask task_;
  bool at_own_ = true;
};

}  // namespace norma::gpu
