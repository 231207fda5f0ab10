#include "tests/support/test.hpp"

namespace {

/// Minimises the sum of p⁴ / 4.
void take_steps(optim::Optimizer& optimizer, const Tensors& parameters, int count) {
  for (int step = 0; step < count; ++step) {
    for (Tensor parameter : parameters) parameter.set_grad(pow(parameter, 3));
    optimizer.step();
  }
}

}  // namespace

DEVICE_TEST("optimizers: each follows its formula") {
  for (const DType dtype : {DType::f64, DType::f32}) {
    const double tolerance = dtype == DType::f64 ? 1e-13 : 1e-6;
    for (const optim::SGDConfig& config : {optim::SGDConfig{0.1}, {0.1, 0.9, 0.01}, {0.1, 0.9, 0.01, true}}) {
      const Tensor p = full(3000, 1.5, {dtype, device});
      optim::SGD optimizer({p}, config);
      take_steps(optimizer, {p}, 5);
      double value = 1.5, velocity = 0;
      for (int step = 0; step < 5; ++step) {
        const double grad = std::pow(value, 3) + config.weight_decay * value;
        velocity = config.momentum * velocity + grad;
        value -= config.lr * (config.nesterov ? grad + config.momentum * velocity : velocity);
      }
      CHECK(distance(p, Values(3000, value)) < tolerance);
    }

    // More parameters than one launch takes, and one that is strided.
    Tensors parameters = {full({40, 50}, 1.5, {dtype, device}).transpose(0, 1)};
    for (int size = 0; size < 460; ++size) parameters.push_back(full(size, 1.5, {dtype, device}));
    optim::AdamW optimizer(parameters, {.lr = 0.1, .weight_decay = 0.2});
    take_steps(optimizer, parameters, 5);
    double value = 1.5, first = 0, second = 0;
    for (int step = 1; step <= 5; ++step) {
      first = 0.9 * first + 0.1 * std::pow(value, 3);
      second = 0.999 * second + 0.001 * std::pow(value, 6);
      value = value * 0.98 -
              0.1 * first / (1 - std::pow(0.9, step)) / (std::sqrt(second / (1 - std::pow(0.999, step))) + 1e-8);
    }
    for (const Tensor& p : parameters) CHECK(distance(p, Values(p.numel(), value)) < tolerance);
  }
}

DEVICE_TEST("optimizers: groups, rates and parameters with no gradient") {
  const Tensors p = {ones(1, {.device = device}), ones(1, {DType::bf16, device}), ones(1)};
  optim::SGD optimizer({{{{"a", p[0]}, {"idle", p[2]}}}, {{{"b", p[1]}}, 0.5, 1.0}}, {.lr = 1});
  optimizer.set_lr(0.25);
  take_steps(optimizer, {p[0], p[1]}, 1);
  CHECK(values(p[0]) == Values{0.75});
  CHECK(values(p[1]) == Values{0.75});
  CHECK(values(p[2]) == Values{1});
  optimizer.set_lr(0);
  take_steps(optimizer, p, 1);
  CHECK(values(p[0]) == Values{0.75});
  CHECK_ERROR(optimizer.set_lr(-1), "lr is -1");
  CHECK_ERROR(optim::AdamW(p, {.beta1 = 1}), "betas");
  CHECK_ERROR(optim::SGD(p, {.nesterov = true}), "nesterov");
}

DEVICE_TEST("optimizers: state is saved by name, and follows a model that moves") {
  nn::Linear first(4, 4), second(4, 4);
  optim::AdamW original(first, {.lr = 0.05}), resumed(second);
  take_steps(original, first.parameters(), 3);
  CHECK(original.state_dict().at("weight.step").item<int>() == 3);
  second.load_state_dict(first.state_dict());
  StateDict damaged = original.state_dict();
  damaged.erase("bias.exp_avg");
  CHECK_ERROR(resumed.load_state_dict(damaged), R"("bias.exp_avg" is missing)");
  damaged = original.state_dict();
  damaged["bias.step"] = full({}, -1, {DType::i64});
  CHECK_ERROR(resumed.load_state_dict(damaged), R"("bias.step" is -1)");
  CHECK(resumed.state_dict().size() == 1);
  resumed.load_state_dict(original.state_dict());
  std::erase_if(damaged, [](const auto& entry) { return entry.first.starts_with("bias."); });
  CHECK_ERROR(resumed.load_state_dict(damaged), R"("bias.step" is missing; "bias.exp_avg" is missing)");
  CHECK(resumed.state_dict().size() == 7);
  CHECK_NOTHROW(optim::AdamW(second).load_state_dict(damaged));  // as if the bias had taken no step
  second.to(device);
  second.to(DType::f64);
  take_steps(original, first.parameters(), 3);
  take_steps(resumed, second.parameters(), 3);
  CHECK(distance(second.weight, first.weight) < 1e-6);
}

DEVICE_TEST("optimizers: clip_grad_norm") {
  Tensors p = {zeros(1, {.device = device}), zeros(1, {.device = device}), zeros(1, {.device = device})};
  p[0].set_grad(full(1, 3e30, p[0].options()));
  p[1].set_grad(full(1, -4e30, p[0].options()));
  CHECK(optim::clip_grad_norm(p, 10).item<double>() == doctest::Approx(5e30));
  CHECK(optim::clip_grad_norm(p, 20).item<double>() == doctest::Approx(10));
  CHECK(distance(cat({p[0].grad(), p[1].grad()}, 0), {6, -8}) < 1e-6);
}

DEVICE_TEST("optimizers: a subclass may keep its own parameters") {
  struct Halving : optim::Optimizer {
    explicit Halving(Tensor value) : value(std::move(value)) { set_lr(0.5); }
    void step() override { value.copy_from(value * lr()); }
    Tensor value;
  };
  Halving optimizer(ones(1, {.device = device}));
  optimizer.load_state_dict(optimizer.state_dict());
  optimizer.step();
  CHECK(values(optimizer.value) == Values{0.5});
}
