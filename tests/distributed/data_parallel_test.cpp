#include "tests/distributed/world_test.hpp"

namespace {

using distributed::DataParallel;
using distributed::World;

nn::Sequential make_network(int seed, const TensorOptions& options) {
  manual_seed(seed);
  nn::Sequential model(nn::Linear(6, 16), nn::LayerNorm(16), nn::GELU(), nn::Linear(16, 16), nn::RMSNorm(16),
                       nn::SiLU(), nn::Linear(16, 16), nn::Linear(16, 3));
  static_cast<nn::Linear&>(model[6]).weight = static_cast<nn::Linear&>(model[3]).weight;
  model.to(options.dtype);
  model.to(options.device);
  return model;
}

/// Loose tensors that start at `value`.
struct Parts : nn::Module {
  explicit Parts(double value, Device device = {}) {
    for (Tensor* part : {&shared, &rare, &idle}) *part = full(2, value, {.device = device}).set_requires_grad();
    frozen = full(2, value, {.device = device});
    count = full({}, value, {DType::i64, device});
  }
  void visit(nn::Visitor& visitor) override {
    visitor.parameter("shared", shared);
    visitor.parameter("rare", rare);
    visitor.parameter("idle", idle);
    visitor.parameter("frozen", frozen);
    visitor.buffer("count", count);
  }
  Tensor shared, rare, idle, frozen, count;
};

/// Trains `model` on this rank's shares and `whole` on the whole batches, some too short to reach each rank.
template <class Optimizer, class Config>
void check_training(const World& world, const Config& config, int64_t bucket_bytes, bool in_graphs) {
  const TensorOptions options{DType::f64, world.device()};
  nn::Sequential model = make_network(world.rank(), options), whole = make_network(0, options);
  DataParallel parallel(world, model, {bucket_bytes});
  Optimizer optimizer(model, config), whole_optimizer(whole, config);
  Tensor x = empty({13, 6}, options), labels = empty(13, {DType::i64, world.device()});
  const auto loss_of = [&](const nn::Sequential& network, int64_t begin, int64_t end) {
    return cross_entropy(network(x.slice(0, begin, end)), labels.slice(0, begin, end));
  };
  const auto step = [&](int64_t count) {
    const distributed::Share share = world.share(count);
    optimizer.zero_grad();
    Tape tape;
    parallel.backward(tape, share.size() > 0 ? loss_of(model, share.begin, share.end) : Tensor(), share.weight);
    optimizer.step();
  };
  std::map<int64_t, Graph> graphs;
  for (int i = 0; i < 20; ++i) {
    const int64_t count = std::array{13, 12, 1, 2, 7}[i % 5];
    x.copy_from(randn(x.shape(), options));
    labels.copy_from(argmax(x.slice(1, 0, 3), 1));
    in_graphs ? graphs.try_emplace(count, [&, count] { step(count); }).first->second() : step(count);

    whole_optimizer.zero_grad();
    Tape tape;
    tape.backward(loss_of(whole, 0, count));
    whole_optimizer.step();
  }
  const StateDict expected = whole.state_dict(), first = make_network(0, options).state_dict();
  for (const auto& [name, tensor] : model.state_dict()) {
    CHECK(max(abs(tensor - expected.at(name))).template item<double>() < 1e-10);
    CHECK(distance(tensor, first.at(name)) > 1e-3);
    CHECK(is_same_on_all_ranks(world, tensor));
  }
}

}  // namespace

CPU_TEST("a backward pass's hook: each leaf is reported once, as soon as its gradient is whole") {
  const Tensor a = full({}, 2).set_requires_grad(), b = full({}, 3).set_requires_grad();
  const Tensor aside = ones({}).set_requires_grad();
  Tape tape;
  const Tensor unused = aside * 2, square = a * a;
  Values seen;
  const auto note = [&](const Tensor& leaf) {
    for (const Tensor& tensor : {leaf, a}) seen.push_back(tensor.grad().defined() ? tensor.grad().item<double>() : -1);
  };
  tape.backward_with(square * b * a, {.hook = note});
  CHECK(seen == Values{8, 12, 36, 36, -1, 36});
}

WORLD_TEST("data parallel: the ranks get the weights of one process on the whole batch") {
  // AdamW would hide a gradient that is off by a factor.
  check_training<optim::SGD>(world, optim::SGDConfig{.lr = 0.05, .momentum = 0.5}, 1 << 20, false);
  check_training<optim::AdamW>(world, optim::AdamWConfig{.lr = 0.01}, 200, false);
}

WORLD_TEST("data parallel: a Graph holds the exchange") {
  check_training<optim::SGD>(world, optim::SGDConfig{.lr = 0.05, .momentum = 0.5}, 200, true);
}

WORLD_TEST("data parallel: 16-bit micro-batches add up, and a loss scale is taken out") {
  Parts model(1, world.device());
  model.to(DType::bf16);
  DataParallel parallel(world, model, {.loss_scale = 64});
  const Autocast autocast(DType::f16);
  for (int batch = 0; batch < 300; ++batch) {
    Tape tape;
    parallel.backward(tape, matmul(model.shared, model.frozen));
  }
  CHECK(values(model.shared.grad()) == Values{300, 300});
}

WORLD_TEST("data parallel: a parameter has a gradient if any rank used it") {
  for (const int64_t bucket_bytes : {1, 1000}) {
    Parts model(world.rank() + 5, world.device());
    DataParallel parallel(world, model, {bucket_bytes});
    for (const auto& [name, tensor] : model.state_dict()) CHECK(values(tensor) == Values(tensor.numel(), 5));
    Tape tape;
    const Tensor loss = sum(model.shared * model.frozen) * (world.rank() + 1);
    parallel.backward(tape, world.rank() == world.size() - 1 ? loss + sum(model.rare) * world.size() : loss);
    CHECK(distance(model.shared.grad(), Values(2, 2.5 * (world.size() + 1))) < 1e-6);
    CHECK(distance(model.rare.grad(), Values{1, 1}) < 1e-6);
    CHECK_FALSE(model.idle.grad().defined());
    CHECK_FALSE(model.frozen.grad().defined());
  }
}

WORLD_TEST("data parallel: gradients add up over micro-batches, in any dtype") {
  for (const DType dtype : kFloats) {
    Parts model(1, world.device());
    model.to(dtype);
    model.rare = ones(3, {DType::f64, world.device()}).set_requires_grad();
    DataParallel parallel(world, model);
    Tape tape;
    const auto loss = [&] { return sum(model.shared).to(DType::f64) * (2 * world.rank() + 1) + sum(model.rare); };
    tape.backward(loss());
    parallel.backward(tape, loss());
    const Tensor kept = model.shared.grad();
    parallel.backward(tape, loss());
    CHECK(distance(kept, Values(2, 2 * world.size())) < 1e-6);
    CHECK(distance(model.shared.grad(), Values(2, 3 * world.size())) < 1e-6);
    CHECK(distance(model.rare.grad(), Values{3, 3, 3}) < 1e-12);
    CHECK(model.shared.grad().dtype() == dtype);
  }
}

WORLD_TEST("data parallel: a rank of weight 0 adds nothing, not even NaN") {
  Parts model(1, world.device());
  DataParallel parallel(world, model);
  const bool counts = world.rank() == 0;
  if (!counts) model.shared.set_grad(full(2, kNan, model.shared.options()));
  Tape tape;
  parallel.backward(tape, sum(model.shared) * (counts ? 3 : kNan), counts ? 0.5 : 0);
  CHECK(values(model.shared.grad()) == Values{1.5, 1.5});
}

CPU_TEST("data parallel: models that differ are an error on all ranks") {
  const World world(Device::cpu());
  const auto error_after = [&](const std::function<void(Parts&)>& change) {
    Parts model(world.rank());
    if (world.rank() == world.size() - 1) change(model);
    std::string message = error_of([&] { DataParallel(world, model); });
    CHECK(model.count.item<int>() == world.rank());
    return message;
  };
  const auto check = [&](const std::function<void(Parts&)>& change, const char* text) {
    const std::string message = error_after(change);
    CHECK_MESSAGE(message.find(world.size() > 1 ? text : "no error") != std::string::npos, message);
  };
  check([](Parts& model) { model.frozen = ones(3); }, R"(has "frozen" as f32 [3], not trained where rank 0 has)");
  check([](Parts& model) { model.to(DType::f64); }, R"("shared" as f64 [2] where rank 0 has "shared" as f32 [2])");
  check([](Parts& model) { model.idle = {}; }, R"(where rank 0 has "idle")");
  check([](Parts& model) { model.idle.set_requires_grad(false); }, "not trained");
  check([](Parts& model) { model.idle = model.rare; }, R"(tied to "rare")");
}

CPU_TEST("data parallel: misuse is an error") {
  const World world(Device::cpu());
  Parts model(1);
  CHECK_ERROR(DataParallel(world, model, {0}), "bucket_bytes");
  DataParallel parallel(world, model, {1});
  Tape tape;
  CHECK_ERROR(parallel.backward(tape, sum(model.shared), kNan), "finite");
  CHECK_ERROR(parallel.backward(tape, {}), "undefined");

  // An inner tape that reaches a parameter after the outer one is done with it.
  const Tensor early = record("recomputed", ones({}), {model.shared}, [&](const Tensor&) {
    Tape inner;
    inner.backward(sum(model.idle));
    return Tensors{Tensor()};
  });
  CHECK_ERROR(parallel.backward(tape, early * sum(model.idle), 0.5), R"("idle" got more gradient after it was sent)");

  model.frozen.set_requires_grad();
  CHECK_ERROR(parallel.backward(tape, sum(model.shared)), "make a new DataParallel");
}
