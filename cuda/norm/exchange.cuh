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
  using Word = std::conditional_t<sizeof(Acc) == 4, std::uint32_t, std::uint64_t>;
  static constexpr Word kEmpty = ~Word{0};
  static constexpr int kFields = sizeof(Partial) / sizeof(Acc);
  static constexpr int kSent = Centred ? kFields : (std::is_same_v<Partial, Moments<Acc>> ? 2 : 1);
  static constexpr int kUnsent = kFields - kSent;
  static constexpr int kBatch = 4;  // loads in flight for each thread
  static constexpr int kPollNanoseconds = 200;

 public:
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

  /// The whole block copies `count` partials to shared memory. False if one has not come after `max_polls` polls.
  /// With zero, it waits for ever.
  NORMA_DEVICE bool collect(int64_t first, int count, Partial* shared, int max_polls) const {
    bool missing = false;
    __syncthreads();
    // Many blocks read the same few lines, so each asks for a word only until it has it, and neighbours ask together.
#pragma unroll 1
    for (int own = threadIdx.x; own < count * kSent && !missing; own += kBatch * blockDim.x) {
      const auto index = [&](int i) { return own + i * static_cast<int>(blockDim.x); };
      auto words = make_pack<kBatch>([&](int i) { return index(i) < count * kSent ? kEmpty : 0; });
#pragma unroll 1
      for (int polls = 1;; ++polls) {
        each_element<kBatch>([&](int i) {
          if (words[i] == kEmpty) words[i] = at(first * kSent + index(i)).load(cuda::memory_order_relaxed);
        });
        missing = false;
        each_element<kBatch>([&](int i) { missing |= words[i] == kEmpty; });
        if (!missing || polls == max_polls) break;
        __nanosleep(kPollNanoseconds);
      }
      each_element<kBatch>([&](int i) {
        if (index(i) >= count * kSent) return;
        Acc* partial = reinterpret_cast<Acc*>(shared + index(i) / kSent);
        memcpy(partial + kUnsent + index(i) % kSent, &words[i], sizeof(Word));
        if (index(i) % kSent == 0) each_element<kUnsent>([&](int field) { partial[field] = 0; });
      });
    }
    return __syncthreads_or(missing) == 0;
  }

 private:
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

/// Where a ThreadGroup's partial belongs, among the groups that its block has a slice of.
struct PartialSlot {
  int64_t first_group;
  int groups, index;
  bool leads;  // this thread speaks for a group that exists
};

/// Leaves a slice's partial for the other blocks, or for the launch that merges them.
template <class Config, class Params, class Partial>
NORMA_DEVICE void send(const Params& params, const PartialSlot& slot, unsigned slice, const Partial& partial) {
  if (!slot.leads) return;
  const int64_t index = (slot.first_group + slot.index) * params.plan.slices + slice;
  if (params.phase == Phase::reduce) {
    static_cast<Partial*>(params.partials)[index] = partial;
  } else {
    PartialExchange<typename Config::Acc, Partial, Config::kCentred>(params.partials).post(index, partial);
  }
}

/// Sets `whole` from the partials of all slices, unless some are late. `threads` is within one warp.
template <class Config, class Params, class Partial>
NORMA_DEVICE bool receive(const Params& params, const PartialSlot& slot, ThreadGroup threads, int max_polls,
                          Partial& whole) {
  using Acc = typename Config::Acc;
  const auto slices = static_cast<int>(params.plan.slices);
  auto* partials = reinterpret_cast<Partial*>(shared_memory() + kThreadGroupSharedBytes);
  const PartialExchange<Acc, Partial, Config::kCentred> exchange(params.partials);
  if (!exchange.collect(slot.first_group * slices, slot.groups * slices, partials, max_polls)) return false;
  whole = merge<Config::kCentred, Acc>(partials + slot.index * slices, slot.index < slot.groups ? slices : 0, threads,
                                       params.job);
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
  NORMA_DEVICE bool complete(const PartialSlot& slot, const ThreadGroup& threads, Partial& partial) const {
    if (!params_.template is_sliced<Config>()) return true;
    send<Config>(params_, slot, task_.slice, partial);
    return params_.phase != Phase::reduce && at_own_ &&
           receive<Config>(params_, slot, threads, params_.plan.exchange.max_polls, partial);
  }

 private:
  const Params& params_;
  BlockTask task_;
  bool at_own_ = true;
};

}  // namespace norma::gpu
