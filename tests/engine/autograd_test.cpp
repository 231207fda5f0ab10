#include <thread>

#include "tests/support/test.hpp"

namespace {

struct Trainer {
  explicit Trainer(Device device) : x(randn({32, 16}, {.device = device})), labels(argmax(x.slice(1, 0, 4), 1)) {
    model.to(device);
  }
  Tensor step() {
    Tape tape;
    Tensor loss = cross_entropy(model(x), labels);
    optimizer.zero_grad();
    tape.backward(loss);
    optimizer.step();
    return loss;
  }

  nn::Sequential model{nn::WeightNorm(nn::Linear(16, 32)),
                       nn::LayerNorm(32),
                       nn::GELU(),
                       nn::GroupNorm(4, 32),
                       nn::L2Norm(),
                       nn::RMSNorm(32),
                       nn::Linear(32, 4)};
  optim::AdamW optimizer{model, {.lr = 0.01}};
  Tensor x, labels;
};

}  // namespace

DEVICE_TEST("tape: gradients add up, in buffers of their own") {
  Tensor a = tensor({1, 2}, {.device = device}).set_requires_grad();
  Tensor b = tensor({3, 4}, {DType::bf16, device}).set_requires_grad();
  const Tensor dy = ones(2, a.options());
  for (const double round : {1, 2}) {
    Tape tape;
    tape.backward(a + b, dy);
    CHECK(values(a.grad()) == Values{round, round});
    CHECK(b.grad().dtype() == DType::bf16);
    CHECK(values(dy) == Values{1, 1});
  }
  a.zero_grad();
  CHECK_FALSE(a.grad().defined());
  CHECK_ERROR(a.set_grad(ones(3, a.options())), "set_grad");
  static_assert(!std::is_assignable_v<Tensor, Tensor>);
}

CPU_TEST("tape: only the innermost live tape records") {
  const Tensor x = tensor({3}).set_requires_grad();
  CHECK_FALSE((x * 2).requires_grad());
  Tape outer;
  const Tensor y = x * x;
  {
    const NoGrad paused;
    CHECK_FALSE((x * 2).requires_grad());
    Tape inner;
    CHECK_ERROR(inner.backward(y), "another tape");
    inner.backward(y * x);
    CHECK(x.grad().item<int>() == 9);
  }
  CHECK_FALSE(y.detach().requires_grad());
  outer.backward(y);
  CHECK(x.grad().item<int>() == 15);
  CHECK_ERROR(outer.backward(y), "backward has emptied");
  outer.backward(x * 5);
  CHECK(x.grad().item<int>() == 20);
}

DEVICE_TEST("tape: misuse throws, and the library goes on working") {
  Tensor x = ones(3, {.device = device}).set_requires_grad();
  Tape tape;
  CHECK_ERROR(tape.backward(x * 2), "needs one element");
  CHECK_ERROR(tape.backward(x * 2, ones(2, x.options())), "output_grad has shape [2]");
  CHECK_ERROR(tape.backward(sum(x.detach())), "no history");
  CHECK_ERROR(ones(3, {DType::i32}).set_requires_grad(), "i32");
  CHECK_ERROR((x * 2).set_requires_grad(), "needs a leaf");
  const Tensor loss = sum(x * x);
  x.fill(2);
  CHECK_ERROR(tape.backward(loss), "changed in place");
  const auto returning = [&](const Tensors& grads) {
    return sum(record("mine", x, {x}, [grads](const Tensor& /*dy*/) { return grads; }));
  };
  CHECK_ERROR(tape.backward(returning({})), "backward of mine: returned 0 gradients");
  CHECK_ERROR(tape.backward(returning({ones(4, x.options())})), "the gradient of input 0 is [4]");
  tape.backward(sum(x * x));
  CHECK(values(x.grad()) == Values{4, 4, 4});
}

CPU_TEST("tape: a user's op with several results is asked only for what is needed") {
  const Tensor a = tensor({2}).set_requires_grad();
  const Tensor b = tensor({5});
  Tape tape;
  const Tensors results = record("pair", {a.detach() * b, a.detach() + b}, {a, b}, [&](const BackwardContext& context) {
    CHECK(context.needs(0));
    CHECK_FALSE(context.needs(1));
    CHECK_FALSE(context.grads[1].defined());
    return Tensors{context.grads[0] * b, {}};
  });
  tape.backward(results[0]);
  CHECK(a.grad().item<int>() == 5);
}

DEVICE_TEST("tape: a million nodes") {
  const Tensor x = zeros({}, {DType::f64, device}).set_requires_grad();
  Tape tape;
  Tensor y = x;
  for (int i = 0; i < 1000000; ++i) y = i % 100 == 0 ? y + x : y.reshape({});
  tape.backward(y);
  CHECK(x.grad().item<int>() == 10001);
}

DEVICE_TEST("memory: flat over 1000 training steps, and over 1000 calls with no tape") {
  Trainer trainer(device);
  const auto check_flat = [&](const std::function<void()>& call) {
    for (int i = 0; i < 3; ++i) call();
    const MemoryStats before = memory_stats(device);
    for (int i = 0; i < 1000; ++i) call();
    CHECK(memory_stats(device).in_use == before.in_use);
    CHECK(memory_stats(device).reserved <= before.reserved);
  };
  check_flat([&] { (void)trainer.step(); });
  check_flat([&] { (void)trainer.model(trainer.x); });
  CHECK(trainer.step().item<double>() < 0.01);
}

DEVICE_TEST("threads: each with its own tape and model gets the bits that it gets alone") {
  const auto make = [&](int seed) {
    manual_seed(seed);
    return std::make_unique<Trainer>(device);
  };
  const auto train = [](Trainer* trainer) {
    for (int step = 0; step < 100; ++step) (void)trainer->step();
  };
  const std::array together = {make(0), make(1), make(2), make(3)};
  {
    std::vector<std::jthread> threads;
    threads.reserve(together.size());
    for (const auto& trainer : together) threads.emplace_back(train, trainer.get());
  }
  for (int seed = 0; seed < 4; ++seed) {
    const auto alone = make(seed);
    train(alone.get());
    CHECK(identical(together[seed]->model.parameters(), alone->model.parameters()));
  }
}

DEVICE_TEST("threads: bad input in one is not reported to another") {
  const Tensor x = ones(3, {.device = device});
  std::string message;
  std::thread([&] {
    try {
      (void)index_select(x, 0, full(1, 7, {DType::i64, device}));
      std::thread([&] { CHECK_ERROR(values(x), "no error"); }).join();
      synchronize(device);
    } catch (const Error& error) {
      message = error.what();
    }
  }).join();
  CHECK(message.find("index 7") != std::string::npos);
}
