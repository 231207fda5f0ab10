// A subclass of Optimizer with a rule of its own, the schedule, and the average of weights.
#include <numbers>

#include "tests/support/folder.hpp"
#include "tests/support/test.hpp"

namespace {

/// As in docs/guide/training.md.
class Lion : public optim::Optimizer {
 public:
  Lion(std::vector<optim::ParamGroup> groups, double lr, double weight_decay)
      : Optimizer("Lion", std::move(groups), lr, weight_decay, {"exp_avg"}) {}

  void step() override {
    update_each_parameter([](optim::ParamUpdate& p) {
      Tensor& average = p.moments[0];
      const Tensor blend = 0.9 * average + 0.1 * p.grad;
      const Tensor sign = (blend > 0).to(blend.dtype()) - (blend < 0);
      p.value = p.value - p.lr * (sign + p.weight_decay * p.value);
      average = 0.99 * average + 0.01 * p.grad;
    });
  }
};

/// Takes its rule as an argument. A moment named "rows" has one value for each row.
struct AnyRule : optim::Optimizer {
  using Rule = std::function<void(optim::ParamUpdate&)>;
  AnyRule(const Tensor& parameter, std::vector<std::string> moments, Rule rule)
      : Optimizer(
            "AnyRule", {{{{"w", parameter}}}}, 0.125, 0, std::move(moments),
            [](std::string_view moment, const Tensor& p) { return moment == "rows" ? Shape(p.size(0)) : p.shape(); }),
        rule(std::move(rule)) {}
  void step() override { update_each_parameter(rule); }
  using Optimizer::optimized_parameters;
  Rule rule;
};

/// Trains a layer with Lion on a schedule, and averages it.
struct LionRun {
  LionRun(const TensorOptions& options, int seed)
      : model((manual_seed(seed), ops::build_module({options.dtype, options.device}, [] { return nn::Linear(6, 3); }))),
        x(cos(arange(24)).reshape({4, 6}).to(options.dtype).to(options.device)) {}

  void step() {
    optimizer.zero_grad();
    Tape tape;
    tape.backward(sum(pow(model(x), 2)));
    optimizer.step();
    average.step();
  }
  void train(int first, int last, const std::function<void()>& take_step) {
    for (int i = first; i < last; ++i) {
      optimizer.set_lr(optim::CosineSchedule{0.02, 2, 12}(i));
      average.set_decay((1.0 + i) / (10.0 + i));
      take_step();
    }
  }
  void save(const fs::path& folder) {
    save_safetensors(folder / "model", model.state_dict());
    save_safetensors(folder / "optimizer", optimizer.state_dict());
    save_safetensors(folder / "average", average.state_dict());
  }
  void load(const fs::path& folder) {
    model.load_state_dict(load_safetensors(folder / "model"));
    optimizer.load_state_dict(load_safetensors(folder / "optimizer"));
    average.load_state_dict(load_safetensors(folder / "average"));
  }
  Tensors state() {
    Tensors all;
    for (const StateDict& part : {model.state_dict(), optimizer.state_dict(), average.state_dict()}) {
      for (const auto& [name, tensor] : part) all.push_back(tensor);
    }
    return all;
  }

  nn::Linear model;
  Tensor x;
  Lion optimizer{{{model.named_parameters()}}, 0, 0.1};
  optim::WeightAverage average{model};
};

}  // namespace

DEVICE_TEST("own optimizer: Lion follows a plain loop, in each group") {
  for (const DType dtype : {DType::f64, DType::f32}) {
    const TensorOptions options{dtype, device};
    Tensors p = {randn({5, 4}, options).transpose(0, 1), randn(7, options), ones(1, options)};
    Lion optimizer({{{{"a", p[0]}, {"idle", p[2]}}}, {{{"b", p[1]}}, 0.5, 0.0}}, 0.1, 0.3);
    std::vector<Values> expected = {values(p[0]), values(p[1])}, averages = {Values(20), Values(7)};
    for (int step = 0; step < 8; ++step) {
      for (int i = 0; i < 2; ++i) {
        p[i].set_grad(randn(p[i].shape(), options));
        const Values grad = values(p[i].grad());
        for (std::size_t j = 0; j < grad.size(); ++j) {
          const double sign = std::copysign(1, 0.9 * averages[i][j] + 0.1 * grad[j]);
          expected[i][j] -= i == 0 ? 0.1 * (sign + 0.3 * expected[i][j]) : 0.05 * sign;
          averages[i][j] = 0.99 * averages[i][j] + 0.01 * grad[j];
        }
      }
      optimizer.step();
    }
    const double tolerance = dtype == DType::f64 ? 1e-14 : 1e-6;
    const StateDict state = optimizer.state_dict();
    CHECK(distance(p[0], expected[0]) < tolerance);
    CHECK(distance(p[1], expected[1]) < tolerance);
    CHECK(distance(state.at("a.exp_avg"), averages[0]) < tolerance);
    CHECK(state.at("b.step").item<int>() == 8);
    CHECK(values(p[2]) == Values{1});
    CHECK_FALSE(state.contains("idle.step"));
  }
}

DEVICE_TEST("own optimizer: Lion and the average give the same bits in a Graph, and after a save and a load") {
  for (const DType dtype : kFloats) {
    const TemporaryFolder folder;
    LionRun plain({dtype, device}, 1), graphed({dtype, device}, 1), resumed({dtype, device}, 2);
    Graph graph([&] { graphed.step(); });
    plain.train(0, 12, [&] { plain.step(); });
    graphed.train(0, 5, std::ref(graph));
    graphed.save(folder.path);
    graphed.train(5, 12, std::ref(graph));
    CHECK(identical(graphed.state(), plain.state()));

    resumed.load(folder.path);
    resumed.train(5, 12, [&] { resumed.step(); });
    CHECK(identical(resumed.state(), plain.state()));
    graphed.load(folder.path);
    graphed.train(5, 12, std::ref(graph));
    CHECK(identical(graphed.state(), plain.state()));
  }
}

DEVICE_TEST("own optimizer: small steps of a 16-bit parameter add up, from values that the user has written too") {
  for (const DType dtype : {DType::bf16, DType::f16}) {
    Tensor p = ones(2, {dtype, device});
    p.set_grad(p.clone());
    Lion optimizer({{{{"p", p}}}}, 1e-4, 0);
    for (int i = 0; i < 50; ++i) optimizer.step();
    p.slice(0, 0, 1).fill(0.5);
    for (int i = 0; i < 50; ++i) optimizer.step();
    CHECK(distance(optimizer.state_dict().at("p.master"), {0.495, 0.99}) < 1e-5);
    CHECK(identical(p, tensor({0.495, 0.99}, p.options())));
  }
}

DEVICE_TEST("own optimizer: a rule sees the step's number, keeps old values, and has moments of other shapes") {
  Tensor w = zeros({2, 3}, {.device = device});
  w.set_grad(ones({2, 3}, w.options()));
  const auto rule = [](optim::ParamUpdate& p) {
    p.moments[1] = p.moments[0];
    p.moments[0] = p.value;
    p.moments[2].copy_from(p.moments[2] + sum(p.grad, 1));
    p.value = p.value + p.step;
  };
  AnyRule optimizer(w, {"last", "before", "rows"}, rule), other(w, {"last", "before", "rows"}, rule);
  Graph step([&] { optimizer.step(); });
  for (int i = 0; i < 4; ++i) step();
  other.load_state_dict(optimizer.state_dict());
  const StateDict state = other.state_dict();
  CHECK(values(w) == Values(6, 10));
  CHECK(values(state.at("w.last")) == Values(6, 6));
  CHECK(values(state.at("w.before")) == Values(6, 3));
  CHECK(values(state.at("w.rows")) == Values(2, 12));
  CHECK(optimizer.optimized_parameters().at("w").data_ptr() == w.data_ptr());
}

DEVICE_TEST("own optimizer: a rule's mistakes are reported") {
  Tensor w = ones(2, {.device = device});
  w.set_grad(w.clone());
  using Update = optim::ParamUpdate;
  CHECK_ERROR(AnyRule(w, {}, [](Update& p) { p.value = sum(p.value); }).step(), "value of w with shape []");
  CHECK_ERROR(AnyRule(w, {"m"}, [](Update& p) { p.moments[0] = {}; }).step(), "the m of w undefined");
  CHECK_ERROR(AnyRule(w, {"m"}, [](Update& p) { p.moments.clear(); }).step(), "0 moments for w, but needs 1");
  CHECK_ERROR(AnyRule(w, {"step"}, [](Update& /*p*/) {}).step(), "names that differ");
  CHECK_ERROR(AnyRule(w, {}, {}).step(), "an empty function");
  CHECK(values(w) == Values{1, 1});

  Tensor loose = ones(2, w.options()).set_requires_grad();
  Tape tape;
  const Tensor loss = sum(loose * loose);
  loose.set_grad(w);
  AnyRule(loose, {}, [](Update& p) { p.value = p.value + 1; }).step();
  CHECK_ERROR(tape.backward(loss), "changed in place");
}

CPU_TEST("schedule: rises in a line, and falls along a cosine") {
  const optim::CosineSchedule schedule = {.peak_lr = 2, .warmup_steps = 4, .total_steps = 10, .final_lr = 1};
  Values rates;
  for (const int step : {0, 1, 4, 6, 7, 10, 99}) rates.push_back(schedule(step));
  CHECK(distance(rates, {0, 0.5, 2, 1.75, 1.5, 1, 1}) < 1e-15);
  CHECK(optim::CosineSchedule{0.3, 0, 7}(3) == 0.3 * (1 + std::cos(std::numbers::pi * (3.0 / 7))) / 2);
  CHECK(optim::CosineSchedule{1, 5, 5}(5) == 0);
  CHECK_ERROR(schedule(-1), "got step -1");
  CHECK_ERROR((optim::CosineSchedule{1, 6, 5}(0)), "6 warmup_steps and 5 total_steps");
  CHECK_ERROR(optim::CosineSchedule{}(0), "0 total_steps");
}

DEVICE_TEST("average: follows a plain loop, also where its steps are too small for 16 bits") {
  for (const DType dtype : kFloats) {
    Tensor w = zeros({50, 30}, {dtype, device}).transpose(0, 1), count = zeros(1, {DType::i64, device});
    const Tensor mask = tensor({-kInf, 0.1}, w.options());
    optim::WeightAverage average({{"w", w}, {"tied", w}, {"count", count}, {"mask", mask}}, 0.999);
    CHECK(identical(average.weights().at("w"), w));
    w.copy_from(randn(w.shape()));
    Values expected = values(w);
    average.step();
    w.copy_from(w + 0.5);
    count.fill(3);
    const Values target = values(w);
    for (int step = 0; step < 30; ++step) {
      average.step();
      for (std::size_t i = 0; i < target.size(); ++i) expected[i] = 0.999 * expected[i] + 0.001 * target[i];
    }
    const StateDict weights = average.weights();
    CHECK(distance(weights.at("w"), expected) < (dtype == DType::f64 ? 1e-14 : 2e-6));
    CHECK(weights.at("tied").data_ptr() == weights.at("w").data_ptr());
    CHECK(values(weights.at("mask")) == values(mask));
    CHECK(weights.at("count").item<int>() == 3);
    CHECK(values(w) == target);
    CHECK(average.state_dict().size() == 5);
    CHECK_ERROR(average.set_decay(1.5), "the decay is 1.5");
  }
}

DEVICE_TEST("average: follows a model that moves, and loads into another") {
  nn::Linear model(3, 2), copy(3, 2);
  optim::WeightAverage average(model, 0.75);
  model.weight.fill(4);
  average.step();
  model.to(device);
  model.to(DType::bf16);
  model.weight.fill(8);
  average.step();
  copy.load_state_dict(average.weights());
  CHECK(values(copy.weight) == Values(6, 5));
}

DEVICE_TEST("own optimizer: an Autocast does not reach into the rule") {
  struct Squaring : optim::Optimizer {
    explicit Squaring(const Tensor& parameter) : Optimizer("Squaring", {{{{"p", parameter}}}}, 1, 0, {}) {}
    void step() override {
      update_each_parameter([](optim::ParamUpdate& p) { p.value = matmul(p.value, p.value); });
    }
  };
  Tensor parameter = full({1, 1}, 1001, {.device = device});
  parameter.set_grad(ones({1, 1}, parameter.options()));
  const Autocast autocast(DType::bf16);
  Squaring(parameter).step();
  CHECK(parameter.item<int>() == 1001 * 1001);
}
