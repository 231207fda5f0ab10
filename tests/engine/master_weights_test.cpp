// The f32 master that an optimizer keeps for a 16-bit parameter.
#include "tests/support/test.hpp"

namespace {

constexpr std::array kNarrow = {DType::bf16, DType::f16};
constexpr optim::AdamWConfig kAdamW = {.lr = 1e-3, .weight_decay = 0};

void descend(optim::Optimizer& optimizer, Tensor parameter, int steps) {
  parameter.set_grad(ones(parameter.shape(), parameter.options()));
  for (int step = 0; step < steps; ++step) optimizer.step();
}

}  // namespace

DEVICE_TEST("master: a 16-bit parameter is the rounded f32 one, under each rule") {
  using Make = std::function<std::unique_ptr<optim::Optimizer>(const Tensors&)>;
  const auto sgd = [](optim::SGDConfig config) -> Make {
    return [=](const Tensors& p) { return std::make_unique<optim::SGD>(p, config); };
  };
  const Make adamw = [](const Tensors& p) { return std::make_unique<optim::AdamW>(p); };
  for (const DType dtype : kNarrow) {
    for (const Make& make : {adamw, sgd({1e-4}), sgd({1e-5, 0.9, 0.1, true})}) {
      const Tensor narrow = randn({37, 41}, {dtype, device}).transpose(0, 1), wide = narrow.to(DType::f32);
      descend(*make({narrow}), narrow, 200);
      const auto optimizer = make({wide});
      descend(*optimizer, wide, 200);
      CHECK(identical(narrow, wide.to(dtype)));
      CHECK_FALSE(optimizer->state_dict().contains("0.master"));
    }
  }
}

DEVICE_TEST("master: a Graph adds up small steps, and goes on from values that the user has written") {
  for (const DType dtype : kNarrow) {
    Tensor p = ones(2, {dtype, device}).set_requires_grad();
    optim::AdamW optimizer({p}, kAdamW);
    Graph step([&] {
      optimizer.zero_grad();
      Tape tape;
      tape.backward(sum(p));
      optimizer.step();
    });
    for (int i = 0; i < 200; ++i) step();
    CHECK(identical(p, full(2, 0.8, p.options())));
    from_blob(p.data_ptr(), 1, p.options()).fill(0.5);  // a write that no version counts
    for (int i = 0; i < 100; ++i) step();
    CHECK(identical(p, tensor({0.4, 0.7}, p.options())));

    StateDict without_master = optimizer.state_dict();
    CHECK(without_master.erase("0.master") == 1);
    optimizer.load_state_dict(without_master);
    p.fill(1);
    for (int i = 0; i < 200; ++i) step();
    CHECK(identical(p, full(2, 0.8, p.options())));
  }
}

DEVICE_TEST("master: a run resumes exactly, and follows a change of dtype") {
  nn::Linear first(8, 8, {.bias = false}), second(8, 8, {.bias = false});
  first.to(device);
  first.to(DType::bf16);
  optim::AdamW original(first), resumed(second);
  descend(original, first.weight, 3);
  resumed.load_state_dict(original.state_dict());  // while the model is still f32, and has other values
  second.to(device);
  second.to(DType::bf16);
  second.load_state_dict(first.state_dict());
  descend(original, first.weight, 3);
  descend(resumed, second.weight, 3);
  CHECK(identical(resumed.state_dict().at("weight.master"), original.state_dict().at("weight.master")));

  second.to(DType::f32);
  descend(resumed, second.weight, 1);
  CHECK_FALSE(resumed.state_dict().contains("weight.master"));
  second.to(DType::f16);
  descend(resumed, second.weight, 1);
  CHECK(identical(resumed.state_dict().at("weight.master").to(DType::f16), second.weight));
}

// Each file is the state after one step from a bf16 weight of 1, which that step left at 1.
DEVICE_TEST("master: stored states load, with and without it") {
  for (const auto& [name, expected] : {std::pair{"adamw_0.1.0", 0.901}, {"adamw_master", 0.9}}) {
    const Tensor p = ones(2, {DType::bf16, device});
    optim::AdamW optimizer({p}, kAdamW);
    optimizer.load_state_dict(load_safetensors(fmt::format("{}/tests/files/{}.safetensors", NORMA_SOURCE_DIR, name)));
    descend(optimizer, p, 99);
    CHECK(optimizer.state_dict().at("0.step").item<int>() == 100);
    CHECK(distance(optimizer.state_dict().at("0.master"), Values(2, expected)) < 1e-5);
  }
}
