#pragma once

#include <norma/export.hpp>
#include <string_view>

namespace norma::backend {

/// Names this thread's work in a profiler while it lives: an NVTX range, or nothing in a build without CUDA.
class NORMA_INTERNAL_API Trace {
 public:
  [[nodiscard]] explicit Trace(std::string_view name);
  ~Trace();  // NOLINT(performance-trivially-destructible): it is so only without CUDA
  Trace(const Trace&) = delete;
  Trace& operator=(const Trace&) = delete;
};

/// Sets what `last_path` returns. `path` is a literal.
void note_path(std::string_view path);

}  // namespace norma::backend
