#pragma once

#include "core/backend/sums.hpp"
#include "cuda/primitives/device.cuh"
#include "cuda/primitives/fast_divisor.hpp"

namespace norma::gpu {

/// The threads that reduce one thing together: a power of two of a warp's lanes, or some whole warps. CUB and
/// cooperative groups need such a size at compile time, while this one is chosen at run time, so that one kernel serves
/// every width. Also, every thread gets the result here, with the same bits.
///
/// All threads of a warp call each method together, and all of the block do if a group has more than one warp.
/// Values are combined in a balanced tree, neighbours first.
class ThreadGroup {
 public:
  /// With a barrier of its own, a group sums without the rest of the block. An SM holds few blocks of such a kernel.
  enum class Barrier { of_block, own };

  NORMA_DEVICE explicit ThreadGroup(int size, void* shared = nullptr, Barrier barrier = Barrier::of_block)
      : size_(size), index_(divided(threadIdx.x)), shared_(static_cast<char*>(shared)), barrier_(barrier) {}
  /// For a short kernel, which has no time to divide.
  NORMA_DEVICE ThreadGroup(int size, FastDivisor by_size, void* shared)
      : size_(size), index_(by_size.quotient_of(threadIdx.x)), shared_(static_cast<char*>(shared)) {}

  NORMA_DEVICE int size() const { return size_; }
  /// This thread's index in the group.
  NORMA_DEVICE int rank() const { return threadIdx.x - index_ * size_; }
  /// The group's index in the block.
  NORMA_DEVICE int index() const { return index_; }
  NORMA_DEVICE int groups_in_block() const { return divided(blockDim.x); }

  /// Whether any thread that must call the methods together with this one has the flag. It is the same in a group.
  NORMA_DEVICE bool any(bool flag) const {
    return (size_ > kWarpSize && size_ < blockDim.x ? __syncthreads_or(flag) : __any_sync(kWholeWarp, flag)) != 0;
  }

  template <class Acc>
  NORMA_DEVICE Acc sum(Acc value) {
    return combine(value, Acc{}, [](Acc a, Acc b) { return a + b; });
  }
  /// For the structs of core/backend/sums.hpp.
  template <template <class> class Sums, class Acc>
  NORMA_DEVICE Sums<Acc> sum(Sums<Acc> value) {
    return combine(value, Sums<Acc>{}, [](Sums<Acc> a, Sums<Acc> b) { return add_fields(a, b); });
  }
  template <class Acc>
  NORMA_DEVICE Acc max(Acc value) {
    return combine(value, value, [](Acc a, Acc b) { return a > b ? a : b; });
  }

 private:
  NORMA_DEVICE int divided(unsigned threads) const {
    return (size_ & (size_ - 1)) == 0 ? threads >> (__ffs(size_) - 1) : threads / size_;
  }

  template <class Acc>
  NORMA_DEVICE static Acc shuffle_xor(Acc value, int distance) {
    return __shfl_xor_sync(kWholeWarp, value, distance);
  }
  template <template <class> class Sums, class Acc>
  NORMA_DEVICE static Sums<Acc> shuffle_xor(Sums<Acc> value, int distance) {
    const auto [first, second] = value;
    return {shuffle_xor(first, distance), shuffle_xor(second, distance)};
  }

  /// A butterfly of shuffles in each warp, and then one over the warps' results, which meet in shared memory.
  template <class T, class Combine>
  NORMA_DEVICE T combine(T value, T neutral, Combine combined) {
    __syncwarp();
    if (size_ < kWarpSize) {
#pragma unroll 1
      for (int distance = 1; distance < size_; distance *= 2) value = combined(value, shuffle_xor(value, distance));
      return value;
    }
#pragma unroll
    for (int distance = 1; distance < kWarpSize; distance *= 2) value = combined(value, shuffle_xor(value, distance));
    if (size_ == kWarpSize) return value;
    set_ ^= kThreadGroupSharedBytes / 2;
    T* warps = reinterpret_cast<T*>(shared_ + set_);
    if (threadIdx.x % kWarpSize == 0) warps[threadIdx.x / kWarpSize] = value;
    if (barrier_ == Barrier::own) {
      asm volatile("bar.sync %0, %1;" ::"r"(index_ + 1), "r"(size_) : "memory");
    } else {
      __syncthreads();
    }
    // Each set of `lanes` has all of the warps' results.
    const unsigned count = unsigned(size_) / kWarpSize, lanes = count <= 4 ? 4 : (count <= 16 ? 16 : kWarpSize);
    const unsigned warp = threadIdx.x & (lanes - 1);
    value = warp < count ? warps[index_ * count + warp] : neutral;
#pragma unroll
    for (unsigned distance = 1; distance < kWarpSize; distance *= 2) {
      if ((distance == 4 || distance == 16) && distance == lanes) break;
      value = combined(value, shuffle_xor(value, distance));
    }
    return value;
  }

  int size_, index_;
  char* shared_;
  Barrier barrier_ = Barrier::of_block;
  int set_ = 0;
};

/// Calls body(task, active) for each task of this thread group. A group with none left goes along with its warp, on
/// the last task, and is not active.
template <class Body>
NORMA_DEVICE void each_task(const ThreadGroup& threads, int64_t count, Body body) {
  const int groups = threads.groups_in_block();
  for (int64_t first = int64_t{blockIdx.x} * groups; first < count; first += int64_t{gridDim.x} * groups) {
    const int64_t task = first + threads.index();
    body(task < count ? task : count - 1, task < count);
  }
}

}  // namespace norma::gpu
