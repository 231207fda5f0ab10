#include <latch>

#include "tests/support/user_stream.hpp"

GPU_TEST("streams: threads with streams of their own add to one gradient in turn") {
  const Tensor w = zeros(1000, {.device = Device::cuda()}).set_requires_grad();
  const Tensor dy = ones(1000, w.options());
  const UserStream slow;
  const UserStream fast;
  std::latch first_is_queued(1), second_is_done(1);
  const auto add = [&] {
    Tape tape;
    tape.backward(w * 2, dy);
  };
  std::thread first([&] {
    const gpu::StreamGuard guard(slow.get());
    slow.stall();
    add();
    first_is_queued.count_down();
    second_is_done.wait();  // the end of the guard would order the streams
  });
  first_is_queued.wait();
  {
    const gpu::StreamGuard guard(fast.get());
    add();
  }
  second_is_done.count_down();
  first.join();
  CHECK(values(w.grad()) == Values(1000, 4));
}
