#include <cmath>
#include <norma/optim.hpp>
#include <numbers>

#include "core/base/fail.hpp"

double norma::optim::CosineSchedule::operator()(std::int64_t step) const {
  if (step < 0 || warmup_steps < 0 || warmup_steps > total_steps || total_steps == 0) {
    fail(
        "CosineSchedule: got step {}, {} warmup_steps and {} total_steps, but needs a step of 0 or more, total_steps "
        "of 1 or more, and warmup_steps between 0 and that",
        step, warmup_steps, total_steps);
  }
  const auto share = [](std::int64_t part, std::int64_t whole) {
    return static_cast<double>(part) / static_cast<double>(whole);
  };
  if (step >= total_steps) return final_lr;
  if (step < warmup_steps) return peak_lr * share(step, warmup_steps);
  const double angle = std::numbers::pi * share(step - warmup_steps, total_steps - warmup_steps);
  return final_lr + (peak_lr - final_lr) * (1 + std::cos(angle)) / 2;
}
