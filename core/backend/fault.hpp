// Bad input that only a kernel can see. The kernel notes it and touches no bad address. The CPU back end
// throws when the kernel ends, and a GPU at the calling thread's next wait.
#pragma once

#include "core/backend/scalar.hpp"
#include "core/base/locks.hpp"

namespace norma::backend {

struct Fault {
  enum class Kind : std::int32_t { none, index, label, zero_weight };
  Kind kind = Kind::none;
  int64_t value = 0, limit = 0;
};

/// Several threads may note a fault at once; each field then comes from one of them.
NORMA_INLINE void note_fault(Fault* fault, Fault::Kind kind, int64_t value, int64_t limit) {
#ifdef __CUDA_ARCH__
  *fault = {kind, value, limit};
#else
  const std::lock_guard lock(detail::mutex_of(detail::Lock::faults));
  *fault = {kind, value, limit};
#endif
}

/// Clears the fault and throws its Error, if there is one.
void throw_if_noted(Fault& fault);

}  // namespace norma::backend
