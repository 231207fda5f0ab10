// How the blocks that share a group trade their parts, through the L2 cache. Every word starts as a NaN that no
// block sends, so a reader that sees anything else has the word: no fence, no atomic.
#pragma once

#include "cuda/primitives/pack.cuh"
#include "cuda/primitives/thread_group.cuh"

namespace norma::gpu {

inline constexpr unsigned kEmptyMailbox = 0xffffffffU;

/// A norm that does not centre needs only the last fields of a part: a Pair's second, or the squares and the scale.
template <class A, class Part, bool Centred>
class Mailbox {
  using Word = std::conditional_t<sizeof(A) == 4, std::uint32_t, std::uint64_t>;
  static constexpr Word kEmpty = ~Word{0};
  static constexpr int kFields = sizeof(Part) / sizeof(A);
  static constexpr int kSent = Centred ? kFields : (kFields == 2 ? 1 : 2);
  static constexpr int kUnsent = kFields - kSent;
  static constexpr int kBatch = 4;  // loads in flight for each thread

 public:
  static int64_t bytes(int64_t parts) { return parts * kSent * int64_t{sizeof(Word)}; }

  NORMA_DEVICE explicit Mailbox(void* all) : all_(static_cast<volatile Word*>(all)) {}

  NORMA_DEVICE void post(int64_t index, const Part& part) const {
    Word words[kFields];
    memcpy(words, &part, sizeof part);
#pragma unroll
    for (int i = 0; i < kSent; ++i) {
      const Word word = words[kUnsent + i];
      all_[index * kSent + i] = word == kEmpty ? kEmpty >> 1 : word;
    }
  }

  /// The whole block copies `count` parts to shared memory. False if one did not come in `patience` looks; with a
  /// patience of zero, it waits for ever.
  NORMA_DEVICE bool collect(int64_t first, int count, Part* shared, int patience) const {
    bool missing = false;
    __syncthreads();
    // Many blocks read the same few lines, so each asks for a word only until it has it, and neighbours ask together.
#pragma unroll 1
    for (int own = threadIdx.x; own < count * kSent && !missing; own += kBatch * blockDim.x) {
      const auto index = [&](int i) { return own + i * static_cast<int>(blockDim.x); };
      auto words = make_pack<kBatch>([&](int i) { return index(i) < count * kSent ? kEmpty : 0; });
#pragma unroll 1
      for (int looks = 1;; ++looks) {
        each_element<kBatch>([&](int i) {
          if (words[i] == kEmpty) words[i] = all_[first * kSent + index(i)];
        });
        missing = false;
        each_element<kBatch>([&](int i) { missing |= words[i] == kEmpty; });
        if (!missing || looks == patience) break;
        __nanosleep(200);
      }
      each_element<kBatch>([&](int i) {
        if (index(i) >= count * kSent) return;
        A* part = reinterpret_cast<A*>(shared + index(i) / kSent);
        memcpy(part + kUnsent + index(i) % kSent, &words[i], sizeof(Word));
        if (index(i) % kSent == 0) each_element<kUnsent>([&](int field) { part[field] = 0; });
      });
    }
    return __syncthreads_or(missing) == 0;
  }

 private:
  volatile Word* all_;
};

}  // namespace norma::gpu
