#pragma once

#include <cstdint>
#include <functional>

namespace norma::cpu {

int thread_count();

/// Splits [0, count) into one range per thread. `bytes` is about the memory that all of it moves: small work
/// stays on the calling thread. A result must not depend on where the ranges end.
void parallel_for(std::int64_t count, std::int64_t bytes, const std::function<void(std::int64_t, std::int64_t)>& body);

}  // namespace norma::cpu
