// Lists of modules, and models that are built on a device, in a dtype or with no initial values.
#include "tests/support/test.hpp"

namespace {

struct GainedLinear : nn::Module {
  explicit GainedLinear(int64_t width) : project(width, width), table(ops::normal_parameter({3, width}, 0.02)) {}
  void visit(nn::Visitor& visitor) override {
    visitor.module("project", project);
    visitor.parameter("table", table);
    visitor.parameter("gain", gain);
    visitor.buffer("positions", positions);
  }
  Tensor operator()(const Tensor& x, double shift) const { return project(x) * gain + shift; }

  nn::Linear project;
  Tensor table, gain = rand(1).set_requires_grad(), positions = arange(3, {DType::i64});
};

struct EveryLayer : nn::Module {
  EveryLayer() {
    others.add(nn::Conv2d(2, 4, 3));
    others.add(nn::Linear(0, 3));
    others.add(nn::MultiheadAttention(8, 2));
    others.add(nn::LayerNorm(8));
    head.weight = embed.weight;
  }
  void visit(nn::Visitor& visitor) override {
    visitor.module("embed", embed);
    visitor.module("layers", layers);
    visitor.module("others", others);
    visitor.module("head", head);
  }
  nn::Embedding embed{50, 8};
  nn::ModuleList<GainedLinear> layers{2, 8};
  nn::ModuleList<> others;
  nn::Linear head{8, 50};
};

void check_same_state(nn::Module& actual, nn::Module& expected) {
  const StateDict state = actual.state_dict();
  REQUIRE(state.size() == expected.state_dict().size());
  for (const auto& [name, tensor] : expected.state_dict()) {
    const std::string& key = name;  // INFO is a lambda, which cannot capture a binding
    INFO(key);
    CHECK(state.at(name).device() == tensor.device());
    CHECK(state.at(name).requires_grad() == tensor.requires_grad());
    CHECK(identical(state.at(name), tensor));
  }
}

}  // namespace

DEVICE_TEST("module list: has PyTorch's names, and gives its layers with their type") {
  EveryLayer first;
  const GainedLinear* address = &first.layers[1];
  EveryLayer model = std::move(first);
  CHECK(model.layers.add(GainedLinear(8)).project.weight.defined());
  CHECK(&model.layers[1] == address);
  CHECK(model.state_dict().at("layers.2.project.weight").data_ptr() == model.layers[2].project.weight.data_ptr());
  CHECK(model.state_dict().contains("others.2.out_proj.bias"));
  CHECK_FALSE(identical(model.layers[0].table, model.layers[1].table));

  model.to(device);
  model.train(false);
  Tape tape;
  Tensor x = ones({2, 8}, {.device = device});
  for (const GainedLinear& layer : std::as_const(model.layers)) x = layer(x, 1);
  tape.backward(sum(x));
  for (GainedLinear& layer : model.layers) CHECK((layer.gain.grad().defined() && !layer.training()));
  CHECK_ERROR(model.layers[3], "got index 3, but needs one below its size of 3");
  CHECK_ERROR(nn::ModuleList<nn::ReLU>(-1), "a count of -1");
}

CPU_TEST("building: random parameters are the CPU's next numbers") {
  manual_seed(3);
  const Tensor uniform = rand({5, 7}) * (2 / std::sqrt(7.0)) - 1 / std::sqrt(7.0), normal = randn({4, 6});
  manual_seed(3);
  CHECK(identical(nn::Linear(7, 5, {.bias = false}).weight, uniform));
  CHECK(identical(nn::Embedding(4, 6).weight, normal));
  CHECK_ERROR(ops::uniform_parameter(3, -1), "the bound is -1");
  CHECK_ERROR(ops::normal_parameter(3, kNan), "the deviation is nan");
}

DEVICE_TEST("building: a seed gives the model that it gives with to(), and the same numbers after it") {
  for (const DType dtype : kFloats) {
    manual_seed(5);
    EveryLayer moved;
    moved.to(device);
    moved.to(dtype);
    const Tensors states = {rng_state(Device::cpu()), rng_state(device)};
    for (const bool initialize : {true, false}) {
      manual_seed(5);
      EveryLayer built = ops::build_module({dtype, device, initialize}, [] { return EveryLayer(); });
      CHECK(identical({rng_state(Device::cpu()), rng_state(device)}, states));
      CHECK(built.head.weight.data_ptr() == built.embed.weight.data_ptr());
      CHECK(identical(built.layers[1].gain, moved.layers[1].gain));
      if (!initialize) built.load_state_dict(moved.state_dict());
      check_same_state(built, moved);
    }
  }
}

DEVICE_TEST("building: with no initial values, it takes only the parameters' memory") {
  const int64_t before = memory_stats(device).in_use;
  reset_peak_memory(device);
  const auto layer = ops::build_module({DType::bf16, device, false}, [] { return nn::Linear(512, 512); });
  CHECK(memory_stats(device).peak - before < 512 * 512 * 3);
}

DEVICE_TEST("building: the options end with the call, also if it throws") {
  const auto outer = ops::build_module({DType::f16, device}, [] {
    CHECK(ops::build_module({DType::f64}, [] { return nn::Linear(2, 2); }).weight.dtype() == DType::f64);
    nn::Linear layer(2, 2);
    CHECK(layer.weight.dtype() == DType::f16);
    return layer;
  });
  CHECK_ERROR(ops::build_module({DType::bf16, device}, [] { return nn::Linear(-1, 2); }), "-1 inputs");
  CHECK_ERROR(ops::build_module({DType::i64}, [] { return nn::Linear(2, 2); }), "build_module: got dtype i64");
  const nn::Linear plain(2, 2);
  CHECK((plain.weight.dtype() == DType::f32 && plain.weight.device() == Device::cpu()));
}

DEVICE_TEST("building: a load shares the entries that fit, and copies the others") {
  EveryLayer source;
  source.to(device);
  source.layers[1].table = source.layers[0].table;
  StateDict state = source.state_dict();
  state["head.bias"] = state["head.bias"].to(DType::f64);
  state["layers.0.project.weight"] = state["layers.0.project.weight"].transpose(0, 1).clone().transpose(0, 1);

  EveryLayer model = ops::build_module({.device = device, .initialize = false}, [] { return EveryLayer(); });
  const Tensor handle = model.embed.weight;
  model.load_state_dict(state, {.share = true});
  check_same_state(model, source);
  CHECK(handle.data_ptr() == source.embed.weight.data_ptr());
  CHECK(model.head.weight.data_ptr() == handle.data_ptr());
  CHECK(model.layers[0].project.weight.is_contiguous());
  CHECK(model.layers[0].table.data_ptr() != model.layers[1].table.data_ptr());
}
