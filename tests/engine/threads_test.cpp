// Tapes and guards across threads, in destructors that run late, and in the child of a fork.
#include <sys/wait.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <optional>
#include <thread>

#include "tests/support/test.hpp"

namespace {

#ifdef __SANITIZE_ADDRESS__
constexpr bool kMallocSurvivesFork = false;  // the sanitizer's own locks may be held by another thread
#else
constexpr bool kMallocSurvivesFork = true;
#endif

/// Whether a step with every kind of guard, random numbers and products gives the right gradient. It is large enough to
/// run on several threads.
bool step_is_right() {
  for (const DType dtype : {DType::f32, DType::f64}) {
    const Tensor w = ones({256, 128}, {dtype}).set_requires_grad();
    const Autocast autocast(DType::f32);
    Tape tape;
    const Tensor x = (rand({256, 256}) < 2).to(dtype);
    tape.backward(sum(matmul(x, w)));
    const NoGrad paused;
    if (mean(w.grad()).item<double>() != 256 || (w * 2).requires_grad()) return false;
  }
  return true;
}

struct StepsAtItsEnd {
  std::function<void(bool)> report;
  ~StepsAtItsEnd() { report(step_is_right()); }
};

/// The wait status of a child that runs `body`. An alarm ends a child that hangs.
int status_of_child(const std::function<int()>& body) {
  std::fflush(nullptr);
  const pid_t child = fork();
  if (child == 0) {
    alarm(120);
    _exit(body());
  }
  int status = -1;
  waitpid(child, &status, 0);
  return status;
}

}  // namespace

DEVICE_TEST("threads: tapes add to the gradient of a weight that they share") {
  const Tensor w = zeros(64, {.device = device}).set_requires_grad();
  {
    std::array<std::jthread, 4> threads;
    for (std::jthread& thread : threads) {
      thread = std::jthread([&] {
        for (int step = 0; step < 10000; ++step) {
          Tape tape;
          tape.backward(sum(w * 1));
          if (step % 16 == 0) (void)w.grad();
        }
      });
    }
  }
  CHECK(values(w.grad()) == Values(64, 40000));
}

DEVICE_TEST("threads: a guard may end on another thread") {
  const Tensor x = tensor({2, 3}, {.device = device}).set_requires_grad();
  auto tape = std::make_unique<Tape>();
  const Tensor loss = sum(x * x);
  auto paused = std::make_unique<NoGrad>();
  auto autocast = std::make_unique<Autocast>(DType::bf16);
  std::thread([&] { paused.reset(); }).join();
  CHECK((x * 2).requires_grad());
  CHECK(matmul(x, x).dtype() == DType::bf16);
  std::thread([&] {
    tape->backward(loss);
    tape.reset();
    autocast.reset();
  }).join();
  CHECK(values(x.grad()) == Values{4, 6});
  CHECK_FALSE((x * 2).requires_grad());
  CHECK(matmul(x, x).dtype() == DType::f32);
}

CPU_TEST("threads: a tape may outlive its thread, and does not record the next one") {
  const Tensor x = tensor({2, 3}).set_requires_grad();
  std::optional<Tape> tape;
  Tensor loss;
  std::thread([&] {
    tape.emplace();
    loss = sum(x * x);
  }).join();
  std::thread([&] { CHECK_FALSE((x * 2).requires_grad()); }).join();
  tape->backward(loss);
  CHECK(values(x.grad()) == Values{4, 6});
}

CPU_TEST("threads: a thread_local destructor may take a step") {
  bool right = false;
  std::thread([&] {
    // It is made before anything that the step makes for this thread, and so it ends after them.
    thread_local const StepsAtItsEnd last{[&](bool result) { right = result; }};
    CHECK(step_is_right());
  }).join();
  CHECK(right);
}

CPU_TEST("threads: a static destructor may take a step") {
  CHECK(status_of_child([]() -> int {
          static const StepsAtItsEnd last{[](bool right) { _exit(right ? 0 : 1); }};
          if (!step_is_right()) return 2;
          std::exit(3);
        }) == 0);
}

CPU_TEST("fork: the child works, whatever the parent's threads were doing") {
  REQUIRE(step_is_right());
  const Tensor shared = zeros(4096).set_requires_grad();
  const auto add_to_shared = [&] {
    Tape tape;
    tape.backward(sum(shared * rand(4096)));
  };
  add_to_shared();
  const std::string threads = device_name(Device::cpu());
  const std::jthread busy([&](const std::stop_token& stop) {
    while (kMallocSurvivesFork && !stop.stop_requested()) add_to_shared();
  });
  for (int round = 0; round < 10; ++round) {
    REQUIRE(status_of_child([&] {
              add_to_shared();
              return step_is_right() && device_name(Device::cpu()) == threads ? 0 : 1;
            }) == 0);
    CHECK(step_is_right());
  }
}
