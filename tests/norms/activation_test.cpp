// An activation that follows a norm as a call of its own, and whose slope the norm's backward job applies.
#include "tests/support/test.hpp"

namespace {

/// A norm of x, a weight and a bias, and the activation after it.
struct NormThenActivation {
  std::string name;
  Shape shape;
  std::function<Tensor(const Tensors&)> norm;
  Tensor (*activation)(const Tensor&);

  Tensors inputs(const TensorOptions& options) const {
    return {randn(shape, options), 1 + rand(shape[1], options), rand(shape[1], options)};
  }
  Tensor operator()(const Tensors& t) const { return activation(norm(t)); }
  /// The copy comes between the two nodes.
  Tensor apart(const Tensors& t) const { return activation(norm(t) * 1); }
};

NormThenActivation layer_norm_then_gelu(int64_t rows, int64_t width, int parameters = 2) {
  const auto norm = [=](const Tensors& t) {
    return layer_norm(t[0], width, parameters > 0 ? t[1] : Tensor(), parameters > 1 ? t[2] : Tensor());
  };
  return {fmt::format("LayerNorm {}x{} with {} parameters", rows, width, parameters), {rows, width}, norm, gelu};
}

std::vector<NormThenActivation> pairs_of_images(const Shape& shape) {
  const auto groups = [](const Tensors& t) { return group_norm(t[0], 2, t[1], t[2]); };
  const auto last = [](const Tensors& t) { return group_norm(t[0].channels_last(), 2, t[1], t[2]); };
  const auto batch = [](const Tensors& t) { return batch_norm(t[0], {}, {}, t[1], t[2]); };
  const auto masked = [](const Tensors& t) {
    const Tensor padding = (arange(t[0].size(3), t[0].options()) > 1).expand({t[0].size(0), t[0].size(2), -1});
    return group_norm(t[0], 2, t[1], t[2], {.padding_mask = padding, .zero_padding = true});
  };
  return {{"GroupNorm + SiLU", shape, groups, silu},   {"channels last + SiLU", shape, last, silu},
          {"channels last + ReLU", shape, last, relu}, {"BatchNorm + ReLU", shape, batch, relu},
          {"BatchNorm + SiLU", shape, batch, silu},    {"masked GroupNorm + SiLU", shape, masked, silu}};
}

void check_as_apart(const NormThenActivation& pair, const TensorOptions& options, double tolerance) {
  INFO(pair.name, " in ", options.dtype);
  const Tensors inputs = pair.inputs(options), got = with_gradients(pair, inputs, options);
  const Tensors expected = with_gradients([&](const Tensors& t) { return pair.apart(t); }, inputs, options);
  CHECK(identical(got[0], expected[0]));
  for (std::size_t i = 1; i < got.size(); ++i) {
    REQUIRE(got[i].defined() == expected[i].defined());
    if (!got[i].defined()) continue;
    const Tensor exact = expected[i].to(DType::f64);
    CHECK((ops::vector_norm(got[i] - exact) / ops::vector_norm(exact)).item<double>() < tolerance);
  }
}

/// The tensors of x's size that a tape holds after the pair, beside x and the result.
int64_t saved_beside_x(const NormThenActivation& pair, const TensorOptions& options) {
  Tensors inputs = pair.inputs(options);
  inputs[0].set_requires_grad();
  const int64_t before = memory_stats(options.device).in_use;
  const Tape tape;
  const Tensor y = pair(inputs);
  return (memory_stats(options.device).in_use - before) / (y.numel() * size_of(y.dtype())) - 1;
}

}  // namespace

DEVICE_TEST("a norm and its activation: the gradients are those of the two apart, and the norm's result is not saved") {
  for (const NormThenActivation& pair : pairs_of_images({4, 16, 9, 8})) {
    for (const auto& [dtype, tolerance] : {std::pair(DType::f64, 1e-12), {DType::f32, 1e-5}, {DType::bf16, 0x1p-6}})
      check_as_apart(pair, {dtype, device}, tolerance);
  }
  CHECK(saved_beside_x(pairs_of_images({4, 16, 32, 32})[0], {.device = device}) == 0);
}

DEVICE_TEST("a norm and its activation: they have second derivatives, also in a checkpoint") {
  for (const NormThenActivation& pair : pairs_of_images({2, 4, 2, 3})) {
    INFO(pair.name);
    const Tensors inputs = pair.inputs({.device = device});
    CHECK(gradcheck(pair, inputs, {.order = 2}));
    const auto inside = [&](const Tensors& t) {
      return ops::checkpoint([pair, t](const Tensor& x) { return pair({x, t[1], t[2]}); }, t[0]);
    };
    const auto across = [&](const Tensors& t) { return ops::checkpoint(pair.activation, pair.norm(t)); };
    const Tensors expected = with_gradients(pair, inputs, {.device = device});
    CHECK(identical(with_gradients(inside, inputs, {.device = device}), expected));
    CHECK(identical(with_gradients(across, inputs, {.device = device}), expected));
  }
}

DEVICE_TEST("a norm and its activation: the norm's result may have other uses, and its own gradient may be asked for") {
  for (const NormThenActivation& pair : pairs_of_images({2, 4, 2, 3})) {
    INFO(pair.name);
    Tensors inputs = pair.inputs({DType::f64, device});
    for (const bool is_sliced : {false, true}) {
      const auto twice = [&](const Tensors& t) {
        const Tensor y = pair.norm(t), activated = pair.activation(y);
        return activated * (is_sliced ? y.slice(0, 0, 1) : y);
      };
      CHECK(gradcheck(twice, inputs));
    }
    inputs[0].set_requires_grad();
    Tape tape;
    const Tensor y = pair.norm(inputs), loss = sum(pair.activation(y)), copy = y.detach().clone().set_requires_grad();
    const Tensor expected = tape.gradients(sum(pair.activation(copy)), {copy}, {.retain = true})[0];
    const Tensor dx = tape.gradients(loss, {inputs[0]}, {.retain = true})[0];
    const Tensors both = tape.gradients(loss, {y, inputs[0]});
    CHECK(identical(both[0], expected));
    CHECK(distance(both[1], dx) < 1e-12);
  }
}

GPU_TEST("a norm and its activation: a large LayerNorm takes GELU's slope, at any width") {
  manual_seed(1);
  // The last two widths have no kernel for it.
  for (const int64_t width : {64, 200, 768, 4096, 8192, 1001, 40000}) {
    for (const auto& [dtype, tolerance] : {std::pair(DType::f32, 1e-5), {DType::f16, 0x1p-10}, {DType::bf16, 0x1p-8}}) {
      for (const int parameters : {0, 1, 2})
        check_as_apart(layer_norm_then_gelu((1 << 20) / width + 3, width, parameters), {dtype, Device::cuda()},
                       tolerance);
    }
  }
  const NormThenActivation pair = layer_norm_then_gelu(1024, 1024);
  CHECK(saved_beside_x(pair, {DType::bf16, Device::cuda()}) == 0);
  // x has a gradient already, and the norm writes a rounded copy too.
  const Autocast autocast(DType::bf16);
  const Tensors inputs = pair.inputs({});
  const auto with_residual = [&](auto branch) {
    const auto call = [&](const Tensors& t) {
      const Tensor x = t[0] * 2;
      return x + branch(Tensors{x, t[1], t[2]});
    };
    return with_gradients(call, inputs, {.device = Device::cuda()})[1];
  };
  CHECK(distance(with_residual(pair), with_residual([&](const Tensors& t) { return pair.apart(t); })) < 1e-5);
}
