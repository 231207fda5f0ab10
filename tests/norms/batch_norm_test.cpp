#include "tests/support/test.hpp"

namespace {

/// x's channels as rows, in f64.
Tensor channel_rows(const Tensor& x) { return x.to(DType::f64).transpose(0, 1).reshape({x.size(1), -1}); }

Tensor batch_formula(const Tensors& t) {
  const Tensor rows = channel_rows(t[0]), deviations = rows - mean(rows, 1, true);
  const Tensor y = deviations / sqrt(mean(deviations * deviations, 1, true) + 1e-5) * ops::unsqueeze(t[1], 1);
  return (y + ops::unsqueeze(t[2], 1)).reshape(t[0].transpose(0, 1).shape()).transpose(0, 1);
}

}  // namespace

DEVICE_TEST("batch_norm: training follows the formula at each rank, in each layout and dtype, also at a large mean") {
  for (const Shape& shape : std::vector<Shape>{{9, 5}, {1, 3, 40}, {4, 16, 3, 5}, {3, 2, 2, 3, 7}, {70, 8, 1, 1}}) {
    for (const DType dtype : kFloats) {
      const double centre = size_of(dtype) == 2 ? 4 : 10000;
      const Tensors inputs = {(randn(shape) + centre).to(dtype), randn(shape[1]).to(dtype), randn(shape[1]).to(dtype)};
      const Tensors expected = with_gradients(batch_formula, inputs, {DType::f64});
      for (const bool is_last : {false, true}) {
        INFO(fmt::format("{} {}, channels last: {}", shape, dtype, is_last));
        const Tensor means = zeros(shape[1], {DType::f64, device}), variances = ops::zeros_like(means);
        const auto form = [&](const Tensors& t) {
          return ops::batch_norm(is_last ? t[0].channels_last() : t[0], means, variances, t[1], t[2], {.momentum = 1});
        };
        const Tensors got = with_gradients(form, inputs, {dtype, device});
        const double tolerance = std::array{1e-10, 1e-5, 0x1p-11, 0x1p-8}.at(static_cast<std::size_t>(dtype));
        for (std::size_t i = 0; i < got.size(); ++i) CHECK(distance(got[i], expected[i]) < tolerance);
        CHECK((is_last ? got[0].is_channels_last() : got[0].is_contiguous()));
        CHECK(distance(means, mean(channel_rows(inputs[0]), 1)) < 1e-6);
        CHECK(distance(variances, ops::var(channel_rows(inputs[0]), 1)) < 1e-6);
      }
    }
  }
}

DEVICE_TEST("batch_norm: a fused activation is the same as one that follows, in short and long channels") {
  for (const Shape& shape : std::vector<Shape>{{1, 3, 40}, {6, 1, 9}, {5, 7, 3}, {3, 2, 5001}, {300, 2, 1100}}) {
    const Tensors inputs = {randn(shape), randn(shape[1]), randn(shape[1])};
    for (const Activation activation : {Activation::relu, Activation::silu}) {
      const auto formula = [&](const Tensors& t) {
        return activation == Activation::relu ? relu(batch_formula(t)) : silu(batch_formula(t));
      };
      const Tensors expected = with_gradients(formula, inputs, {DType::f64});
      for (const bool is_last : {false, true}) {
        INFO(fmt::format("{}, channels last: {}", shape, is_last));
        const auto form = [&](const Tensors& t) {
          return ops::batch_norm(is_last ? t[0].channels_last() : t[0], {}, {}, t[1], t[2], {.activation = activation});
        };
        const Tensors got = with_gradients(form, inputs, {DType::f64, device});
        for (std::size_t i = 0; i < got.size(); ++i) CHECK(distance(got[i], expected[i]) < 1e-10);
      }
    }
  }
}

DEVICE_TEST("batch_norm: a residual joins before the activation, in either mode and layout") {
  const Shape shape = {3, 4, 2, 5};
  const Tensors inputs = {randn(shape), randn(4), randn(4), randn(shape)};
  const auto formula = [](const Tensors& t) { return relu(batch_formula(t) + t[3]); };
  const Tensors expected = with_gradients(formula, inputs, {DType::f64});
  for (const bool is_last : {false, true}) {
    const auto form = [&](const Tensors& t) {
      const Tensor x = is_last ? t[0].channels_last() : t[0], residual = is_last ? t[3] : t[3].channels_last();
      return batch_norm(x, {}, {}, t[1], t[2], {.activation = Activation::relu, .residual = residual});
    };
    const Tensors got = with_gradients(form, inputs, {DType::f32, device});
    for (std::size_t i = 0; i < got.size(); ++i) CHECK(distance(got[i], expected[i]) < 1e-5);
    CHECK((is_last ? got[0].is_channels_last() : got[0].is_contiguous()));
  }

  nn::BatchNorm layer(4, {.activation = Activation::silu});
  layer.to(device);
  const Tensor x = inputs[0].to(device), residual = inputs[3].to(device);
  const auto call = [&](const Tensors& t) { return layer.with_inputs(t[0], {.residual = t[1]}); };
  (void)call({x, residual});
  CHECK(layer.num_batches_tracked.item<int64_t>() == 1);
  CHECK(distance(layer.running_mean, mean(channel_rows(x), 1) * 0.1) < 1e-6);
  for (const bool training : {true, false}) {
    layer.train(training);
    CHECK(gradcheck(layer, {x, residual}, call, {.order = 2}));
  }
  CHECK_ERROR(call({x, residual.slice(0, 0, 1)}), "residual has shape [1, 4, 2, 5], but x's is [3, 4, 2, 5]");
}

DEVICE_TEST("batch_norm: running statistics may be strided, and of another dtype") {
  const Tensor x = randn({6, 3, 4}, {.device = device}), both = ones({3, 2}, {DType::f64, device});
  (void)ops::batch_norm(x, ops::select(both, 1, 0), ops::select(both, 1, 1), {}, {}, {.momentum = 0.25});
  CHECK(distance(ops::select(both, 1, 0), mean(channel_rows(x), 1) * 0.25 + 0.75) < 1e-6);
  CHECK(distance(ops::select(both, 1, 1), ops::var(channel_rows(x), 1) * 0.25 + 0.75) < 1e-6);
}

DEVICE_TEST("batch_norm: the layer has PyTorch's state, and uses it when it does not train") {
  nn::BatchNorm layer(2, {.activation = Activation::relu});
  layer.to(device);
  const Tensor x = tensor({{1, 10}, {2, 30}, {6, 20}}, {.device = device});
  CHECK(distance(layer(x), Values{0, 0, 0, 1.224745, 1.388729, 0}) < 1e-6);
  const StateDict state = layer.state_dict();
  CHECK(state.size() == 5);
  CHECK(distance(state.at("running_mean"), Values{0.3, 2}) < 1e-6);
  CHECK(distance(state.at("running_var"), Values{1.6, 10.9}) < 1e-6);
  layer.train(false);
  CHECK(distance(layer(x), relu((x - layer.running_mean) / sqrt(layer.running_var + 1e-5))) < 1e-6);
  CHECK(identical(state.at("num_batches_tracked"), ones({}, {DType::i64})));

  nn::BatchNorm untracked(2, {.affine = false, .track_running_stats = false});
  untracked.train(false);
  CHECK(untracked.state_dict().empty());
  CHECK(identical(untracked(x), ops::batch_norm(x, {}, {})));
}

DEVICE_TEST("batch_norm: the running statistics of a 16-bit layer reach those of its input") {
  nn::BatchNorm layer(1);
  layer.to(device);
  layer.to(DType::bf16);
  const Tensor x = tensor({{99}, {101}}, {DType::bf16, device});
  for (int step = 0; step < 150; ++step) (void)layer(x);
  CHECK(distance(cat({layer.running_mean, layer.running_var}, 0), Values{100, 2}) < 1e-4);
  layer.train(false);
  CHECK(identical(layer(x), tensor({{-0.707}, {0.707}}, x.options())));
  CHECK_ERROR(ops::batch_norm(x, zeros(1, x.options()), ones(1, x.options())), "a running statistic is bf16");
}

DEVICE_TEST("batch_norm: both modes have second derivatives, with each activation") {
  const Tensor x = randn({3, 2, 4}, {.device = device});
  for (const Activation activation : {Activation::none, Activation::silu, Activation::relu}) {
    nn::BatchNorm layer(2, {.activation = activation});
    layer.to(device);
    for (const bool training : {true, false}) {
      layer.train(training);
      CHECK(gradcheck(layer, x, {.order = 2}));
      CHECK(gradcheck(layer, {x}, [&](const Tensors& t) { return layer(t[0].channels_last()); }));
    }
  }
}

DEVICE_TEST("batch_norm: each replay of a Graph updates the running statistics") {
  std::array<nn::BatchNorm, 2> layers = {nn::BatchNorm(3), nn::BatchNorm(3)};
  Tensor x = zeros({4, 3, 5}, {.device = device});
  const auto step = [&](nn::BatchNorm& layer) {
    layer.zero_grad();
    Tape tape;
    tape.backward(sum(sin(layer(x))));
  };
  for (nn::BatchNorm& layer : layers) layer.to(device);
  Graph graph([&] { step(layers[0]); });
  for (int i = 0; i < 4; ++i) {
    x.copy_from(randn(x.shape(), x.options()));
    graph();
    step(layers[1]);
  }
  CHECK(layers[0].num_batches_tracked.item<int64_t>() == 4);
  CHECK(identical(layers[0].running_var, layers[1].running_var));
}

DEVICE_TEST("batch_norm: hard input stays in its channel, and its running statistics are right") {
  const Tensor x = tensor({{1e30, 3e38, 7, kNan}, {-3e30, 3e38, 7, 1}}, {.device = device});
  const Tensor means = zeros(4, {DType::f64, device}), variances = ops::zeros_like(means);
  CHECK(distance(ops::batch_norm(x, means, variances, {}, {}, {.momentum = 1}).slice(1, 0, 3),
                 Values{1, 0, 0, -1, 0, 0}) < 1e-6);
  CHECK(distance(means.slice(0, 0, 3), Values{-1e30, 3e38, 7}) < 1e-6);
  CHECK(distance(variances.slice(0, 0, 3), Values{8e60, 0, 0}) < 1e-6);
  CHECK(std::isnan(values(variances)[3]));

  const Tensor tiny = tensor({{1e-30, 7}, {3e-30, 7}}, x.options());
  const Tensor tiny_means = zeros(2, means.options()), tiny_variances = zeros(2, means.options());
  (void)ops::batch_norm(tiny, tiny_means, tiny_variances, {}, {}, {.momentum = 1, .eps = 0});
  CHECK(distance(tiny_means.slice(0, 0, 1) * 1e30, Values{2}) < 1e-6);
  CHECK(distance(tiny_variances * 1e60, Values{2, 0}) < 1e-6);

  const Tensor before = means.clone();
  for (const Shape& shape : {Shape(0, 4), Shape(2, 4, 0)}) {
    CHECK(ops::batch_norm(zeros(shape, x.options()), means, variances).shape() == shape);
  }
  CHECK(identical(means, before));
}

CPU_TEST("batch_norm: misuse gets a message, and changes nothing") {
  nn::BatchNorm layer(3);
  const Tensor x = ones({2, 3}), means = layer.running_mean;
  CHECK_ERROR(layer(ones({2, 4})), "BatchNorm: x has shape [2, 4], but needs 3 channels");
  CHECK_ERROR(layer(ones(3)), "batch_norm: x has shape [3]");
  CHECK_ERROR(layer(ones({1, 3})), "more than one value in a channel");
  CHECK_ERROR(ops::batch_norm(x, means, {}), "lacks running_var");
  CHECK_ERROR(ops::batch_norm(x, {}, {}, {}, {}, {.training = false}), "lacks running_mean");
  CHECK_ERROR(ops::batch_norm(x, means, ones(2)), "running_var has shape [2]");
  CHECK_ERROR(ops::batch_norm(x, means, ones(3), {}, {}, {.momentum = 2}), "momentum is 2");
  CHECK_ERROR(ops::batch_norm(x, means, ones(3), {}, {}, {.eps = -1}), "eps is -1");
  CHECK(values(means) == Values{0, 0, 0});
  CHECK(layer.num_batches_tracked.item<int64_t>() == 0);
}
