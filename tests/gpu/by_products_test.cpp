// Mixed precision on a GPU, where one kernel does the work of several operations. Each case is compared with f64.
#include "core/tensor/tensor_impl.hpp"
#include "tests/support/test.hpp"
#include "tests/support/user_stream.hpp"

namespace {

double relative_error(const Tensor& got, const Tensor& expected) {
  return (ops::vector_norm(got.to(DType::f64) - expected) / ops::vector_norm(expected)).item<double>();
}

/// Compares the result and the gradients under an Autocast with those in f64, to which that does not apply.
void check_mixed(const std::function<Tensor(const Tensors&)>& call, const Tensors& inputs, double tolerance = 0x1p-6) {
  const Autocast autocast(DType::bf16);
  const Tensors got = with_gradients(call, inputs, {DType::f32, Device::cuda()});
  const Tensors expected = with_gradients(call, inputs, {DType::f64, Device::cuda()});
  for (std::size_t i = 0; i < got.size(); ++i) {
    INFO("tensor ", i);
    CHECK(relative_error(got[i], expected[i]) < tolerance);
  }
  CHECK(identical(got, with_gradients(call, inputs, {DType::f32, Device::cuda()})));
}

bool has_rounded_copy(const Tensor& tensor) {
  const detail::Storage& storage = *tensor.impl().storage;
  return storage.by_products_hold() && storage.by_products.rounded.defined();
}

/// Two residual blocks and a last norm.
struct MixedBlocks {
  bool centred, affine, is_fused, memory_efficient, is_modulated;

  Tensors inputs(int64_t rows, int64_t width) const {
    const auto weight = [](int64_t out, int64_t in) { return randn({out, in}) / std::sqrt(in); };
    Tensors all = {randn({3, rows, width}), weight(512, width), randn(512), weight(width, 512), randn(width)};
    if (affine) all.push_back(1 + rand(width));
    if (affine && centred) all.push_back(rand(width));
    if (is_modulated) all.push_back(rand({3, 1, width}));
    return all;
  }

  Tensor operator()(const Tensors& t) const {
    const Shape width = t[0].size(-1);
    const Tensor weight = affine ? t[5] : Tensor(), bias = affine && centred ? t[6] : Tensor();
    const Tensor factor = is_modulated ? t.back() : Tensor();
    RowNormOptions options{.memory_efficient = memory_efficient, .scale = factor};
    Tensor stream = t[0], y = t[0];
    for (int block = 0; block < 2; ++block) {
      const Tensor branch = linear(gelu(linear(y, t[1], t[2])), t[3], t[4]);
      if (is_fused) {
        options.branch_scale = factor;
        const AddNormResult result = centred ? add_layer_norm(branch, stream, width, weight, bias, options)
                                             : add_rms_norm(branch, stream, width, weight, options);
        y = result.out, stream = result.sum;
      } else {
        stream = stream + (is_modulated ? factor.to(branch.dtype()) * branch : branch);
        y = centred ? layer_norm(stream, width, weight, bias, options) : rms_norm(stream, width, weight, options);
      }
    }
    return linear(y, t[1]) * linear(y, t[1], t[2]);  // so that the terms of a column do not cancel
  }
};

}  // namespace

GPU_TEST("by-products: residual blocks in mixed precision follow f64, plain and fused") {
  manual_seed(1);
  // The last two widths have no kernel for a 16-bit branch.
  for (const auto& [rows, width] : {std::pair(700, 768), {2, 64}, {1500, 68}, {37, 4096}, {90, 1026}, {11, 12000}}) {
    for (int kind = 0; kind < 24; ++kind) {
      const MixedBlocks blocks{kind % 2 == 0, kind / 2 % 2 == 0, kind / 4 % 2 == 0, kind / 8 == 1, kind / 8 == 2};
      const std::string label = fmt::format("kind {} with {} rows of {}", kind, rows, width);
      INFO(label);
      check_mixed(blocks, blocks.inputs(rows, width));
    }
  }
}

GPU_TEST("by-products: a 16-bit branch is added as `+` adds it, and gets the stream's gradient rounded once") {
  for (const DType dtype : {DType::bf16, DType::f16}) {
    const Tensor branch = randn({300, 1024}, {dtype, Device::cuda()}).set_requires_grad();
    const Tensor stream = randn({300, 1024}, {.device = Device::cuda()}).set_requires_grad();
    Tape tape;
    const auto [out, total] = add_layer_norm(branch * 1, stream, 1024);
    CHECK(identical(total, branch + stream));
    CHECK(identical(out, layer_norm(total, 1024, {}, {}, {.out_dtype = dtype})));
    tape.backward(out, randn(out.shape(), out.options()));
    CHECK(identical(branch.grad(), stream.grad().to(dtype)));
  }
}

GPU_TEST("by-products: a norm's rounded copy changes no forward result, and is not used once the result has changed") {
  const TensorOptions on = {.device = Device::cuda()};
  const Tensor x = randn({2048, 512}, on), gain = rand(512, on), weight = randn({512, 512}, on);
  const Tensor plain = layer_norm(x, 512, gain);
  const Autocast autocast(DType::bf16);
  Tensor y = layer_norm(x, 512, gain);
  CHECK(has_rounded_copy(y));
  CHECK(identical(y, plain));
  CHECK(identical(linear(y, weight), linear(plain, weight)));
  CHECK(identical(linear(y.slice(0, 8, 2000), weight), linear(plain.slice(0, 8, 2000), weight)));
  y.slice(0, 0, 1).fill(3);
  CHECK(identical(linear(y, weight), linear(y.clone(), weight)));
}

GPU_TEST("by-products: an f32 gradient that meets a 16-bit one at a norm's result keeps its digits") {
  const TensorOptions on = {.device = Device::cuda()};
  const Tensor x = randn({2048, 512}, on).set_requires_grad(), slope = randn(x.shape(), on);
  const Tensor weight = zeros({512, 512}, on);
  const Autocast autocast(DType::bf16);
  for (int order = 0; order < 3; ++order) {
    Tape tape;
    const Tensor y = rms_norm(x, 512);
    Tensor loss = order == 0 ? sum(y * slope) : (order == 1 ? sum(y.slice(0, 0, 2048) * slope) : zeros({}, on));
    loss = loss + sum(linear(y, weight));
    if (order == 2) loss = loss + sum(y * slope);
    CHECK(identical(tape.gradients(loss, {y})[0], slope));
  }
}

GPU_TEST("by-products: a large norm writes over a gradient that nothing else holds, and gives the same bits") {
  const TensorOptions on = {.device = Device::cuda()};
  // Only the first two shapes have a kernel that can.
  for (const Shape& shape : {Shape(8192, 768), Shape(601, 4096), Shape(4000, 1027), Shape(64, 40000)}) {
    for (const DType dtype : {DType::f32, DType::bf16}) {
      INFO(shape, " with a branch of ", dtype);
      const Tensors inputs = {randn(shape, on).to(dtype).set_requires_grad(), randn(shape, on).set_requires_grad(),
                              rand(shape[1], on).set_requires_grad()};
      const Tensor slope = randn(shape, on).to(dtype);
      const auto outcome = [&](bool holds_dy) {
        Tape tape;
        const Tensor y = add_layer_norm(inputs[0] * 1, inputs[1], shape[1], inputs[2]).out;
        Tensor dy;
        const auto backward = [&](const Tensor& /*one*/) {
          const Tensor copy = slope.clone();
          if (holds_dy) dy = copy;
          return Tensors{copy};
        };
        const Tensor loss = record("slope", zeros({}, on), {y}, backward);
        const auto before = memory_stats(on.device).in_use;
        reset_peak_memory(on.device);
        const Tensors grads = tape.gradients(loss, inputs);
        const auto peak = memory_stats(on.device).peak - before;
        if (holds_dy) CHECK(identical(dy, slope));
        return std::pair(grads, peak);
      };
      const auto [expected, most] = outcome(true);
      const auto [got, peak] = outcome(false);
      CHECK(identical(got, expected));
      if (shape[1] == 768) CHECK(peak < most);
    }
  }
}

GPU_TEST("by-products: products and pointwise convolutions add to the gradient that their input has") {
  manual_seed(1);
  const auto projections = [](const Tensors& t) {
    const Tensor y = layer_norm(t[0], 512);
    return linear(y, t[1]) * linear(y, t[2]) + linear(y, t[3]);
  };
  check_mixed(projections, {randn({4, 600, 512}), randn({512, 512}), randn({512, 512}), randn({512, 512})});
  const auto bottleneck = [](const Tensors& t) {
    const Tensor x = conv2d(t[0].channels_last(), t[1]);
    return conv2d(x, t[1], t[2]) * x;
  };
  check_mixed(bottleneck, {randn({16, 256, 14, 14}), randn({256, 256, 1, 1}) / 16, randn(256)});
}

GPU_TEST("by-products: BatchNorm adds a residual in one launch or two, in either layout") {
  manual_seed(1);
  for (const Shape& shape : {Shape(8, 64, 7, 7), Shape(64, 256, 28, 28), Shape(16, 20, 9, 5), Shape(3, 5, 7, 1)}) {
    for (int kind = 0; kind < 4; ++kind) {
      INFO(shape, " kind ", kind);
      const auto call = [&](const Tensors& t) {
        return batch_norm(kind % 2 == 0 ? t[0].channels_last() : t[0], {}, {}, t[1], t[2],
                          {.activation = kind < 2 ? Activation::relu : Activation::none, .residual = t[3]});
      };
      // No sum is near 0, where ReLU's slope would depend on the rounding.
      const Tensor residual =
          where(rand(shape, {.device = Device::cuda()}) < 0.5, full({}, 16, {.device = Device::cuda()}), -16);
      const Tensors inputs = {randn(shape, {DType::bf16, Device::cuda()}), rand(shape[1], {DType::bf16}),
                              rand(shape[1], {DType::bf16}), residual};
      const Tensors expected = with_gradients(
          [&](const Tensors& t) {
            const Tensor y = batch_norm(t[0], {}, {}, t[1], t[2]) + t[3];
            return kind < 2 ? relu(y) : y;
          },
          inputs, {DType::f64, Device::cuda()});
      for (const auto& [dtype, tolerance] : {std::pair(DType::f64, 1e-12), {DType::f32, 1e-5}, {DType::bf16, 0x1p-8}}) {
        const Tensors got = with_gradients(call, inputs, {dtype, Device::cuda()});
        for (std::size_t i = 0; i < got.size(); ++i) CHECK(relative_error(got[i], expected[i]) < tolerance);
      }
    }
  }
}

GPU_TEST("by-products: an optimizer's rounded weights follow each kind of write, with and without a Graph") {
  const TensorOptions on = {.device = Device::cuda()};
  const Tensor x = randn({4096, 512}, on), start = randn({512, 512}, on) / 22;
  enum Way { exposed, direct, replayed };
  const auto train = [&](Way way) {
    Tensor weight = start.clone().set_requires_grad(), y = zeros(x.shape(), on);
    if (way == exposed) (void)weight.data_ptr();  // which rules a rounded copy out
    optim::AdamW optimizer({{{{"weight", weight}}}}, {.lr = 0.01});
    const Autocast autocast(DType::bf16);
    const auto step = [&] {
      optimizer.zero_grad();
      Tape tape;
      tape.backward(mse_loss(linear(x, weight), x));
      optimizer.step();
    };
    const auto predict = [&] { y.copy_from(linear(x, weight)); };
    Graph step_graph(step), predict_graph(predict);
    Tensors seen;
    for (int i = 0; i < 12; ++i) {
      way == replayed&& i != 7 ? step_graph() : step();
      CHECK(has_rounded_copy(weight) == (way != exposed));
      if (i == 4 || i == 5) weight.slice(0, 0, i).fill(i);
      if (i % 3 != 0) way == replayed ? predict_graph() : predict();
      seen.insert(seen.end(), {weight.detach().clone(), y.clone()});
    }
    // A tape that has used the old weights keeps them.
    const Tensor input = x.clone().set_requires_grad();
    Tape outer({input});
    const Tensor loss = sum(linear(input, weight));
    step();
    outer.backward(loss);
    seen.push_back(input.grad());
    return seen;
  };
  const Tensors expected = train(exposed);
  CHECK(identical(train(direct), expected));
  CHECK(identical(train(replayed), expected));
}

GPU_TEST("by-products: a graph that the user has captured neither reads stale rounded weights nor leaves any") {
  const TensorOptions on = {.device = Device::cuda()};
  const UserStream stream;
  const gpu::StreamGuard guard(stream.get());
  const Tensor x = randn({4096, 512}, on);
  Tensor weight = randn({512, 512}, on).set_requires_grad(), y = zeros(x.shape(), on);
  optim::AdamW optimizer({weight});
  const Autocast autocast(DType::bf16);
  const auto step = [&] {
    Tape tape;
    tape.backward(mse_loss(linear(x, weight), x));
    optimizer.step();
  };
  step();
  REQUIRE(has_rounded_copy(weight));
  cudaGraph_t graph = stream.record([&] { y.copy_from(linear(x, weight)), weight.fill(1); });
  cudaGraphExec_t replay = nullptr;
  REQUIRE(cudaGraphInstantiate(&replay, graph, 0) == cudaSuccess);
  for (int i = 0; i < 2; ++i) {
    step();
    const Tensor expected = linear(x, weight.clone()).to(DType::f32);
    REQUIRE(cudaGraphLaunch(replay, stream.get()) == cudaSuccess);
    CHECK(identical(y, expected));
    CHECK(identical(linear(x, weight), linear(x, ones({512, 512}, on))));
  }
  cudaGraphExecDestroy(replay);
  cudaGraphDestroy(graph);
}
