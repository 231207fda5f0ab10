// The libraries' convolutions, the channels-last layout, transposed convolutions and second derivatives.
// windows_test.cpp checks the f64 path, which is the reference here, against the formulas.
#include <dlfcn.h>

#include <thread>

#include "tests/support/test.hpp"

namespace {

struct Geometry {
  Shape x, weight;
  ConvTranspose2dOptions options;  // a sequence uses the widths
  bool is_transposed = false;

  Tensor operator()(const Tensors& t) const {
    const auto& [stride, padding, extra, dilation, groups] = options;
    if (x.rank() == 4) {
      return is_transposed ? ops::conv_transpose2d(t[0], t[1], t[2], options)
                           : conv2d(t[0], t[1], t[2], {stride, padding, dilation, groups});
    }
    return is_transposed ? ops::conv_transpose1d(t[0], t[1], t[2],
                                                 {stride.width, padding.width, extra.width, dilation.width, groups})
                         : conv1d(t[0], t[1], t[2], {stride.width, padding.width, dilation.width, groups});
  }

  /// Values that `dtype` holds, and that give results of about 1.
  Tensors inputs(DType dtype) const {
    const int64_t outputs = is_transposed ? weight[1] * options.groups : weight[0];
    return {randn(x).to(dtype), (randn(weight) / std::sqrt(weight.with(0, 1).numel())).to(dtype),
            (rand(outputs) - 0.5).to(dtype)};
  }
};

std::vector<Geometry> geometries() {
  return {{{3, 16, 9, 11}, {32, 16, 3, 3}, {.padding = 1}},
          {{2, 3, 13, 10}, {24, 3, 5, 5}, {.stride = 2, .padding = 2}},
          {{2, 3, 17, 21}, {64, 3, 7, 7}, {.stride = 2, .padding = 3}},
          {{1, 4, 9, 30}, {72, 4, 3, 11}, {.stride = {1, 4}, .padding = {1, 2}}},
          {{2, 1, 8, 7}, {16, 1, 3, 3}, {.padding = 1}},
          {{2, 6, 7, 9}, {10, 6, 2, 3}, {.stride = {1, 2}}},
          {{2, 19, 7, 5}, {21, 19, 1, 1}, {}},
          {{2, 11, 9, 12}, {13, 11, 2, 3}, {.stride = {3, 2}, .padding = {0, 1}}},
          {{1, 16, 10, 9}, {8, 16, 3, 2}, {.padding = {2, 1}, .dilation = {2, 3}}},
          {{2, 24, 6, 7}, {24, 1, 3, 3}, {.padding = 1, .groups = 24}},
          {{2, 32, 5, 6}, {48, 16, 3, 3}, {.stride = {1, 2}, .padding = 1, .groups = 2}},
          {{2, 17, 41}, {9, 17, 7}, {.padding = 9, .dilation = 3}},
          {{3, 8, 30}, {16, 8, 4}, {.stride = 2}},
          {{2, 3, 9, 12}, {16, 3, 4, 3}, {.stride = {4, 3}}},
          {{2, 5, 13}, {7, 5, 2}, {.stride = 2}},
          {{2, 16, 3, 5}, {16, 24, 1, 1}, {}, true},
          {{2, 16, 11}, {16, 8, 8}, {.stride = 4, .padding = 2}, true},
          {{2, 16, 4, 3}, {16, 3, 4, 4}, {.stride = 2, .padding = 1}, true},
          {{2, 18, 4, 5}, {18, 9, 3, 3}, {.stride = 2, .padding = 1, .output_padding = {1, 0}, .groups = 2}, true}};
}

/// A recorded copy that is dense in the given layout, and starts `offset` elements into its buffer.
Tensor laid_out(const Tensor& x, bool channels_last, int64_t offset = 0) {
  const bool is_sequence = x.rank() == 3;
  const Tensor ordered = !channels_last ? x : (is_sequence ? x.transpose(1, 2) : x.permute({0, 2, 3, 1}));
  const Tensor flat = cat({zeros(offset, x.options()), ordered.reshape({-1})}, 0);
  const Tensor moved = flat.slice(0, offset, flat.numel()).reshape(ordered.shape());
  return !channels_last ? moved : (is_sequence ? moved.transpose(1, 2) : moved.permute({0, 3, 1, 2})).channels_last();
}

/// `with_gradients` for an x in this layout. It checks that the result and x's gradient have that layout too.
Tensors in_layout(const std::function<Tensor(const Tensors&)>& call, const Tensors& inputs,
                  const TensorOptions& options, bool channels_last, int64_t offset = 0) {
  Tensor dx;
  Tensors results = with_gradients(
      [&](Tensors t) {
        const Tensor x = laid_out(t[0], channels_last, offset);
        t[0] = record("watch", x, {x}, [&](const Tensor& grad) { return std::vector{dx = grad}; });
        for (std::size_t i = 1; i < t.size(); ++i) t[i] = laid_out(t[i], false, offset);
        return call(t);
      },
      inputs, options);
  for (const Tensor& tensor : {results[0], dx})
    CHECK((channels_last ? tensor.is_channels_last() : tensor.is_contiguous()));
  return results;
}

void check_close(const Tensors& got, const Tensors& expected, DType dtype) {
  const double tolerance =
      dtype == DType::f64 ? 1e-12 : (dtype == DType::f32 ? 1e-4 : (dtype == DType::f16 ? 1e-3 : 8e-3));
  for (std::size_t i = 0; i < got.size(); ++i) {
    INFO("tensor ", i);
    CHECK(got[i].dtype() == dtype);
    CHECK(distance(got[i], expected[i]) < tolerance);
  }
}

struct VocoderBlock : nn::Module {
  nn::WeightNorm<nn::ConvTranspose1d> up{nn::ConvTranspose1d(6, 3, 8, {.stride = 4, .padding = 2})};
  nn::WeightNorm<nn::Conv1d> near{nn::Conv1d(3, 3, 3, {.padding = 1})};
  nn::WeightNorm<nn::Conv1d> far{nn::Conv1d(3, 3, 3, {.padding = 3, .dilation = 3})};

  void visit(nn::Visitor& visitor) override {
    visitor.module("up", up);
    visitor.module("near", near);
    visitor.module("far", far);
  }
  Tensor operator()(const Tensor& x) const {
    const Tensor wide = up(ops::leaky_relu(x, 0.1));
    return tanh(wide + near(ops::leaky_relu(far(ops::leaky_relu(wide, 0.1)), 0.1)));
  }
};

StateDict vocoder_file(Device device) {
  return load_safetensors(NORMA_SOURCE_DIR "/tests/files/vocoder.safetensors", device);
}

}  // namespace

DEVICE_TEST("convolution: each path follows f64 in both layouts, at any address, with the same bits twice") {
  for (const Geometry& geometry : geometries()) {
    for (const DType dtype : {DType::f32, DType::f16, DType::bf16}) {
      const Tensors inputs = geometry.inputs(dtype);
      const Tensors expected = with_gradients(geometry, inputs, {DType::f64});
      for (const bool channels_last : {false, true}) {
        INFO(geometry.x, " ", geometry.weight, " ", dtype, " channels last: ", channels_last);
        const Tensors got = in_layout(geometry, inputs, {dtype, device}, channels_last);
        check_close(got, expected, dtype);
        CHECK(identical(got, in_layout(geometry, inputs, {dtype, device}, channels_last)));
        check_close(in_layout(geometry, inputs, {dtype, device}, channels_last, 1), expected, dtype);
      }
    }
    const Tensors inputs = geometry.inputs(DType::f64);
    check_close(in_layout(geometry, inputs, {DType::f64, device}, true), with_gradients(geometry, inputs, {DType::f64}),
                DType::f64);
  }
}

DEVICE_TEST("convolution: under Autocast, a Graph gives the bits of a plain step, and the gradients are f32") {
  nn::Sequential model(nn::Conv2d(16, 32, 3, {.padding = 1}), nn::MaxPool2d(2), nn::AvgPool2d(2));
  model.to(device);
  Tensor x = randn({3, 16, 9, 11}, {.device = device}).channels_last();
  const Tensor weight = model.parameters()[0];
  Tensor grad = zeros(weight.shape(), weight.options());
  const auto step = [&] {
    model.zero_grad();
    Tape tape;
    const Autocast autocast(DType::bf16);
    tape.backward(sum(model(x)));
    grad.copy_from(weight.grad());
  };
  Graph graph(step);
  for (int i = 0; i < 4; ++i) {
    x.copy_from(randn(x.shape(), x.options()));
    graph();
    const Tensor replayed = grad.clone();
    step();
    CHECK(identical(replayed, grad));
  }
  CHECK(weight.grad().dtype() == DType::f32);
  CHECK(weight.grad().is_contiguous());
  // cuDNN rounds the sum to bf16, as in PyTorch.
  CHECK(identical(grad, grad.to(DType::bf16).to(DType::f32)) == (ops::last_path() == "cuDNN"));
}

DEVICE_TEST("convolution: a NaN or an infinity reaches only its own windows") {
  for (const Geometry& geometry : {geometries()[0], geometries()[2]}) {
    Tensors inputs = geometry.inputs(DType::bf16);
    inputs[0].reshape({-1}).slice(0, 30, 31).fill(kNan);
    inputs[0].reshape({-1}).slice(0, -1, inputs[0].numel()).fill(kInf);
    const Tensor expected = with_gradients(geometry, inputs, {DType::f64})[0];
    for (const auto& [dtype, channels_last] : {std::pair{DType::f32, false}, {DType::bf16, true}}) {
      const Tensor y = in_layout(geometry, inputs, {dtype, device}, channels_last)[0];
      CHECK(identical(ne(y, y), ne(expected, expected)));
      CHECK(identical(eq(y, kInf), eq(expected, kInf)));
    }
  }
}

DEVICE_TEST("convolution: last_path names the code that ran") {
  const Geometry geometry = geometries()[0];
  const auto path_in = [&](DType dtype) {
    in_layout(geometry, geometry.inputs(dtype), {dtype, device}, true);
    return std::string(ops::last_path());
  };
  if (device.is_cuda()) {
    const std::string path = path_in(DType::bf16);
    CHECK((path == "cuDNN" || path == "im2col"));
  } else {
    CHECK(path_in(DType::f64) == "im2col");
#ifdef __x86_64__
    CHECK(path_in(DType::f32) == (dlsym(RTLD_DEFAULT, "dnnl_version") != nullptr ? "oneDNN" : "im2col"));
#endif
  }
  CHECK(max_pool1d(ones({2, 4}, {.device = device}), 2).numel() == 4);
  CHECK(std::string(ops::last_path()) == "windows");
}

CPU_TEST("convolution: the weight's gradient in bf16 is right where oneDNN 2.6 alone is not") {
  for (const Geometry& geometry :
       {Geometry{{3, 15, 7, 43}, {180, 1, 3, 3}, {.padding = {2, 0}, .dilation = {2, 1}, .groups = 15}},
        Geometry{{3, 48, 1, 2}, {15, 48, 3, 2}, {.stride = 3, .padding = 1}}}) {
    const Tensors inputs = geometry.inputs(DType::bf16);
    check_close(in_layout(geometry, inputs, {DType::bf16}, true), with_gradients(geometry, inputs, {DType::f64}),
                DType::bf16);
  }
}

DEVICE_TEST("convolution: a strided 1x1 kernel has the right gradients, with few channels too") {
  for (const int64_t channels : {1, 4, 15, 16, 17}) {
    for (const Geometry& geometry :
         {Geometry{{2, channels, 96, 96}, {8, channels, 1, 1}, {.stride = 2}},
          Geometry{{2, channels, 48, 96}, {8, channels, 1, 1}, {.stride = {2, 1}}},
          Geometry{{2, channels, 6000}, {8, channels, 1}, {.stride = 3}},
          Geometry{{2, 8, 48, 48}, {8, channels, 1, 1}, {.stride = 2, .output_padding = 1}, true}}) {
      INFO(geometry.x, " ", geometry.weight);
      const Tensors inputs = geometry.inputs(DType::f32);
      const Tensors got = in_layout(geometry, inputs, {DType::f32, device}, true);
      check_close(got, with_gradients(geometry, inputs, {DType::f64}), DType::f32);
    }
  }
}

CPU_TEST("convolution: threads share the plans, and a plan that was dropped is made again") {
  const Tensor weight = randn({8, 8, 1}), x = randn({1, 8, 600}).channels_last(), expected = conv1d(x, weight);
  std::array<double, 2> worst = {};
  const auto every_length = [&](int thread) {
    for (int64_t length = 2 + thread; length < 600; length += 2) {
      const Tensor last = conv1d(x.slice(2, 0, length).channels_last(), weight).slice(2, -1, length);
      worst[thread] = std::max({worst[thread], distance(last, expected.slice(2, length - 1, length))});
      if (length % 16 < 2) worst[thread] = std::max(worst[thread], distance(conv1d(x, weight), expected));
    }
  };
  std::thread other(every_length, 1);
  every_length(0);
  other.join();
  CHECK(std::max(worst[0], worst[1]) < 1e-5);
  CHECK(distance(conv1d(x.slice(2, 0, 2).channels_last(), weight), expected.slice(2, 0, 2)) < 1e-5);
}

DEVICE_TEST("pooling: channels last gives what row-major gives, for whole packs and for parts of one") {
  struct Case {
    Shape x;
    Size2 kernel;
    Pool2dOptions options;
  };
  for (const Case& c : {Case{{2, 32, 7, 6}, 2, {}}, Case{{3, 19, 6, 9}, {3, 2}, {Size2(2, 1), 1}},
                        Case{{2, 3, 8, 5}, 2, {Size2(3)}}, Case{{2, 24, 13}, 3, {Size2(2), 1}}}) {
    // Few distinct values, so that there are ties.
    const Tensor x = (randn(c.x) * 2).to(DType::i32) / 4;
    for (const bool is_max : {true, false}) {
      const auto pool = [&](const Tensors& t) {
        if (c.x.rank() == 4) return (is_max ? max_pool2d : avg_pool2d)(t[0], c.kernel, c.options);
        return (is_max ? max_pool1d : avg_pool1d)(t[0], c.kernel.width,
                                                  {c.options.stride->width, c.options.padding.width});
      };
      const Tensors expected = with_gradients(pool, {x}, {DType::f64});
      for (const DType dtype : kFloats) {
        INFO(c.x, " ", dtype, " max: ", is_max);
        for (const int64_t offset : {0, 1})
          check_close(in_layout(pool, {x}, {dtype, device}, true, offset), expected, dtype);
      }
    }
  }
}

DEVICE_TEST("pooling: channels last, a NaN wins, padding does not, and the first of equals takes the gradient") {
  const Tensor x = tensor({{-kInf, 2, 2, 1, kNan, -kInf, -kInf}}).expand({1, 16, 7});
  for (const DType dtype : kFloats) {
    const Tensors got =
        in_layout([](const Tensors& t) { return max_pool1d(t[0], 2, {.padding = 1}); }, {x}, {dtype, device}, true);
    CHECK(identical(got[0], tensor({{-kInf, 2, kNan, -kInf}}).expand({1, 16, 4}).to(dtype)));
    CHECK(values(ne(got[1].slice(1, 0, 1), 0)) == Values{1, 1, 0, 0, 1, 1, 0});
  }
}

DEVICE_TEST("conv_transpose: a vocoder's block has PyTorch's result and gradients") {
  const StateDict file = vocoder_file(device);
  VocoderBlock block;
  block.to(DType::f64);
  block.to(device);
  block.load_state_dict(file, {.strict = false});
  const Tensor x = file.at("x").detach().set_requires_grad();
  Tape tape;
  const Tensor y = block(x);
  tape.backward(sum(y * y));
  CHECK(distance(y, file.at("y")) < 1e-9);
  CHECK(distance(x.grad(), file.at("grad.x")) < 1e-9);
  CHECK(block.parameters().size() == 9);
  for (const auto& [name, parameter] : block.named_parameters())
    CHECK(distance(parameter.grad(), file.at("grad." + name)) < 1e-9);
}

DEVICE_TEST("conv_transpose: every option gives PyTorch's result, with and without a batch axis") {
  const StateDict file = vocoder_file(device);
  const auto apply = [&](const Tensor& x, DType dtype) {
    return ops::conv_transpose2d(
        x.to(dtype), file.at("plane.weight").to(dtype), file.at("plane.bias"),
        {.stride = {3, 1}, .padding = {2, 1}, .output_padding = {1, 2}, .dilation = {2, 3}, .groups = 2});
  };
  const Tensor x = file.at("plane.x"), y = file.at("plane.y");
  CHECK(distance(apply(x, DType::f64), y) < 1e-12);
  CHECK(distance(apply(x, DType::f32), y) < 1e-5);
  CHECK(distance(apply(x.reshape({4, 2, 3}), DType::f64), y.reshape({2, y.size(2), y.size(3)})) < 1e-12);
  CHECK(apply(x.slice(0, 0, 0), DType::f32).shape() == y.shape().with(0, 0));
}

CPU_TEST("conv_transpose: the layer starts as PyTorch's does, and misuse gets a message") {
  const nn::ConvTranspose2d layer(64, 8, {2, 3}, {.groups = 2});
  CHECK(layer.weight.shape() == Shape(64, 4, 2, 3));
  CHECK(layer.bias.shape() == Shape(8));
  CHECK(max(abs(layer.weight)).item<double>() == doctest::Approx(1 / std::sqrt(24.0)).epsilon(0.002));

  const Tensor x = zeros({1, 4, 5}), weight = zeros({4, 3, 2});
  CHECK_ERROR(ops::conv_transpose1d(x, zeros({3, 4, 2})),
              "conv_transpose1d: x has shape [1, 4, 5] and weight [3, 4, 2]");
  CHECK_ERROR(ops::conv_transpose2d(x, weight), "needs [in, out / groups, kernel height");
  CHECK_ERROR(ops::conv_transpose1d(x, weight, zeros(4)), "bias has shape [4], but weight [4, 3, 2] needs [3]");
  CHECK_ERROR(ops::conv_transpose1d(x, weight, {}, {.stride = 2, .output_padding = 2}), "output_padding is 2");
  CHECK_ERROR(ops::conv_transpose1d(x, weight, {}, {.padding = 3}), "padding 3 leaves a size of 0");
  CHECK_ERROR(ops::conv_transpose1d(x, weight, {}, {.groups = 3}), "groups is 3");
  CHECK_ERROR(ops::conv_transpose1d(x, weight, {}, {.stride = INT64_MAX}), "stride is");
  CHECK_ERROR(ops::conv_transpose1d(zeros({1, 4, 0}), weight), "needs a size in [1, 2^31)");
  CHECK_ERROR(nn::ConvTranspose1d(3, 4, 3, {.groups = 2}), "ConvTranspose1d: got 3 inputs");
}

DEVICE_TEST("convolution: first and second derivatives pass gradcheck, also those of pooling") {
  const auto passes = [&](auto layer, const Shape& shape, bool channels_last) {
    layer.to(device);
    // The square gives a linear layer a second derivative with respect to x.
    const auto call = [&](const Tensors& t) {
      const Tensor y = layer(channels_last ? t[0].channels_last() : t[0]);
      return y * y;
    };
    return gradcheck(layer, {randn(shape, {.device = device})}, call, {.order = 2});
  };
  for (const bool last : {false, true}) {
    CHECK(passes(nn::Conv1d(4, 2, 2, {.stride = 2, .padding = 1, .dilation = 2, .groups = 2}), {2, 4, 5}, last));
    CHECK(passes(nn::Conv2d(2, 2, 2, {.padding = {0, 1}}), {1, 2, 3, 2}, last));
    CHECK(passes(nn::ConvTranspose1d(2, 4, 2, {.output_padding = 1, .dilation = 2, .groups = 2}), {2, 2, 3}, last));
    CHECK(passes(nn::ConvTranspose2d(2, 2, 2, {.stride = 2, .padding = {1, 0}, .output_padding = 1}), {2, 2, 2}, last));
    CHECK(passes(nn::MaxPool2d(2, {.stride = 1, .padding = 1}), {1, 2, 3, 3}, last));
    CHECK(passes(nn::AvgPool1d(3, {.stride = 2, .padding = 1}), {2, 2, 5}, last));
  }
}

DEVICE_TEST("convolution: a gradient penalty under Autocast reaches the weight through the rounded copies") {
  const Geometry geometry = geometries()[0];
  const Tensors inputs = geometry.inputs(DType::bf16);
  const auto penalty_grad = [&](DType dtype, DType products) {
    Tensors t;
    for (const Tensor& input : inputs) t.push_back(input.to(dtype).to(device).detach().set_requires_grad());
    Tape tape;
    const Autocast autocast(products);
    const Tensor dx = tape.gradients(sum(geometry({t[0].channels_last(), t[1], t[2]})), {t[0]}, {.record = true})[0];
    tape.backward(mean(dx * dx));
    return t[1].grad();
  };
  const Tensor expected = penalty_grad(DType::f64, DType::f64);
  const double scale = max(abs(expected)).item<double>();
  CHECK(distance(penalty_grad(DType::f32, DType::bf16) / scale, expected / scale) < 2e-2);
}
