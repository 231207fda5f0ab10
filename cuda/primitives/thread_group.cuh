#pragma once

#include "core/backend/statistics.hpp"
#include "cuda/primitives/launch.cuh"

namespace norma::gpu {

inline constexpr unsigned kWholeWarp = 0xffffffffU;

/// The threads that reduce one thing together: a power of two of a warp's lanes, or some whole warps.
/// All threads of a warp call each method together, and if a team has more than one warp, all of the block.
/// Each member gets the same bits.
class ThreadGroup {
 public:
  template <class A>
  using Total = A;

  NORMA_DEVICE explicit ThreadGroup(int size, void* shared = nullptr)
      : size_(size), index_(divided(threadIdx.x)), shared_(static_cast<char*>(shared)) {}

  NORMA_DEVICE int size() const { return size_; }
  NORMA_DEVICE int rank() const { return threadIdx.x - index_ * size_; }
  /// Among the block's teams.
  NORMA_DEVICE int index() const { return index_; }
  NORMA_DEVICE int teams() const { return divided(blockDim.x); }

  /// Whether any thread that must call the methods together with this one has the flag. It is the same in a team.
  NORMA_DEVICE bool any(bool flag) const {
    return (size_ > 32 && size_ < blockDim.x ? __syncthreads_or(flag) : __any_sync(kWholeWarp, flag)) != 0;
  }

  template <class A>
  NORMA_DEVICE A sum(A value) {
    return combine(value, A{}, [](A a, A b) { return a + b; });
  }
  template <class A>
  NORMA_DEVICE Pair<A> sum(Pair<A> value) {
    return combine(value, Pair<A>{}, [](Pair<A> a, Pair<A> b) {
      return Pair<A>{a.first + b.first, a.second + b.second};
    });
  }
  template <class A>
  NORMA_DEVICE A max(A value) {
    return combine(value, value, [](A a, A b) { return a > b ? a : b; });
  }

 private:
  NORMA_DEVICE int divided(unsigned threads) const {
    return (size_ & (size_ - 1)) == 0 ? threads >> (__ffs(size_) - 1) : threads / size_;
  }

  template <class A>
  NORMA_DEVICE static A across(A value, int distance) {
    return __shfl_xor_sync(kWholeWarp, value, distance);
  }
  template <class A>
  NORMA_DEVICE static Pair<A> across(Pair<A> value, int distance) {
    return {across(value.first, distance), across(value.second, distance)};
  }

  template <class T, class Combine>
  NORMA_DEVICE T combine(T value, T neutral, Combine combined) {
    __syncwarp();
    if (size_ < 32) {
#pragma unroll 1
      for (int distance = 1; distance < size_; distance *= 2) value = combined(value, across(value, distance));
      return value;
    }
    const auto over_warp = [&] {
#pragma unroll
      for (int distance = 1; distance < 32; distance *= 2) value = combined(value, across(value, distance));
    };
    over_warp();
    if (size_ == 32) return value;
    set_ ^= kThreadGroupSharedBytes / 2;
    T* warps = reinterpret_cast<T*>(shared_ + set_);
    if (threadIdx.x % 32 == 0) warps[threadIdx.x / 32] = value;
    __syncthreads();
    warps += index_ * size_ / 32;
    if (size_ > 4 * 32) {
      value = threadIdx.x % 32 < size_ / 32 ? warps[threadIdx.x % 32] : neutral;
      over_warp();
      return value;
    }
    value = combined(warps[0], warps[1]);
    if (size_ > 2 * 32) value = combined(value, warps[2]);
    if (size_ > 3 * 32) value = combined(value, warps[3]);
    return value;
  }

  int size_, index_;
  char* shared_;
  int set_ = 0;
};

/// The smallest team, of at most `limit` threads, that has one for each of `count` things.
inline int thread_group_size_for(int64_t count, int limit) {
  return static_cast<int>(std::bit_ceil(static_cast<std::uint64_t>(std::clamp<int64_t>(count, 1, limit))));
}

/// A grid with one team for each of `count` things; see each_thread_group_task.
inline Grid grid_of_thread_groups(int64_t count, int team) {
  const int threads = team > 32 ? team : 128;
  return {ceil_div(count, threads / team), dim3(threads), kThreadGroupSharedBytes};
}

/// Calls body(task, active) for each task of this team. A team with none left goes along with its warp, on the
/// last task, and is not active.
template <class Body>
NORMA_DEVICE void each_thread_group_task(const ThreadGroup& team, int64_t count, Body body) {
  const int teams = team.teams();
  for (int64_t first = int64_t{blockIdx.x} * teams; first < count; first += int64_t{gridDim.x} * teams) {
    const int64_t task = first + team.index();
    body(task < count ? task : count - 1, task < count);
  }
}

NORMA_DEVICE char* shared_memory() {
  extern __shared__ uint4 dynamic_shared[];
  return reinterpret_cast<char*>(dynamic_shared);
}

}  // namespace norma::gpu
