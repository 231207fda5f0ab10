#pragma once

#include <cstdint>
#include <functional>

#include "core/backend/allocator.hpp"

namespace norma::cpu {

int thread_count();

/// Whether `count` equal tasks keep the threads about equally busy.
inline bool shares_evenly(std::int64_t count) {
  const std::int64_t threads = thread_count();
  return count % threads == 0 || count >= 4 * threads;
}

/// Splits [0, count) into one range per thread. `bytes` is about the memory that all of it moves: small work
/// stays on the calling thread. A result must not depend on where the ranges end.
void parallel_for(std::int64_t count, std::int64_t bytes, const std::function<void(std::int64_t, std::int64_t)>& body);

/// A block from the CPU's allocator. One that a thread takes inside `parallel_for` stays that thread's until all have
/// finished, so the memory that a job reserves does not depend on whether its threads happen to overlap in time.
backend::CachingAllocator::Handle take_scratch(std::size_t bytes);

}  // namespace norma::cpu
