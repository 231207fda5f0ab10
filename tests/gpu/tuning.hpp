#pragma once

#include "cuda/norm/plan/plan.hpp"

namespace checks {

/// Overrides the launch rules of this thread's norms while it lives.
class TuningGuard {
 public:
  explicit TuningGuard(const norma::gpu::Tuning& tuning) { norma::gpu::tuning() = tuning; }
  ~TuningGuard() { norma::gpu::tuning() = {}; }
  TuningGuard(const TuningGuard&) = delete;
  TuningGuard& operator=(const TuningGuard&) = delete;
};

}  // namespace checks
