#include "tests/support/test.hpp"

namespace {

/// A user's own layer, with a weight of three axes.
struct Mixer : nn::Module {
  void visit(nn::Visitor& visitor) override {
    visitor.parameter("weight", weight);
    visitor.buffer("shift", shift);
    visitor.buffer("count", count, false);
  }
  Tensor with_weight(const Tensor& x, const Tensor& w) const { return matmul(x, w) + shift; }
  Tensor operator()(const Tensor& x) const { return with_weight(x, weight); }
  Tensor weight = randn({2, 6, 3}).set_requires_grad();
  Tensor shift = randn(3), count = zeros({}, {DType::i64});
};

std::string names_of(const StateDict& state) {
  std::string names;
  for (const auto& entry : state) names += entry.first + " ";
  return names;
}

template <class Layer>
Layer randomised(Layer layer, Device device) {
  for (Tensor& parameter : layer.parameters()) parameter.copy_from(rand(parameter.shape()) + 0.5);
  layer.to(device);
  return layer;
}

}  // namespace

DEVICE_TEST("layers: each passes gradcheck") {
  const Tensor x = randn({4, 6}, {.device = device});
  CHECK(gradcheck(randomised(nn::Linear(6, 3), device), x));
  CHECK(gradcheck(randomised(nn::Linear(6, 3, {.bias = false}), device), x));
  CHECK(gradcheck(randomised(nn::LayerNorm(6), device), x));
  CHECK(gradcheck(randomised(nn::LayerNorm({4, 6}, {.bias = false, .weight_offset = 1}), device), x));
  CHECK(gradcheck(randomised(nn::RMSNorm(6, {.memory_efficient = true}), device), x));
  CHECK(gradcheck(nn::RMSNorm(6, {.affine = false}), x));
  CHECK(gradcheck(nn::L2Norm({.dim = 0}), x));
  CHECK(gradcheck(randomised(nn::GroupNorm(2, 6), device), x));
  CHECK(gradcheck(randomised(nn::WeightNorm(nn::Linear(6, 3)), device), x));
  CHECK(gradcheck(nn::Sequential(nn::ReLU(), nn::Linear(6, 6), nn::GELU(), nn::SiLU(), norma::tanh), x));

  auto group = randomised(
      nn::GroupNorm(2, 6, {.zero_padding = true, .channels_last = true, .activation = Activation::silu}), device);
  CHECK(gradcheck(group,
                  {randn({2, 4, 6}, x.options()), tensor({{0, 0, 1, 0}, {0, 0, 1, 1}}, {DType::boolean, device})},
                  [&](const Tensors& t) { return group(t[0], t[1]); }));
  auto layer = randomised(nn::LayerNorm(6), device);
  CHECK(gradcheck(layer, {x, x * x}, [&](const Tensors& t) { return layer(t[0], t[1]).out; }));
  auto rms = randomised(nn::RMSNorm(6), device);
  CHECK(gradcheck(rms, {x, x * x}, [&](const Tensors& t) { return rms(t[0], t[1]).out; }));
}

CPU_TEST("layers: their options reach the functions") {
  const Tensor x = randn({4, 6});
  CHECK(identical(nn::LayerNorm(6, {.eps = 0.5, .weight_offset = 1})(x), layer_norm(x, 6, ones(6), {}, {.eps = 0.5})));
  CHECK(identical(nn::LayerNorm(6, {.out_dtype = DType::bf16})(x), nn::LayerNorm(6)(x).to(DType::bf16)));
  CHECK(identical(nn::RMSNorm(6, {.out_dtype = DType::f16})(x), nn::RMSNorm(6)(x).to(DType::f16)));
  CHECK(identical(nn::RMSNorm(6, {.eps = 0.5, .weight_offset = 1})(x), rms_norm(x, 6, ones(6), {.eps = 0.5})));
  CHECK(identical(nn::GroupNorm(2, 6, {.eps = 0.5, .activation = Activation::silu})(x),
                  group_norm(x, 2, ones(6), {}, {.eps = 0.5, .activation = Activation::silu})));
  CHECK(max(abs(nn::Linear(100, 100).weight)).item<double>() == doctest::Approx(0.1).epsilon(0.001));
  CHECK_ERROR(nn::GroupNorm(4, 6), "got 4 groups");
  CHECK_ERROR(nn::GroupNorm(2, 4, {.affine = false})(x), "needs 4 channels");
  CHECK_ERROR(nn::Sequential()[0], "index 0");
  static_assert(!std::is_copy_constructible_v<nn::Linear> && !std::is_copy_constructible_v<nn::Sequential>);
}

DEVICE_TEST("layers: WeightNorm wraps a user's layer on any axis, and folds") {
  const Tensor x = randn({4, 6}, {.device = device});
  for (const std::optional<int> dim : std::vector<std::optional<int>>{0, 1, -1, std::nullopt}) {
    Mixer plain;
    plain.to(device);
    const Tensor before = plain(x);
    nn::WeightNorm wrapped(std::move(plain), {dim});
    CHECK(names_of(wrapped.state_dict()) == "shift weight_g weight_v ");
    CHECK(distance(wrapped(x), before) < 1e-5);
    CHECK(gradcheck(wrapped, x));
    wrapped.load_state_dict({{"parametrizations.weight.original0", wrapped.weight_g * 2},
                             {"parametrizations.weight.original1", wrapped.weight_v * 5},
                             {"shift", wrapped.layer().shift * 2}});
    wrapped.train(false);
    const Mixer folded = std::move(wrapped).fold();
    CHECK(distance(folded(x), before * 2) < 1e-5);
    CHECK_FALSE(folded.training());
  }
}

DEVICE_TEST("module: names, ties and moves") {
  nn::Sequential model(nn::Linear(3, 3), relu, nn::Sequential(nn::Linear(3, 3, {.bias = false}), Mixer()));
  Tensor weight = static_cast<nn::Linear&>(model[0]).weight;
  static_cast<nn::Linear&>(static_cast<nn::Sequential&>(model[2])[0]).weight = weight;
  CHECK(names_of(model.state_dict()) == "0.bias 0.weight 2.0.weight 2.1.shift 2.1.weight ");
  CHECK(names_of(model.named_parameters()) == "0.bias 0.weight 2.1.weight ");
  weight.set_grad(ones({3, 3}));
  model.to(device);
  model.to(DType::f64);
  CHECK(model.parameters().size() == 3);
  CHECK(weight.device() == device);
  CHECK(identical(weight.grad(), ones({3, 3}, {DType::f64, device})));
  model.zero_grad();
  CHECK_FALSE(weight.grad().defined());
}

CPU_TEST("module: loading is all or nothing") {
  nn::LayerNorm layer(2);
  CHECK_ERROR(layer.load_state_dict({{"weight", zeros(3)}, {"extra", ones(1)}}),
              R"("weight" has shape [3], but needs [2]; "bias" is missing; "extra" is unexpected)");
  CHECK_ERROR(layer.load_state_dict({{"weight", zeros(2)}}), "missing");
  CHECK(values(layer.weight) == Values{1, 1});
  layer.load_state_dict({{"weight", layer.bias}, {"bias", layer.weight}, {"extra", ones(1)}}, {.strict = false});
  CHECK(values(cat({layer.weight, layer.bias}, 0)) == Values{0, 0, 1, 1});
}
