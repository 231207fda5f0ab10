// Loading a part of a model, choosing what trains, and resuming.
#include "tests/support/folder.hpp"
#include "tests/support/test.hpp"

namespace {

struct Tuned : nn::Module {
  explicit Tuned(Device device = {}) { to(device); }
  void visit(nn::Visitor& visitor) override {
    visitor.module("body.0", body);
    visitor.module("body.norm", norm);
    visitor.module("head", head);
  }
  Tensor operator()(const Tensor& x) const { return head(dropout(norm(body(x)), 0.25, training())); }

  nn::Linear body{3, 4};
  nn::BatchNorm norm{4};
  nn::Linear head{4, 2};
};

nn::Names keys_in(const StateDict& state) {
  nn::Names keys;
  for (const auto& [key, tensor] : state) keys.push_back(key);
  return keys;
}

StateDict prefixed_with(const std::string& prefix, const StateDict& state) {
  StateDict prefixed;
  for (const auto& [key, tensor] : state) prefixed[prefix + key] = tensor;
  return prefixed;
}

void take_tuning_steps(Tuned& model, optim::Optimizer& optimizer, int steps) {
  for (int step = 0; step < steps; ++step) {
    Tape tape;
    optimizer.zero_grad();
    tape.backward(mean(pow(model(randn({8, 3}, model.head.weight.options())), 2)));
    optimizer.step();
  }
}

}  // namespace

DEVICE_TEST("fine-tuning: a load strips a prefix, skips keys, and reports what it has passed over") {
  Tuned published, model(device);
  StateDict file = prefixed_with("base.", published.state_dict());
  file["base.head.weight"] = zeros({9, 4});
  file["pooler.bias"] = zeros(1);
  file.erase("base.body.norm.num_batches_tracked");
  const Tensor head = model.head.bias.clone();
  CHECK_ERROR(model.load_state_dict(file, {.strict = false, .prefix = "bsae."}),
              R"(prefix "bsae.", but no key has it)");
  CHECK_ERROR(model.load_state_dict(file, {.prefix = "base.", .skip = {"head"}}), R"(: "pooler.bias" is unexpected)");
  for (const char* prefix : {"base.", "base"}) {
    const nn::LoadResult result = model.load_state_dict(file, {.prefix = prefix, .skip = {"head", "pooler"}});
    CHECK((result.missing.empty() && result.unexpected.empty()));
  }
  CHECK(identical(model.body.weight, published.body.weight));
  CHECK(identical(model.head.bias, head));

  file.erase("base.head.weight");
  const auto [missing, unexpected] = model.load_state_dict(file, {.strict = false, .prefix = "base."});
  CHECK((missing == nn::Names{"head.weight"} && unexpected == nn::Names{"pooler.bias"}));
  file["head.bias"] = zeros(2);
  CHECK_ERROR(model.load_state_dict(file, {.strict = false, .prefix = "base."}), "with and without the prefix");
}

DEVICE_TEST("fine-tuning: a parameter with no values cannot be read, until all of it is written") {
  Tuned model = build_module({.initialize = false}, [] { return Tuned(); });
  model.to(device);
  model.to(DType::f64);
  const Tensor x = ones({2, 3}, {DType::f64, device});
  model.load_state_dict(Tuned().state_dict(), {.skip = {"head.weight"}});
  CHECK_ERROR(model(x), R"("head.weight" was built with initialize = false)");
  const TemporaryFolder folder;
  CHECK_ERROR(save_safetensors(folder.path / "file", model.state_dict()), "needs to be loaded first");
  model.head.weight.slice(0, 0, 1).fill(0);
  CHECK_ERROR(model(x), "head.weight");
  model.head.weight.slice(0, 1, 2).copy_from(zeros(4));
  CHECK(distance(model(x), model.head.bias.expand({2, 2})) == 0);
}

DEVICE_TEST("fine-tuning: what a constructor computes from a parameter with no values has none either") {
  const auto make = [] { return nn::WeightNorm(nn::Linear(3, 2)); };
  auto layer = build_module({.device = device, .initialize = false}, make);
  const Tensor x = ones({1, 3}, {.device = device});
  layer.load_state_dict(make().state_dict(), {.skip = {"*original0", "*weight_g"}});
  CHECK_ERROR(layer(x), "initialize = false");
  layer.load_state_dict(make().state_dict());
  CHECK_NOTHROW((void)layer(x));

  const auto scaled = build_module({.device = device, .initialize = false}, [] {
    nn::Linear made(3, 2);
    made.weight.copy_from(made.weight * 0.02);
    made.bias.fill(0);
    return made;
  });
  CHECK_ERROR(sum(scaled.weight), R"("weight" was built)");
  CHECK(values(scaled.bias) == Values{0, 0});
}

DEVICE_TEST("fine-tuning: parameters are chosen and frozen by name") {
  Tuned model(device);
  CHECK(keys_in(model.named_parameters({"head", "*.0.w*"})) == nn::Names{"body.0.weight", "head.bias", "head.weight"});
  CHECK(keys_in(model.named_parameters({"!*.bias", "!body.norm"})) == nn::Names{"body.0.weight", "head.weight"});
  CHECK(model.named_parameters({}).empty());
  CHECK_ERROR(model.freeze({"body", "hea"}), R"(freeze: got "hea", but needs a pattern that fits a parameter)");
  CHECK_ERROR(model.named_parameters({"!haed"}), "haed");
  CHECK(model.body.weight.requires_grad());

  optim::AdamW optimizer(model);
  take_tuning_steps(model, optimizer, 1);
  model.freeze();
  model.unfreeze({"head"});
  const Tensor body = model.body.weight.clone(), head = model.head.weight.clone();
  optimizer.step();  // the gradients from before the freeze are gone
  take_tuning_steps(model, optimizer, 2);
  CHECK((identical(model.body.weight, body) && !identical(model.head.weight, head)));

  model.head.bias = model.body.bias;
  CHECK(keys_in(model.named_parameters({"head.bias"})) == nn::Names{"body.0.bias"});
  CHECK_FALSE(model.named_parameters({"!head"}).contains("body.0.bias"));
}

DEVICE_TEST("fine-tuning: groups take lists, and names that repeat") {
  Tuned model(device);
  optim::SGD optimizer(
      {{model.body.named_parameters()}, {model.head.named_parameters(), 0}, {model.norm.parameters()}});
  const Tensor head = model.head.bias.clone();
  take_tuning_steps(model, optimizer, 1);
  CHECK(identical(model.head.bias, head));
  CHECK(keys_in(optimizer.state_dict()) ==
        nn::Names{"0.step", "1.bias.step", "1.step", "1.weight.step", "bias.step", "lr", "weight.step"});
  const optim::ParamGroup listed = {{model.head.weight, model.head.bias}}, named = {{{"b", model.head.bias}}};
  CHECK_ERROR(optim::SGD({listed, named}), "parameter b is in two groups");
}

DEVICE_TEST("fine-tuning: leaves that visit does not list are found") {
  Tuned model(device);
  const Tensor temperature = tensor(0.07, {.device = device}).set_requires_grad();
  Tape tape;
  const Tensor logits = model(ones({2, 3}, {.device = device})), loss = sum(logits / temperature / temperature);
  CHECK(model.unlisted_leaves(sum(logits)).empty());
  const Tensors found = model.unlisted_leaves(loss);
  REQUIRE(found.size() == 1);
  CHECK(&found[0].impl() == &temperature.impl());
  tape.backward(loss);
  CHECK_ERROR(model.unlisted_leaves(loss), "before its backward");
}

DEVICE_TEST("fine-tuning: frozen 16-bit weights keep no wide copies") {
  const Tensor weight = (randn({256, 256}) / 16).to({DType::bf16, device});
  for (const bool convolves : {false, true}) {
    const auto gradient = [&](const Tensor& w, int64_t& kept) {
      const Tensor x = ones({1, 256}, {.device = device}).set_requires_grad();
      const int64_t before = memory_stats(device).in_use;
      Tape tape;
      Tensor y = x;
      for (int layer = 0; layer < 6; ++layer) {
        y = convolves ? conv1d(ops::unsqueeze(y, 2), ops::unsqueeze(w, 2)).reshape({1, 256}) : linear(y, w);
      }
      kept = memory_stats(device).in_use - before;
      return tape.gradients(sum(y), {x})[0];
    };
    int64_t kept = 0;
    const Tensor expected = gradient(weight.to(DType::f32), kept);
    CHECK(identical(gradient(weight, kept), expected));
    CHECK(kept < weight.numel());
  }
  const auto layers = [&](const Tensor& x) { return sin(linear(x, weight.slice(0, 0, 2).slice(1, 0, 3))); };
  CHECK(gradcheck(layers, randn({2, 3}, {.device = device}), {.order = 2}));
}

DEVICE_TEST("fine-tuning: a training file resumes bit for bit, or changes nothing") {
  const TemporaryFolder folder;
  const fs::path file = folder.path / "training.safetensors";
  for (const DType dtype : {DType::f32, DType::bf16}) {
    Tuned first(device), second(device);
    first.to(dtype), second.to(dtype);
    optim::AdamW optimizer(first), resumed(second);
    take_tuning_steps(first, optimizer, 3);
    nn::save_training(file, first, optimizer, {{"step", "3"}});
    take_tuning_steps(first, optimizer, 3);

    const Tensor before = second.head.weight.clone();
    optim::SGD other(second, {.momentum = 0.9});
    CHECK_ERROR(nn::load_training(file, second, other), "momentum_buffer");
    CHECK_ERROR(nn::load_training(file, second.head, resumed), R"("weight" is missing)");
    CHECK((identical(second.head.weight, before) && resumed.state_dict().size() == 1));

    CHECK(nn::load_training(file, second, resumed).at("step") == "3");
    take_tuning_steps(second, resumed, 3);
    CHECK(identical(second.parameters(), first.parameters()));
    CHECK(identical(second.norm.running_var, first.norm.running_var));

    second.load_state_dict(load_safetensors(file), {.prefix = "model.", .skip = {"optimizer", "random"}});
    CHECK(values(second.norm.num_batches_tracked) == Values{3});
    save_safetensors(file, first.state_dict());
    CHECK_ERROR(nn::load_training(file, second, resumed), "needs to be a file of save_training");
  }
}

CPU_TEST("fine-tuning: a stored training file opens") {
  nn::Linear model(2, 1);
  optim::AdamW optimizer(model);
  CHECK(nn::load_training(NORMA_SOURCE_DIR "/tests/files/training.safetensors", model, optimizer).at("step") == "1");
  CHECK(distance(model.weight, Values{-0.5, -0.5}) < 1e-6);
  CHECK(distance(optimizer.state_dict().at("weight.exp_avg"), Values{0.1, 0.2}) < 1e-6);
  CHECK((optimizer.lr() == 0.5 && values(rng_state(Device::cpu())) == Values{7, 0}));
}

DEVICE_TEST("fine-tuning: x += y makes a new tensor, and refuses to lose an update") {
  const auto chain = [](Tensor x) {
    const Tensor first = x;
    x += sin(x), x *= first, x -= 2, x /= 3;
    return x;
  };
  const Tensor x = randn(3, {DType::f64, device});
  CHECK(identical(chain(x), ((x + sin(x)) * x - 2) / 3));
  CHECK(gradcheck(chain, x, {.order = 2}));

  Tuned model(device);
  for (Tensor& parameter : model.parameters()) CHECK_ERROR(parameter += 1, "write x.copy_from(x + y)");
  Tensor own = x.clone().set_requires_grad();
  own.set_grad(x);
  CHECK_ERROR(own -= own.grad(), "-=: got a parameter");
}

DEVICE_TEST("fine-tuning: vector_norm takes zeros and extremes, and one_hot checks its indices") {
  const Tensor x = tensor({{0, 0}, {3e30, 4e30}, {3e-30, -4e-30}}, {.device = device}).set_requires_grad();
  Tape tape;
  const Tensor lengths = ops::vector_norm(x, 1);
  CHECK(distance(lengths / tensor({1, 1e30, 1e-30}, x.options()), Values{0, 5, 5}) < 1e-6);
  const Tensor slope = tape.gradients(sum(lengths), {x}, {.record = true})[0];
  CHECK(distance(slope, Values{0, 0, 0.6, 0.8, 0.6, -0.8}) < 1e-6);
  CHECK(values(tape.gradients(sum(slope.slice(0, 0, 1)), {x})[0].slice(0, 0, 1)) == Values{0, 0});

  CHECK_ERROR(ops::one_hot(tensor({3}, {DType::i64, device}), 3), "got index 3, but needs one in [0, 3)");
  CHECK_ERROR(ops::one_hot(x, 3), "one_hot: indices is f32");
  CHECK_ERROR(ops::one_hot(tensor({0}, {DType::i64, device}), 0), "got 0 classes");
  CHECK((tensor(0.07).shape() == Shape() && tensor({0.07}).shape() == Shape(1)));
}
