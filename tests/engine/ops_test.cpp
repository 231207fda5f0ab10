#include <hwy/targets.h>

#include <numbers>

#include "tests/support/guards.hpp"

namespace {

struct Unary {
  const char* name;
  Tensor (*op)(const Tensor&);
  double (*formula)(double);
  bool positive = false;
};

double logistic(double x) { return 1 / (1 + std::exp(-x)); }

const std::vector<Unary> kUnary = {
    {"exp", norma::exp, [](double x) { return std::exp(x); }},
    {"log", norma::log, [](double x) { return std::log(x); }, true},
    {"sqrt", norma::sqrt, [](double x) { return std::sqrt(x); }, true},
    {"abs", norma::abs, [](double x) { return std::abs(x); }},
    {"sin", norma::sin, [](double x) { return std::sin(x); }},
    {"cos", norma::cos, [](double x) { return std::cos(x); }},
    {"tanh", norma::tanh, [](double x) { return std::tanh(x); }},
    {"sigmoid", sigmoid, logistic},
    {"relu", relu, [](double x) { return std::max(x, 0.0); }},
    {"silu", silu, [](double x) { return x * logistic(x); }},
    {"gelu", gelu, [](double x) { return x * (1 + std::erf(x / std::numbers::sqrt2)) / 2; }},
    {"gelu_tanh", gelu_tanh,
     [](double x) { return x * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x))) / 2; }},
    {"square", [](const Tensor& x) { return pow(x, 2); }, [](double x) { return x * x; }},
    {"pow", [](const Tensor& x) { return pow(x, -1.5); }, [](double x) { return std::pow(x, -1.5); }, true},
    {"negate", [](const Tensor& x) { return -x; }, [](double x) { return -x; }},
    {"x + c", [](const Tensor& x) { return x + 2; }, [](double x) { return x + 2; }},
    {"c + x", [](const Tensor& x) { return 2 + x; }, [](double x) { return 2 + x; }},
    {"x - c", [](const Tensor& x) { return x - 2; }, [](double x) { return x - 2; }},
    {"c - x", [](const Tensor& x) { return 2 - x; }, [](double x) { return 2 - x; }},
    {"x * c", [](const Tensor& x) { return x * 3; }, [](double x) { return x * 3; }},
    {"c * x", [](const Tensor& x) { return 3 * x; }, [](double x) { return 3 * x; }},
    {"x / c", [](const Tensor& x) { return x / 3; }, [](double x) { return x / 3; }},
    {"c / x", [](const Tensor& x) { return 3 / x; }, [](double x) { return 3 / x; }, true}};

double tolerance(DType dtype) { return std::array{1e-12, 2e-6, 1e-3, 8e-3}.at(int(dtype)); }

struct Op {
  const char* name;
  std::vector<Shape> shapes;
  Tensor (*call)(const Tensors&);
};

Tensor indices(std::initializer_list<double> list, const Tensor& like) {
  return tensor(list, {DType::i64, like.device()});
}

// clang-format off
const std::vector<Op> kOps = {
    {"add", {{3, 1, 4}, {5, 1}}, [](const Tensors& t) { return t[0] + t[1]; }},
    {"subtract", {{}, {2, 3}}, [](const Tensors& t) { return t[0] - t[1]; }},
    {"multiply", {{3, 16}, {16}}, [](const Tensors& t) { return t[0] * t[1]; }},
    {"multiply by itself", {{70001}}, [](const Tensors& t) { return t[0] * t[0]; }},
    {"divide", {{3, 4}, {3, 1}}, [](const Tensors& t) { return t[0] / (abs(t[1]) + 1); }},
    {"where", {{3, 4}, {4}}, [](const Tensors& t) { return where(t[0] > 0, t[0], t[1]) + where(t[0] < 0, t[1], 2); }},
    {"views", {{2, 3, 4}}, [](const Tensors& t) { return t[0].permute({2, 0, 1}).slice(0, 1, 4, 2).reshape({-1, 1, 3}).expand({4, 2, 3}).transpose(0, 2).contiguous().clone(); }},
    {"to", {{5}}, [](const Tensors& t) { return (t[0].to(Device::cpu()) * 2).to(t[0].device()); }},
    {"cat", {{2, 1}, {2, 0}, {2, 3}}, [](const Tensors& t) { return cat({t[0], t[1], t[2], t[0]}, -1); }},
    {"index_select", {{2, 4, 3}}, [](const Tensors& t) { return index_select(t[0], 1, indices({3, 0, 3}, t[0])); }},
    {"embedding", {{5, 70}}, [](const Tensors& t) { return embedding(t[0], indices({4, 0, 4, 1}, t[0]).reshape({2, 2})); }},
    {"sum", {{3, 4}}, [](const Tensors& t) { return sum(t[0]); }},
    {"sum of axes", {{3, 4, 5}}, [](const Tensors& t) { return sum(t[0], {0, -1}, true); }},
    {"mean", {{70000}}, [](const Tensors& t) { return mean(t[0]); }},
    {"mean of an axis", {{2, 20000, 3}}, [](const Tensors& t) { return mean(t[0], 1); }},
    {"max", {{3, 4}}, [](const Tensors& t) { return max(t[0]) + max(t[0], 0); }},
    {"matmul", {{3, 4}, {4, 5}}, [](const Tensors& t) { return matmul(t[0], t[1]); }},
    {"matmul, transposed", {{4, 3}, {5, 8}}, [](const Tensors& t) { return matmul(t[0].transpose(0, 1), t[1].slice(1, 1, 5).transpose(0, 1)); }},
    {"matmul, batched", {{2, 1, 3, 4}, {3, 4, 2}}, [](const Tensors& t) { return matmul(t[0], t[1]); }},
    {"matmul, one batch", {{3, 4}, {2, 4, 2}}, [](const Tensors& t) { return matmul(t[0], t[1]); }},
    {"matmul, vectors", {{4}, {2, 4, 3}, {3}}, [](const Tensors& t) { return matmul(matmul(t[0], t[1]), t[2]); }},
    {"linear", {{2, 3, 4}, {5, 4}, {5}}, [](const Tensors& t) { return linear(t[0], t[1], t[2]); }},
    {"linear, empty", {{2, 0}, {5, 0}, {5}}, [](const Tensors& t) { return linear(t[0], t[1], t[2]); }},
    {"softmax", {{3, 5, 2}}, [](const Tensors& t) { return softmax(t[0], 1); }},
    {"log_softmax", {{3, 3000}}, [](const Tensors& t) { return log_softmax(t[0]); }},
    {"cross_entropy", {{3, 5}}, [](const Tensors& t) { return cross_entropy(t[0], indices({4, -100, 0}, t[0])); }},
    {"mse_loss", {{3, 5}, {3, 5}}, [](const Tensors& t) { return mse_loss(t[0], t[1]); }}};
// clang-format on

}  // namespace

DEVICE_TEST("ops: each function of one tensor has the right values and gradient") {
  for (int64_t targets = hwy::SupportedTargets(); targets != 0; targets &= device.is_cuda() ? 0 : targets - 1) {
    hwy::SetSupportedTargetsForTest(targets);
    for (const Unary& unary : kUnary) {
      INFO(std::string(unary.name));
      const Tensor draw = randn(1000, {DType::f64, device}) * 2;
      const Tensor x = unary.positive ? abs(draw) + 0.1 : draw;
      CHECK(gradcheck(unary.op, x.slice(0, 0, 8)));
      for (const DType dtype : kFloats) {
        Values expected = values(x.to(dtype));
        for (double& value : expected) value = unary.formula(value);
        const auto call = [&](const Tensors& t) { return unary.op(t[0]); };
        const Tensors got = with_gradients(call, {x}, {dtype, device});
        CHECK(distance(got[0], expected) < tolerance(dtype));
        // A loop's vectors and its last few elements round alike, so the bits do not depend on the thread count.
        const Tensor every_third = x.to(dtype).slice(0, 0, 9, 3);
        if (!device.is_cuda()) CHECK(identical(unary.op(every_third), got[0].slice(0, 0, 9, 3)));
        CHECK(distance(got[1], with_gradients(call, {x.to(dtype)}, {DType::f64})[1]) < tolerance(dtype) * 2);
      }
    }
  }
  hwy::SetSupportedTargetsForTest(0);
}

DEVICE_TEST("ops: the ends of the range") {
  const Tensor x = tensor({-1e30, -200, 200, 1e30}, {.device = device});
  CHECK(values(exp(x)) == Values{0, 0, kInf, kInf});
  CHECK(values(sigmoid(x)) == Values{0, 0, 1, 1});
  for (const auto activation : {relu, silu, gelu, gelu_tanh}) {
    const Tensors got = with_gradients([&](const Tensors& t) { return activation(t[0]); }, {x}, x.options());
    CHECK(identical(got[0], relu(x)));
    CHECK(distance(got[1], {0, 0, -0.375, -0.9375}) == 0);
    CHECK(std::isnan(activation(full({}, kNan, x.options())).item<float>()));
  }
  const Tensor odd = tensor({0, -1, 1e-42, kInf, kNan, 1e9, 4e4, 3e4, -0.5, 1e-20}, x.options());
  const auto cube = +[](const Tensor& t) { return pow(t, 3); };
  const auto root = +[](const Tensor& t) { return pow(t, -0.5); };
  if (!device.is_cuda()) CHECK(values(cube(tensor({2, 3, -5, 1e30}))) == Values{8, 27, -125, kInf});
  for (const auto function : {norma::log, norma::sin, norma::cos, cube, root}) {
    const Tensor got = function(odd), exact = function(odd.to(DType::f64));
    CHECK(identical(ne(got, got), ne(exact, exact)));
    CHECK(distance(where(eq(got, got), got, 0), where(eq(got, got), exact, 0)) < 1e-6);
  }
  const Tensor tail = abs(gelu(arange(300) / -100 - 12));
  CHECK(sum((tail > 0) * (tail < 1.2e-38)).item<int>() == 0);  // subnormals would slow the CPU's next product
  CHECK(values(softmax(tensor({1000, 1000, -kInf}, x.options()))) == Values{0.5, 0.5, 0});
}

DEVICE_TEST("ops: each passes gradcheck, and agrees in every dtype with f64 on the CPU") {
  const GuardBytes guards(device);
  for (const Op& op : kOps) {
    INFO(std::string(op.name));
    Tensors inputs;
    for (const Shape& shape : op.shapes) inputs.push_back(randn(shape, {DType::f64, device}));
    CHECK(gradcheck(op.call, inputs));
    for (const DType dtype : kFloats) {
      INFO(dtype);
      for (Tensor& input : inputs) input = input.to(dtype);
      const Tensors got = with_gradients(op.call, inputs, {dtype, device});
      const Tensors expected = with_gradients(op.call, inputs, {DType::f64});
      CHECK(got[0].dtype() == dtype);
      for (std::size_t i = 0; i < got.size(); ++i) CHECK(distance(got[i], expected[i]) < tolerance(dtype) * 4);
    }
  }
}

DEVICE_TEST("ops: known values") {
  const TensorOptions on{.device = device};
  const Tensor a = tensor({{1, 2, 3}, {6, 5, 4}}, on);
  const Tensor b = tensor({1, 5, 4}, on);
  CHECK(values(a + b) == Values{2, 7, 7, 7, 10, 8});
  CHECK(values(a - b) == Values{0, -3, -1, 5, 0, 0});
  CHECK(values(a * b) == Values{1, 10, 12, 6, 25, 16});
  CHECK(distance(a / b, {1, 0.4, 0.75, 6, 1, 1}) < 1e-7);
  CHECK(values(cat({a < b, a <= b, eq(a, b)}, 1)) == Values{0, 1, 1, 1, 1, 1, 1, 0, 0, 0, 0, 0, 0, 1, 1, 0, 1, 1});
  CHECK(values(cat({a > b, a >= b, ne(a, b)}, 1)) == Values{0, 0, 0, 1, 0, 0, 0, 1, 1, 1, 0, 0, 1, 1, 1, 1, 0, 0});
  CHECK(values(where(a > 3, a, b)) == Values{1, 5, 4, 6, 5, 4});
  CHECK(values(sum(a, 0)) == Values{7, 7, 7});
  CHECK(values(mean(a, -1, true)) == Values{2, 5});
  CHECK(values(max(a, 1)) == Values{3, 6});
  CHECK(values(argmax(a, 1)) == Values{2, 0});
  CHECK(values(index_select(a, 1, indices({2, 0}, a))) == Values{3, 1, 4, 6});
  CHECK(values(matmul(a, a.transpose(0, 1))) == Values{14, 28, 28, 77});
  CHECK(values(matmul(a.reshape({2, 1, 3}), a.reshape({2, 3, 1}))) == Values{14, 77});
  CHECK(values(linear(b, a, tensor({10, 20}, on))) == Values{33, 67});
  CHECK(distance(softmax(log(a)), {1 / 6.0, 2 / 6.0, 3 / 6.0, 6 / 15.0, 5 / 15.0, 4 / 15.0}) < 1e-6);
  CHECK(distance(exp(log_softmax(log(a), 0)), values(a / 7)) < 1e-6);
  CHECK(distance(cross_entropy(log(a), indices({2, 1}, a)), Values{(std::log(2) + std::log(3)) / 2}) < 1e-6);
  CHECK(distance(cross_entropy(log(a), indices({2, 1}, a), {.ignore_index = 1}), Values{std::log(2)}) < 1e-6);
  CHECK(distance(mse_loss(a, b), Values{35 / 6.0}) < 1e-6);
  CHECK(sum(zeros({0, 3}, on), 0).to_vector<int>() == std::vector{0, 0, 0});
}

DEVICE_TEST("ops: long reductions, ties and NaN") {
  const Tensor x = zeros({3, 300000}, {.device = device});
  x.slice(1, 70000, INT64_MAX, 90000).fill(2);
  x.slice(0, 2, 3).slice(1, 200000, 200002).fill(kNan);
  CHECK(values(argmax(x, 1)) == Values{70000, 70000, 200000});
  CHECK(values(argmax(x.transpose(0, 1), 0)) == Values{70000, 70000, 200000});
  CHECK(std::isnan(max(x).item<float>()));
  CHECK(sum(full(20000000, 0.1, {.device = device})).item<double>() == doctest::Approx(2e6).epsilon(3e-6));
  const auto shared = with_gradients([](const Tensors& t) { return max(t[0]); }, {tensor({2, 1, 2})}, x.options());
  CHECK(values(shared[1]) == Values{0.5, 0, 0.5});
}

DEVICE_TEST("ops: mixed dtypes") {
  const auto of = [&](DType dtype) { return full(2, 200, {dtype, device}); };
  CHECK((of(DType::f16) + of(DType::bf16)).dtype() == DType::f32);
  CHECK((of(DType::i64) * of(DType::f16)).dtype() == DType::f16);
  CHECK((of(DType::i32) / of(DType::i32)).dtype() == DType::f32);
  CHECK((of(DType::i32) + 1).dtype() == DType::i32);
  CHECK(values(of(DType::i32) * 0.501) == values(of(DType::f32) * 0.501));
  CHECK(values(of(DType::u8) * 2) == Values{400, 400});
  CHECK(sum(of(DType::u8)).item<int>() == 400);
  CHECK(values(of(DType::i64) > 199.5) == Values{1, 1});
  for (const DType dtype : kFloats) CHECK(eq(full({}, 0.1, {dtype, device}), 0.1).item<bool>());
}

DEVICE_TEST("ops: misuse throws, and the library goes on working") {
  const Tensor x = ones({2, 3}, {.device = device});
  CHECK_ERROR(x + x.transpose(0, 1), "add: got shapes [2, 3] and [3, 2]");
  CHECK_ERROR(matmul(x, x), "matmul: got shapes [2, 3] and [2, 3]");
  CHECK_ERROR(linear(x, x, x), "bias has shape [2, 3]");
  CHECK_ERROR(sum(x, {0, -2}), "at most once");
  CHECK_ERROR(max(x.slice(0, 0, 0)), "needs an element");
  CHECK_ERROR(cat({x, x.transpose(0, 1)}, 0), "may differ only on axis 0");
  CHECK_ERROR(where(x, x, x), "needs boolean");
  CHECK_ERROR(index_select(x, 0, x), "indices is f32");
  CHECK_ERROR(cross_entropy(x, indices({0}, x)), "labels [1]");
  CHECK_ERROR(softmax(x.to(DType::i32)), "x is i32");
  for (const double bad : {-1.0, 3.0, 1e15}) {
    CHECK_ERROR(index_select(x, 1, indices({0, bad}, x)), fmt::format("index {:.0f}, but needs one in [0, 3)", bad));
    CHECK_ERROR(cross_entropy(x, indices({0, bad}, x)), fmt::format("label {:.0f}, but needs one in [0, 3)", bad));
    CHECK(sum(x).item<int>() == 6);
  }
}

DEVICE_TEST("ops: pow in 16 bits has little more than the error of rounding, over the whole range") {
  for (const DType dtype : {DType::f16, DType::bf16}) {
    const double reach = dtype == DType::f16 ? 9 : 80, step = dtype == DType::f16 ? 0x1p-10 : 0x1p-7;
    for (const double exponent : {0.3, -1.0, 1.7, 3.0, -31.5, 40.0}) {
      const Tensor logs = (rand(4096, {DType::f64}) * 2 - 1) * (reach / std::max(1.0, std::abs(exponent)));
      const Tensor x = exp(logs).to(dtype);
      const Tensor ratio = pow(x.to(device), exponent).to(Device::cpu()) / pow(x.to(DType::f64), exponent);
      CHECK_MESSAGE(max(abs(ratio - 1)).item<double>() < 0.55 * step, dtype, " to the ", exponent);
    }
    const Tensor special = tensor({0, -0.0, kInf, kNan, -2, 1, 3, 0x1p-20}, {dtype, device});
    CHECK(identical(pow(special, 3), pow(special.to(Device::cpu()).to(DType::f64), 3).to(dtype)));
  }
}

DEVICE_TEST("ops: the mean of large integers does not wrap around") {
  const Tensor x = full({2, 3}, 1.7e18, {DType::i64, device});
  CHECK(mean(x).item<float>() == 1.7e18F);
  CHECK(mean(x.expand({5, 2, 3}), {0, 2}).to_vector<float>() == std::vector(2, 1.7e18F));
}

DEVICE_TEST("ops: relu passes the gradient of a NaN on") {
  for (const DType dtype : kFloats) {
    Tensor x = tensor({kNan, -1, 0, 1}, {dtype, device}).set_requires_grad();
    Tape tape;
    tape.backward(relu(x), full(4, 3, x.options()));
    CHECK(values(x.grad()) == Values{3, 0, 0, 3});
  }
}
