#pragma once

#include <chrono>
#include <functional>

#include "examples/apps/trainer/program.hpp"

namespace example {

/// Prints one line for each checkpoint and, on a terminal, a bar in between.
class Progress {
 public:
  Progress(const Program& program, std::int64_t steps_per_epoch);
  ~Progress();
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;

  /// After step number `step`, from 1. `loss` waits for the device, so it is called only to draw.
  void advance(std::int64_t step, const std::function<double()>& loss);
  /// `held_out` is what the data beside the training data is called.
  void report(const Metrics& metrics, const std::string& held_out);

 private:
  using Clock = std::chrono::steady_clock;

  std::string line(std::int64_t step, double loss) const;
  void erase_bar();

  const Program& program_;
  std::int64_t steps_per_epoch_;
  bool on_terminal_, bar_is_shown_ = false;
  Clock::time_point start_ = Clock::now(), drawn_ = start_;
};

}  // namespace example
