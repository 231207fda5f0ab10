#include "examples/apps/trainer/progress.hpp"

#include <fmt/core.h>
#include <unistd.h>

#include <cstdio>
#include <utility>

namespace example {

// mpirun gives its ranks a terminal even when its own output goes to a file.
Progress::Progress(const Program& program, std::int64_t steps_per_epoch)
    : program_(program),
      steps_per_epoch_(steps_per_epoch),
      on_terminal_(isatty(STDOUT_FILENO) != 0 && !launched_rank()) {}

Progress::~Progress() { erase_bar(); }

void Progress::advance(std::int64_t step, const std::function<double()>& loss) {
  if (!on_terminal_ || Clock::now() - drawn_ < std::chrono::milliseconds(100)) return;
  constexpr int kBarWidth = 30;
  const std::string bar(kBarWidth * ((step - 1) % steps_per_epoch_ + 1) / steps_per_epoch_, '#');
  print_now(fmt::format("\r\033[K{}  [{:<{}}]", line(step, loss()), bar, kBarWidth));
  bar_is_shown_ = true;
  drawn_ = Clock::now();
}

void Progress::report(const Metrics& metrics, const std::string& held_out) {
  erase_bar();
  const auto step = static_cast<std::int64_t>(metrics.step);
  const std::int64_t inside = step % steps_per_epoch_;
  program_.say(fmt::format("{}  {} loss {:.4f}  accuracy {:.4f}{}", line(step, metrics.loss), held_out,
                           metrics.test_loss, metrics.test_accuracy,
                           inside == 0 ? "" : fmt::format("  step {}/{}", inside, steps_per_epoch_)));
}

std::string Progress::line(std::int64_t step, double loss) const {
  return fmt::format("epoch {}/{}  loss {:.4f}  {:.1f} s", (step - 1) / steps_per_epoch_ + 1, program_.options.epochs,
                     loss, std::chrono::duration<double>(Clock::now() - start_).count());
}

void Progress::erase_bar() {
  if (!std::exchange(bar_is_shown_, false)) return;
  std::fputs("\r\033[K", stdout);
  std::fflush(stdout);
}

}  // namespace example
