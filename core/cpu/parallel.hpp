#pragma once

#include <cstdint>
#include <functional>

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

}  // namespace norma::cpu
