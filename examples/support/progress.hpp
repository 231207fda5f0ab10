#pragma once

#include <chrono>
#include <norma/tensor.hpp>

namespace example {

/// Prints one line for each epoch and, on a terminal, a bar in between. It waits for the device only to print.
class Progress {
 public:
  Progress(int epochs, std::int64_t steps_per_epoch);

  /// Of all steps, the share that is done.
  double fraction() const;
  /// Counts a step. Throws at the end of an epoch whose loss is not finite.
  void advance(const norma::Tensor& loss);

 private:
  using Clock = std::chrono::steady_clock;

  int epochs_;
  std::int64_t steps_per_epoch_, steps_ = 0;
  bool on_terminal_;
  norma::Tensor loss_total_;
  Clock::time_point start_ = Clock::now(), drawn_ = start_;
};

}  // namespace example
