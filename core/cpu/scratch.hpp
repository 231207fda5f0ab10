// What every CPU kernel works with: scratch memory, prefetching and threads.
#pragma once

#include "core/backend/scalar.hpp"
#include "core/cpu/parallel.hpp"

namespace norma::cpu {

using namespace backend;

inline constexpr int64_t kCacheLine = 64;
/// How far a fetch runs ahead of a loop that reads or writes in order.
inline constexpr int64_t kAheadBytes = 4096;

/// Asks for `bytes` that lie `ahead` bytes after `at`. They may be past the end of the memory.
NORMA_INLINE void prefetch(const void* at, int64_t ahead, int64_t bytes) {
  for (int64_t byte = 0; byte < bytes; byte += kCacheLine) {
    // NOLINTNEXTLINE(performance-no-int-to-ptr): a pointer may not be moved past the end
    __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<std::uintptr_t>(at) + ahead + byte));
  }
}

/// Uninitialised values from the caching allocator, for the length of one job.
template <class T>
class Scratch {
 public:
  Scratch() = default;
  explicit Scratch(int64_t count) : block_(take_scratch(count * sizeof(T))) {}
  T* data() const { return block_ ? static_cast<T*>(block_->data) : nullptr; }

 private:
  CachingAllocator::Handle block_;
};

/// A thread group of one, for the routines that are shared with the GPU.
struct SingleThread {
  static int rank() { return 0; }
  static int size() { return 1; }
  static bool any(bool flag) { return flag; }
  template <class T>
  static T sum(T value) {
    return value;
  }
};

}  // namespace norma::cpu
