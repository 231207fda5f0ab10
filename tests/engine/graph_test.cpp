#include "tests/support/test.hpp"

namespace {

/// A small run with all that a step keeps: random numbers, a changing rate, clipping and the optimizer's state.
struct Run {
  static constexpr int64_t kSamples = 70, kBatch = 32;

  Run(Device device, DType products, int64_t width = 24) : products(products) {
    manual_seed(7);
    model = nn::Sequential(nn::Linear(12, width), nn::LayerNorm(width), nn::GELU(), nn::Linear(width, 3));
    model.to(device);
    optimizer.emplace(model);
    x = randn({kSamples, 12}, {.device = device});
    labels = argmax(x.slice(1, 0, 3), 1);
    indices = arange(kBatch, labels.options());
    losses = zeros({}, x.options());
  }

  void step(int64_t count = kBatch) {
    ++host_calls;
    const Tensor batch = indices.slice(0, 0, count);
    optimizer->zero_grad();
    Tape tape;
    const Autocast autocast(products);
    const Tensor noisy = index_select(x, 0, batch) + randn({count, 12}, x.options()) * 0.1;
    const Tensor loss = cross_entropy(model(noisy), index_select(labels, 0, batch));
    tape.backward(loss);
    optim::clip_grad_norm(model.parameters(), 0.5);
    optimizer->step();
    losses.copy_from(losses + loss);
  }

  void train(const std::function<void()>& full, const std::function<void()>& last) {
    for (int epoch = 0; epoch < 4; ++epoch) {
      const Tensor order = randperm(kSamples, x.device());
      for (int64_t first = 0; first < kSamples; first += kBatch) {
        const Tensor batch = order.slice(0, first, first + kBatch);
        indices.slice(0, 0, batch.numel()).copy_from(batch);
        optimizer->set_lr(optimizer->lr() * 0.9);
        batch.numel() == kBatch ? full() : last();
      }
    }
  }

  Tensors state() {
    Tensors all = {losses, rng_state(x.device())};
    for (const Tensor& parameter : model.parameters()) all.insert(all.end(), {parameter, parameter.grad()});
    for (const auto& [name, tensor] : optimizer->state_dict()) all.push_back(tensor);
    return all;
  }

  DType products;
  nn::Sequential model;
  std::optional<optim::AdamW> optimizer;
  Tensor x, labels, indices, losses;
  int host_calls = 0;
};

void call(Graph& graph, int times) {
  for (int i = 0; i < times; ++i) graph();
}

const TensorOptions kOnGpu{.device = Device::cuda()};

}  // namespace

DEVICE_TEST("graph: training gives the same bits with it as without") {
  for (const DType products : {DType::f32, DType::bf16}) {
    for (const int64_t width : {24, 2056}) {
      Run plain(device, products, width);
      plain.train([&] { plain.step(); }, [&] { plain.step(Run::kSamples % Run::kBatch); });
      const Tensors expected = plain.state();

      Run run(device, products, width);
      Graph full([&] { run.step(); }), last([&] { run.step(Run::kSamples % Run::kBatch); });
      run.train(std::ref(full), std::ref(last));
      CHECK(identical(run.state(), expected));
      CHECK(run.optimizer->state_dict().at("0.weight.step").item<int>() == 12);
      CHECK(run.host_calls == (device.is_cuda() ? 4 : 12));
    }
  }
}

DEVICE_TEST("graph: after the warm-up, a step asks the system for no memory") {
  Run run(device, DType::bf16);
  Graph graph([&] { run.step(); });
  for (const std::function<void()>& step : {std::function<void()>([&] { run.step(); }), {std::ref(graph)}}) {
    for (int i = 0; i < 3; ++i) step();
    const int64_t reserved = memory_stats(device).reserved;
    for (int i = 0; i < 10; ++i) step();
    CHECK(memory_stats(device).reserved == reserved);
  }
}

DEVICE_TEST("graph: a loaded state reaches the next call") {
  Run run(device, DType::f32);
  Graph graph([&] { run.step(); });
  call(graph, 3);
  StateDict weights = run.model.state_dict(), moments = run.optimizer->state_dict();
  for (StateDict* state : {&weights, &moments}) {
    for (auto& [name, tensor] : *state) tensor = tensor.clone();
  }
  const Tensor random = rng_state(device);
  call(graph, 2);
  const Tensor expected = run.model.parameters()[0].clone();
  run.model.load_state_dict(weights);
  run.optimizer->load_state_dict(moments);
  set_rng_state(device, random);
  call(graph, 2);
  CHECK(identical(run.model.parameters()[0], expected));
}

DEVICE_TEST("graph: gradients come and add up as they do without it") {
  Tensor weight = ones(3, {.device = device}).set_requires_grad();
  Graph graph([&] {
    Tape tape;
    tape.backward(sum(weight * 2));
  });
  for (const int calls : {1, 1, 1, 3, 1}) {
    weight.zero_grad();
    call(graph, calls);
    CHECK(values(weight.grad()) == Values(3, 2 * calls));
  }
  Graph adding([&] { graph(); });
  call(adding, 4);
  CHECK(values(weight.grad()) == Values(3, 10));
}

DEVICE_TEST("graph: an outer tape does not record it, and notices its changes in place") {
  Tensor x = ones(3, {.device = device}).set_requires_grad();
  Tensor result;
  Graph moved([&] {
    result = x * 2;
    x.copy_from(result);
  });
  Graph graph = std::move(moved);
  for (int i = 0; i < 3; ++i) {
    Tape tape;
    const Tensor loss = sum(x * x);
    graph();
    CHECK_FALSE(result.requires_grad());
    CHECK_ERROR(tape.backward(loss), "changed in place");
  }
  CHECK(values(result) == Values(3, 8));
  CHECK_ERROR(moved(), "moved from");  // NOLINT(bugprone-use-after-move)
  CHECK_ERROR(Graph(nullptr), "needs a body");
}

DEVICE_TEST("graph: it follows a change of precision, and then replays again") {
  const Tensor x = randn({64, 64}, {.device = device});
  Tensor y = zeros(x.shape(), x.options());
  int host_calls = 0;
  Graph graph([&] { ++host_calls, y.copy_from(matmul(x, x)); });
  const auto check = [&] {
    host_calls = 0;
    for (int i = 0; i < 4; ++i) {
      graph();
      CHECK(identical(y, matmul(x, x).to(DType::f32)));
    }
    CHECK(host_calls == (device.is_cuda() ? 2 : 4));
  };
  check();
  for (const DType dtype : {DType::bf16, DType::f16}) {
    const Autocast autocast(dtype);
    check();
  }
  check();
  for (const bool tf32 : {true, false}) {
    gpu::allow_tf32(tf32);
    check();
  }
}

DEVICE_TEST("graph: it follows the training mode of the modules that it uses, and of no others") {
  nn::Sequential model(nn::Dropout(0.5));
  nn::Dropout other(0.5);
  const Tensor x = ones(1000, {.device = device});
  Tensor y = zeros(x.shape(), x.options());
  int host_calls = 0;
  Graph graph([&] {
    ++host_calls;
    y.copy_from(model(x));
  });
  for (const bool on : {true, false, true}) {
    model.train(on);
    for (int i = 0; i < 4; ++i) {
      graph();
      CHECK(identical(y, x) != on);
      other.train(i % 2 == 0);
      model.train(!on), model.train(on);
    }
  }
  CHECK(host_calls == (device.is_cuda() ? 6 : 12));

  host_calls = 0;
  Graph evaluation([&] {
    model.train(false);
    graph();
    model.train();
  });
  call(evaluation, 4);
  CHECK(identical(y, x));
  CHECK(host_calls == (device.is_cuda() ? 2 : 4));
}

GPU_TEST("graph: its memory is safe from the allocator") {
  Tensor input = full(12345, 3, kOnGpu), result;
  Graph graph([&] { result = (input + 1) * 2; });
  call(graph, 2);
  input = {};
  empty_cache(Device::cuda());
  const Tensors others = {full(12345, 7, kOnGpu), full(12345, 7, kOnGpu), full(12345, 7, kOnGpu)};
  result.fill(0);
  graph();
  CHECK(values(result) == Values(12345, 8));
  for (const Tensor& other : others) CHECK(values(other) == Values(12345, 7));
}

GPU_TEST("graph: a body that cannot be replayed is refused, and the library goes on working") {
  Tensor total = zeros({}, kOnGpu);
  const Tensor on_host = ones({});
  const auto refuses = [&](const std::function<void()>& action, const char* cause) {
    Tensor calls = zeros({}, kOnGpu);
    Graph graph([&] {
      calls.copy_from(calls + 1);
      action();
    });
    graph();
    CHECK_ERROR(graph(), cause);
    CHECK_ERROR(graph(), cause);
    CHECK(calls.item<int>() == 3);
  };
  refuses([&] { total.item<float>(); }, "got a copy to the host");
  refuses([&] { synchronize(Device::cuda()); }, "got a wait for the device");
  refuses([&] { total.copy_from(on_host); }, "got a copy from the host");
  refuses([&] { (void)(on_host + 1); }, "the body works on cpu");
  refuses([&] { total = total + 1; }, "replaces a tensor that it reads");
  refuses([&] { const gpu::StreamGuard guard(nullptr); }, "not being captured");
  const Tensor parameter = ones(2, kOnGpu);
  refuses(
      [&] {
        Tensor(parameter).set_grad(parameter);
        optim::AdamW({parameter}).step();
      },
      "take one step before");

  Graph good([&] { total.copy_from(total + 1); });
  total.fill(0);
  call(good, 4);
  CHECK(total.item<int>() == 4);
}

GPU_TEST("graph: a replay after Module::to throws") {
  for (const bool to_cpu : {false, true}) {
    Run run(Device::cuda(), DType::f32);
    Graph graph([&] { run.step(); });
    call(graph, 3);
    to_cpu ? run.model.to(Device::cpu()) : run.model.to(DType::bf16);
    CHECK_ERROR(graph(), "Module::to");
  }
}

GPU_TEST("graph: a bad label in a replay is reported at the next wait") {
  Run run(Device::cuda(), DType::f32);
  Graph graph([&] { run.step(); });
  call(graph, 3);
  run.labels.fill(3);
  CHECK_ERROR(graph(), "got label 3");
}
