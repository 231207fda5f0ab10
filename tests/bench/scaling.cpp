#include "tests/bench/scaling.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <ctime>
#include <limits>
#include <norma/norma.hpp>

namespace bench {
namespace {

using namespace norma;
using std::int64_t;

void slices_of_a_leaf(int64_t steps) {
  const Tensor x = ones({steps, 256}).set_requires_grad();
  Tensor y = zeros(256);
  Tape tape;
  for (int64_t step = 0; step < steps; ++step) y = y + ops::select(x, 0, step);
  tape.backward(sum(y));
}

void slices_under_autocast(int64_t steps) {
  const Tensor x = ones({steps, 8}).set_requires_grad(), weight = ones({8, 8}).set_requires_grad();
  Tensor y = zeros({1, 8});
  Tape tape;
  const Autocast autocast(DType::bf16);
  const Tensor embedded = x * 2;
  for (int64_t step = 0; step < steps; ++step) y = y + linear(embedded.slice(0, step, step + 1), weight);
  tape.backward(sum(y));
}

void recorded_pass_through_split(int64_t steps) {
  const Tensor x = ones({steps, 256}).set_requires_grad();
  Tensor y = zeros({1, 256});
  Tape tape;
  for (const Tensor& row : ops::split(x, 1, 0)) y = y + row * row;
  tape.backward(sum(pow(tape.gradients(sum(y), {x}, {.record = true})[0], 2)));
}

void unused_checkpoints(int64_t steps) {
  const auto sine = [](const Tensor& x) { return sin(x); };
  Tensor y = ones(4).set_requires_grad();
  Tape tape;
  for (int64_t step = 0; step < steps; ++step) {
    y = ops::checkpoint(sine, y);
    (void)ops::checkpoint(sine, y);
  }
  tape.backward(sum(y));
}

/// The least processor time of five runs.
double milliseconds(void (*job)(int64_t), int64_t steps) {
  std::clock_t least = std::numeric_limits<std::clock_t>::max();
  for (int run = 0; run < 5; ++run) {
    const std::clock_t start = std::clock();
    job(steps);
    least = std::min(least, std::clock() - start);
  }
  return 1e3 * static_cast<double>(least) / CLOCKS_PER_SEC;
}

}  // namespace

bool time_scaling() {
  constexpr int64_t kSteps = 4000;
  fmt::print("job,ms_of_{}_steps,ms_of_{}_steps,ratio\n", kSteps, 10 * kSteps);
  bool is_linear = true;
  for (const auto& [name, job] : {std::pair("slices of a leaf", &slices_of_a_leaf),
                                  {"slices under Autocast", &slices_under_autocast},
                                  {"a recorded pass through split", &recorded_pass_through_split},
                                  {"unused checkpoints", &unused_checkpoints}}) {
    const double small = milliseconds(job, kSteps), large = milliseconds(job, 10 * kSteps);
    fmt::print("{},{:.1f},{:.1f},{:.1f}\n", name, small, large, large / small);
    is_linear = is_linear && large <= 15 * small;
  }
  return is_linear;
}

}  // namespace bench
