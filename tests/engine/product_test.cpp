// Matrix products of each size, layout and precision, and Autocast.
#include <thread>

#include "tests/support/gpu_memory.hpp"
#include "tests/support/guards.hpp"

namespace {

/// Whole numbers from -2 to 2. Their products and sums are exact in every precision, so results must be equal.
Tensor small_integers(const Shape& shape, const TensorOptions& options) {
  return ((rand(shape) * 5).to(DType::i32) - 2).to(options.dtype).to(options.device);
}

/// The result of `function` and its inputs' gradients.
Tensors with_grads(const std::function<Tensor(const Tensors&)>& function, Tensors inputs, const Tensor& dy) {
  for (Tensor& input : inputs) input = input.detach().set_requires_grad();
  Tape tape;
  Tensors results = {function(inputs)};
  tape.backward(results[0], dy.to(results[0].device()).to(results[0].dtype()));
  for (const Tensor& input : inputs) results.push_back(input.grad());
  return results;
}

/// Compares with f64 on the CPU. A result is rounded once, to its own dtype.
void check_exact(const std::function<Tensor(const Tensors&)>& function, const Tensors& inputs, const Shape& result) {
  const Tensor dy = small_integers(result, {DType::f64});
  Tensors wide;
  for (const Tensor& input : inputs) wide.push_back(input.to(Device::cpu()).to(DType::f64));
  const Tensors expected = with_grads(function, wide, dy);
  const Tensors actual = with_grads(function, inputs, dy);
  for (std::size_t i = 0; i < actual.size(); ++i) {
    CHECK_MESSAGE(identical(actual[i], expected[i].to(actual[i].dtype())), "result or gradient ", i);
  }
}

struct Precision {
  DType stored, products;
  bool tf32 = false;
};

void in_each_precision(const std::function<void(DType)>& body) {
  using enum DType;
  for (const Precision precision : std::initializer_list<Precision>{
           {f64, f64}, {f32, f32}, {f32, f32, true}, {bf16, bf16}, {f16, f16}, {f32, bf16}, {f32, f16}}) {
    INFO(precision.stored, " as ", precision.products, ", tf32 ", precision.tf32);
    const Autocast autocast(precision.products);
    gpu::allow_tf32(precision.tf32);
    body(precision.stored);
    gpu::allow_tf32(false);
  }
}

Tensor apply_linear(const Tensors& in) { return linear(in[0], in[1], in[2]); }
Tensor apply_matmul(const Tensors& in) { return matmul(in[0], in[1]); }

}  // namespace

DEVICE_TEST("products: linear and its gradients are exact at each size and precision") {
  const GuardBytes guards(device);
  // On a GPU, a side above 2048 goes to cuBLASLt.
  const std::vector<std::array<int64_t, 3>> sizes = {
      {1, 1, 1},      {256, 512, 528}, {500, 300, 48}, {5, 3, 7},    {256, 10, 512}, {96, 64, 784},
      {33, 36, 130},  {256, 512, 36},  {1, 40, 64},    {40, 1, 64},  {40, 64, 1},    {2056, 64, 72},
      {16, 2056, 24}, {24, 16, 2056},  {2049, 3, 5},   {1, 7, 2051}, {2051, 1, 1},   {0, 4, 4}};
  in_each_precision([&](DType dtype) {
    const TensorOptions options{dtype, device};
    for (const std::array<int64_t, 3>& size : sizes) {
      const int64_t m = size[0], n = size[1], k = size[2];
      INFO(Shape(m, n, k));
      const Tensor x = small_integers({m, k}, options), weight = small_integers({n, k}, options);
      const Tensor bias = small_integers(n + 1, options);
      check_exact(apply_linear, {x, weight, bias.slice(0, 0, n)}, {m, n});
      if (dtype == DType::f32) check_exact(apply_linear, {x, weight, bias.slice(0, 1, n + 1)}, {m, n});
    }
  });
}

DEVICE_TEST("products: transposed, sliced, misaligned and repeated operands") {
  const GuardBytes guards(device);
  in_each_precision([&](DType dtype) {
    const auto operand = [&](int layout, int64_t rows, int64_t columns) {
      if (layout == 0) return small_integers({2, rows, columns}, {dtype, device});
      if (layout == 1) return small_integers({2, columns, rows}, {dtype, device}).transpose(1, 2);
      if (layout == 2) return small_integers({2, rows, columns + 4}, {dtype, device}).slice(2, 1, columns + 1);
      return small_integers({1, rows, columns}, {dtype, device}).expand({2, rows, columns});
    };
    for (const int64_t k : {44, 2052}) {
      for (int layouts = 0; layouts < 16; ++layouts) {
        INFO("k ", k, ", layouts ", layouts / 4, " and ", layouts % 4);
        check_exact(apply_matmul, {operand(layouts / 4, 36, k), operand(layouts % 4, k, 8)}, {2, 36, 8});
      }
    }
  });
  const TensorOptions options{.device = device};
  check_exact(apply_matmul, {small_integers({70000, 2, 3}, options), small_integers({70000, 3, 2}, options)},
              {70000, 2, 2});
}

// Only the last terms are not zero, so each precision holds the sum exactly, and a split that drops one shows.
GPU_TEST_IN("gpu-batches", "products: no split of k drops a term, in any precision, layout or epilogue") {
  std::vector<int64_t> lengths = {11528, 12673};
  for (int64_t tiles : {36, 48, 60, 64, 70, 96, 120, 126, 180, 198, 240, 256, 360}) {
    for (const int64_t rest : {1, 2, 3, 4, 8, 16}) lengths.push_back(64 * tiles + rest);
  }
  in_each_precision([&](DType dtype) {
    const TensorOptions options{dtype, Device::cuda()};
    for (const int64_t k : lengths) {
      for (const int64_t side : {64, 128, 768}) {
        INFO("k ", k, ", side ", side);
        const Tensor marks = (arange(k, {.device = options.device}) >= double(k - 100)).to(dtype);
        const Tensor wide = marks.expand({side, k}).contiguous(), tall = wide.transpose(0, 1).contiguous();
        const auto error = [](const Tensor& x, double expected) { return max(abs(x - expected)); };
        Tensor bias = ones(side, options).set_requires_grad(), weight = ones({side, side}, options).set_requires_grad();
        Tensor worst = error(linear(wide, wide, bias), 101);
        for (const Tensor& a : {wide, tall.transpose(0, 1)}) {
          for (const Tensor& b : {tall, wide.transpose(0, 1)}) worst = worst + error(matmul(a, b), 100);
        }
        Tape tape;
        const Tensor y = linear(tall, weight, bias);
        tape.backward(y, tall.to(y.dtype()));
        CHECK((worst + error(weight.grad(), 100) + error(bias.grad(), 100)).item<double>() == 0);
      }
    }
  });
  const TensorOptions halves{DType::f16, Device::cuda()};
  CHECK(values(matmul(ones({128, 11528}, halves), ones({11528, 128}, halves))) ==
        Values(std::size_t{128} * 128, 11528));
}

TEST_CASE("products: operands and results whose rows are more than 2 GiB apart" * doctest::test_suite("gpu-huge") *
          doctest::skip(!gpu_has_memory(30))) {
  const TensorOptions options{DType::bf16, Device::cuda()};
  const int64_t pitch = (int64_t{1} << 30) + 64;
  const Tensor dense = small_integers({3, 4096}, options), other = small_integers({256, 4096}, options);
  Tensor spread = empty({3, pitch}, options).slice(1, 0, 4096);
  spread.copy_from(dense);
  CHECK(identical(linear(spread, other), linear(dense, other)));
  CHECK(identical(linear(other, spread), linear(other, dense)));
  CHECK(identical(matmul(spread.transpose(0, 1), dense), matmul(dense.transpose(0, 1), dense)));
  spread = {};

  Tensor weight = ones({pitch, 1}, options);
  weight.slice(0, pitch - 1, pitch).fill(5);
  const Tensor y = linear(tensor({{1.0}, {2.0}}, options), weight, weight.reshape({-1}));
  CHECK(values(y.slice(1, pitch - 2, pitch)) == Values{2, 10, 3, 15});
  CHECK(values(-max(-y, 1)) == Values{2, 3});
  empty_cache(options.device);
}

DEVICE_TEST("products: operands are rounded to the precision, and no further") {
  for (const int64_t k : {64, 4096}) {
    const auto product_of = [&](double value) {
      const Tensor first = eq(arange(k, {.device = device}), 0).to(DType::f32).expand({64, k}).contiguous();
      return max(linear(first * value, first)).item<double>();
    };
    CHECK(product_of(1 + 0x1p-23) == 1 + 0x1p-23);
    CHECK(std::isnan(product_of(kNan)));
    gpu::allow_tf32(true);
    CHECK(product_of(1 + 0x1p-10 + 0x1p-20) == (device.is_cuda() ? 1 + 0x1p-10 : 1 + 0x1p-10 + 0x1p-20));
    CHECK(std::isnan(product_of(kNan)));
    gpu::allow_tf32(false);
    // 257 rounds to 256 in bf16, and 256 - 256 is 0.
    const Autocast autocast(DType::bf16);
    const Tensor signs =
        where(arange(k, {.device = device}) < double(k) / 2, ones(1, {.device = device}), -1).reshape({1, k});
    CHECK(linear(where(signs > 0, signs * 257, 256), signs).item<double>() == 0);
  }
}

DEVICE_TEST("products: linear_gelu gives what its two parts give") {
  const auto fused = [](const Tensors& t) { return ops::linear_gelu(t[0], t[1], t.size() > 2 ? t[2] : Tensor()); };
  const auto parts = [](const Tensors& t) { return gelu_tanh(linear(t[0], t[1], t.size() > 2 ? t[2] : Tensor())); };
  for (const int64_t outputs : {1024, 1023}) {
    const int64_t rows = device.is_cuda() ? 1500 : 5;
    Tensors inputs = {small_integers({2, rows, 512}, {}), small_integers({outputs, 512}, {}) / 32,
                      small_integers(outputs, {})};
    for (const DType dtype : {DType::bf16, DType::f16, DType::f32}) {
      if (dtype == DType::f16) inputs.pop_back();
      const Tensors got = with_gradients(fused, inputs, {dtype, device});
      const Tensors expected = with_gradients(parts, inputs, {dtype, device});
      CHECK(max(abs(got[0].to(DType::f32) - expected[0]) / (abs(expected[0]) + 1)).item<double>() <
            (dtype == DType::bf16 ? 0x1p-6 : 0x1p-9));
      CHECK(identical(Tensors(got.begin() + 1, got.end()), Tensors(expected.begin() + 1, expected.end())));
    }
  }
  CHECK_ERROR(ops::linear_gelu(zeros({2, 3}), zeros({2, 4})), "linear_gelu: x has shape [2, 3] and weight [2, 4]");
}

DEVICE_TEST("products: gelu_mlp gives what its three parts give, and does not keep the GELU's result") {
  const auto fused = [](const Tensors& t) { return gelu_mlp(t[0], t[1], t[2], t[3], t[4]); };
  const auto parts = [](const Tensors& t) { return linear(gelu_tanh(linear(t[0], t[1], t[2])), t[3], t[4]); };
  const auto drawn = [&](int64_t rows, int64_t width, DType dtype) {
    const TensorOptions on = {dtype, device};
    return Tensors{randn({2, rows, width}, on), randn({4 * width, width}, on) / std::sqrt(width), randn(4 * width, on),
                   randn({width, 4 * width}, on) / std::sqrt(4 * width), randn(width, on)};
  };
  const Tensors small = drawn(2, 2, DType::f64);
  CHECK(gradcheck(fused, small, {.order = 2}));
  CHECK(gradcheck([&](const Tensors& t) { return gelu_mlp(small[0], small[1], {}, t[0], {}); }, {small[3]},
                  {.order = 2}));

  const int64_t rows = device.is_cuda() ? 1500 : 40, width = device.is_cuda() ? 256 : 32;
  Tensors inputs = drawn(rows, width, DType::f32);
  CHECK(identical(with_gradients(fused, inputs, {DType::f32, device}),
                  with_gradients(parts, inputs, {DType::f32, device})));
  const Tensors expected = with_gradients(parts, inputs, {DType::f64, device});
  const auto check_in_bf16 = [&](const auto& call) {
    const Tensors got = with_gradients(call, inputs, {DType::f32, device});
    for (std::size_t i = 0; i < got.size(); ++i)
      CHECK((ops::vector_norm(got[i] - expected[i]) / ops::vector_norm(expected[i])).item<double>() < 0x1p-6);
  };
  check_in_bf16([&](const Tensors& t) {
    return fused({t[0].to(DType::bf16), t[1].to(DType::bf16), t[2].to(DType::bf16), t[3], t[4]});
  });
  const Autocast autocast(DType::bf16);
  check_in_bf16(fused);

  for (Tensor& input : inputs) input.set_requires_grad();
  const auto held = [&](const auto& call) {
    const Tape tape;
    const Tensor y = call(inputs);
    return memory_stats(device).in_use;
  };
  CHECK(held(parts) - held(fused) >= 0.8 * double(2 * rows * 4 * width * size_of(DType::bf16)));
  CHECK_ERROR(gelu_mlp(small[0], small[1], {}, small[1], {}), "gelu_mlp: x has shape [2, 2, 8] and weight [8, 2]");
}

DEVICE_TEST("products: have second derivatives, under an Autocast too") {
  const TensorOptions on = {DType::f64, device};
  const auto layers = [](const Tensors& t) { return matmul(ops::linear_gelu(t[0], t[1], t[2]), t[3]); };
  const Tensors inputs = {randn({2, 3, 4}, on), randn({5, 4}, on), randn(5, on), randn({2, 5, 2}, on)};
  CHECK(gradcheck(layers, inputs, {.order = 2}));

  const auto penalty_gradient = [&](DType dtype, DType products) {
    Tensors t;
    for (const Tensor& input : inputs) t.push_back(input.to(dtype).detach().set_requires_grad());
    Tape tape;
    const Autocast autocast(products);
    const Tensor slope = tape.gradients(sum(layers(t)), {t[0]}, {.record = true, .loss_scale = 8})[0];
    return tape.gradients(mean(pow(slope, 2)), {t[1]}, {.loss_scale = 8})[0];
  };
  CHECK(distance(penalty_gradient(DType::f32, DType::f16), penalty_gradient(DType::f64, DType::f64)) < 0.02);
}

DEVICE_TEST("autocast: a weight that is used many times is rounded once, and again when it has changed") {
  Tensor weight = small_integers({2048, 2048}, {.device = device}).set_requires_grad();
  const Tensor x = ones({1, 2048}, {.device = device}).set_requires_grad();
  const Tape tape;
  const Autocast autocast(DType::bf16);
  const Tensor first = linear(x, weight);
  const int64_t before = memory_stats(device).in_use;
  for (int use = 0; use < 3; ++use) CHECK(identical(linear(x, weight), first));
  CHECK(memory_stats(device).in_use - before < weight.numel());
  CHECK(identical(matmul(x, weight), linear(x, weight.detach().transpose(0, 1))));
  weight.fill(1);
  CHECK(values(linear(x, weight)) == Values(2048, 2048));
}

DEVICE_TEST("autocast: a weight that was written through its address is rounded again") {
  const Tensor weight = ones({1, 4096}, {.device = device}).set_requires_grad();
  const Tensor x = ones({1, 4096}, {.device = device}).set_requires_grad();
  Tensor alias = from_blob(weight.data_ptr(), weight.shape(), weight.options());
  const Tape tape;
  const Autocast autocast(DType::bf16);
  CHECK(linear(x, weight).item<int>() == 4096);
  alias.fill(2);
  CHECK(linear(x, weight).item<int>() == 8192);
}

DEVICE_TEST("autocast: products and losses take its dtypes, and parameters keep theirs") {
  nn::Linear layer(8, 4);
  layer.to(device);
  const Tensor x = randn({6, 8}, {.device = device});
  {
    Tape tape;
    const Autocast autocast(DType::bf16);
    const Tensor y = layer(x);
    CHECK(y.dtype() == DType::bf16);
    CHECK(matmul(x, x.transpose(0, 1)).dtype() == DType::bf16);
    CHECK(layer(x.to(DType::f64)).dtype() == DType::f64);
    CHECK((x + x).dtype() == DType::f32);
    CHECK(mse_loss(y, y).dtype() == DType::f32);
    const Tensor loss = cross_entropy(y, zeros(6, {DType::i64, device}));
    CHECK(loss.dtype() == DType::f32);
    {
      const Autocast inner(DType::f32);
      CHECK(layer(x).dtype() == DType::f32);
    }
    std::thread([&] { CHECK(layer(x).dtype() == DType::f32); }).join();
    tape.backward(loss);
    CHECK(gradcheck(layer, x));
  }
  CHECK(layer(x).dtype() == DType::f32);
  CHECK(layer.weight.grad().dtype() == DType::f32);
  CHECK(layer.bias.grad().dtype() == DType::f32);
  CHECK_ERROR(Autocast(DType::i32), "Autocast: got dtype i32");
}
