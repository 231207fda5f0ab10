// How the blocks that share a group get from the partial sums of their slices to the sums of the whole group, for rows
// and columns alike. A Partial is Moments in the forward pass, and GradSums in the backward pass.
#pragma once

#include <cuda/atomic>

#include "cuda/norm/formulas.cuh"
#include "cuda/norm/params.cuh"
#include "cuda/primitives/cluster.cuh"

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
    constexpr int kBatch = 4;  // loads in flight
    const int threads = blockDim.x;
    __syncthreads();
    bool missing = false;
    // Many blocks read the same few lines, so each asks for a word only until it has it, and neighbours ask together.
#pragma unroll 1
    for (int start = threadIdx.x / kWarpSize * kWarpSize * kBatch; start < count * kSent && !missing;
         start += kBatch * threads) {
      const auto index = [&](int i) { return start + i * kWarpSize + static_cast<int>(threadIdx.x % kWarpSize); };
      auto words = make_pack<kBatch>([&](int i) { return index(i) < count * kSent ? kEmpty : 0; });
#pragma unroll 1
      for (int polls = 1;; ++polls) {
        each_element<kBatch>([&](int i) {
          if (words[i] == kEmpty) words[i] = peek(first, index(i));
        });
        missing = false;
        each_element<kBatch>([&](int i) { missing |= words[i] == kEmpty; });
        missing = __any_sync(kWholeWarp, missing) != 0;
        if (!missing || polls == max_polls) break;
        __nanosleep(kPollNanoseconds);
      }
      each_element<kBatch>([&](int i) {
        if (index(i) < count * kSent) unpack(words[i], index(i), shared);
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

/// Which of the block's neighbouring `groups` a thread has the sums of. A block of rows has one.
struct PartialSlot {
  int64_t first_group;
  int groups = 1, index = 0;
  bool leads = threadIdx.x == 0;  // this thread speaks for a group that exists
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

/// The exchange between the short-lived blocks of a group. Unless they are a cluster, nothing guarantees that they are
/// resident together. Blocks start in order, so in practice the others come at once. If they do not, a block sums their
/// slices itself and returns to its own.
template <class Config, class Params>
class SliceExchange {
 public:
  /// The partials of all slices are collected at `shared`.
  NORMA_DEVICE SliceExchange(const Params& params, void* shared)
      : params_(params), shared_(shared), task_(params.template task<Config>(blockIdx.x)) {
    if (in_cluster()) announce_to_cluster();  // which tells the others that this block has started
  }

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

  /// Turns the slice's partial into the group's. False if the attempt ends here. The `lanes` merge the partials.
  template <class Lanes, class Partial>
  NORMA_DEVICE bool complete(const PartialSlot& slot, Lanes lanes, Partial& partial) const {
    if (!params_.template is_sliced<Config>()) return true;
    using Acc = typename Config::Acc;
    const auto slices = static_cast<int>(params_.plan.slices);
    auto* partials = static_cast<Partial*>(shared_);
    if (in_cluster()) {
      wait_for_cluster();
      const bool sends = lanes.index() == slot.index && slot.index < slot.groups;
#pragma unroll 1
      for (int block = lanes.rank(); block < slices && sends; block += lanes.size())
        *in_block_of_cluster(partials + slot.index * slices + task_.slice, block) = partial;
      arrive_in_cluster();
      wait_for_cluster();
    } else {
      send<Config>(params_, slot, task_.slice, partial);
      if (params_.phase == Phase::reduce || !at_own_) return false;
      const PartialExchange<Acc, Partial, Config::kCentred> exchange(params_.partials);
      if (!exchange.collect(slot.first_group * slices, slot.groups * slices, partials, params_.plan.exchange.max_polls))
        return false;
    }
    const int count = slot.index < slot.groups ? slices : 0;
    if (__any_sync(kWholeWarp, count != 0))
      partial = merge<Config::kCentred, Acc>(partials + slot.index * slices, count, lanes, params_.job);
    return true;
  }

 private:
  NORMA_DEVICE bool in_cluster() const { return !Config::kSingleBlock && params_.plan.exchange.in_cluster; }

  const Params& params_;
  void* shared_;
  BlockTask task_;
  bool at_own_ = true;
};

}  // namespace norma::gpu
