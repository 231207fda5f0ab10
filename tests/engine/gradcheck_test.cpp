#include "tests/support/test.hpp"

namespace {

enum class Bug { none, dropped_mean, one_percent, all_zero, one_element, not_a_number };

/// LayerNorm as a user would write it, with a planted bug in its gradient.
Tensor planted(const Tensor& input, Bug bug) {
  const Tensor x = input.detach();
  const Tensor centred = x - mean(x, -1, true);
  const Tensor r = 1 / sqrt(mean(centred * centred, -1, true) + 1e-5);
  const Tensor y = centred * r;
  return record("planted", y, {input}, [=](const Tensor& dy) {
    Tensor dx = r * (dy - y * mean(dy * y, -1, true) - mean(dy, -1, true) * (bug == Bug::dropped_mean ? 0 : 1));
    if (bug == Bug::one_percent) dx = dx * 1.01;
    if (bug == Bug::all_zero) dx.fill(0);
    if (bug == Bug::one_element) dx.slice(0, 2, 3).slice(1, 5, 6).fill(0.5);
    if (bug == Bug::not_a_number) dx.slice(0, 0, 1).fill(kNan);
    return Tensors{dx};
  });
}

/// Its gradient for x is right, and for its weight, wrong.
struct BadScale : nn::Module {
  void visit(nn::Visitor& visitor) override { visitor.parameter("scale", scale); }
  Tensor operator()(const Tensor& x) const { return x * (scale * 0.99 + scale.detach() * 0.01); }
  Tensor scale = ones(8).set_requires_grad();
};

/// x, with its gradient multiplied by `factor`.
Tensor with_gradient_times(const Tensor& x, double factor) {
  return record("skewed", x.detach().clone(), {x}, [=](const Tensor& dy) { return Tensors{dy * factor}; });
}

/// "right", "wrong" or "cannot tell".
std::string verdict_of(const std::function<Tensor(const Tensor&)>& function, const Tensor& x) {
  const GradcheckReport report = gradcheck(function, x);
  if (report) return "right";
  return report.message.find("cannot tell") != std::string::npos ? "cannot tell" : "wrong";
}

/// The function passes, and fails once its gradient is off by 0.1 % or is lost.
void check_tells_apart(const char* name, const std::function<Tensor(const Tensor&)>& function, const Tensor& x) {
  INFO(std::string(name), " of ", x.numel());
  CHECK(gradcheck(function, x));
  for (const double factor : {1.001, 0.0}) {
    CHECK(verdict_of([&](const Tensor& t) { return function(with_gradient_times(t, factor)); }, x) == "wrong");
  }
}

}  // namespace

DEVICE_TEST("gradcheck: planted bugs are caught, in a small and in a large input") {
  for (const Shape& shape : {Shape{4, 8}, Shape{64, 1024}}) {
    const Tensor x = randn(shape, {.device = device});
    const auto check = [&](Bug bug) { return gradcheck([&](const Tensor& t) { return planted(t, bug); }, x); };
    CHECK(check(Bug::none));
    for (const Bug bug : {Bug::dropped_mean, Bug::one_percent, Bug::all_zero, Bug::not_a_number}) {
      CHECK(check(bug).worst > 10);
    }
    const GradcheckReport report = check(Bug::one_element);
    CHECK_FALSE(report);
    CHECK_MESSAGE(report.message.starts_with("input 0, element [2, 5]"), report);
    CHECK_FALSE(gradcheck([](const Tensor& t) { return t.detach() * 2; }, x));
  }
}

DEVICE_TEST("gradcheck: a layer's parameters are checked, and everything is left as it was") {
  BadScale layer;
  layer.to(device);
  layer.scale.set_grad(full(8, 3, {.device = device}));
  const void* buffer = layer.scale.data_ptr();
  const Tensor x = randn({2, 8}, {.device = device});
  const Tensor copy = x.clone();
  const Tensor state = rng_state(device);
  const GradcheckReport report = gradcheck(layer, x);
  CHECK_FALSE(report);
  CHECK(report.message.starts_with("parameter scale"));
  CHECK_ERROR(gradcheck(layer, x.slice(1, 0, 3)), "multiply");

  // Captured leaves are constants, and each call draws the same random numbers.
  CHECK(gradcheck([&](const Tensor& t) { return t * layer.scale * rand(8, t.options()); }, x));
  CHECK(layer.scale.data_ptr() == buffer);
  CHECK(layer.scale.dtype() == DType::f32);
  CHECK(values(layer.scale.grad()) == Values(8, 3));
  CHECK(identical(x, copy));
  CHECK_FALSE(x.requires_grad());
  CHECK(identical(rng_state(device), state));
  CHECK_ERROR(gradcheck([](const Tensor& t) { return t; }, x.to(DType::i32)), "no floating-point input");
}

DEVICE_TEST("gradcheck: a backward that misuses dy is caught") {
  using Misuse = Tensor (*)(const Tensor&);
  const std::array<Misuse, 5> misuses = {
      [](const Tensor& dy) { return dy * 0 + 1; }, [](const Tensor& dy) { return abs(dy); },
      [](const Tensor& dy) { return dy * dy; }, [](const Tensor& dy) { return dy * dy * dy; },
      [](const Tensor& dy) { return relu(dy); }};
  for (const int size : {1, 8, 300}) {
    const Tensor x = randn(size, {.device = device});
    for (const Misuse misuse : misuses) {
      const auto misusing = [&](const Tensor& y) {
        return record("misusing", y.detach().clone(), {y}, [=](const Tensor& dy) { return Tensors{misuse(dy)}; });
      };
      CHECK(verdict_of([&](const Tensor& t) { return misusing(sum(t * t)); }, x) == "wrong");
      CHECK(verdict_of(misusing, x) == "wrong");
    }
  }
}

DEVICE_TEST("gradcheck: huge and infinite outputs neither hide an error nor make one") {
  for (const int size : {6, 600}) {
    const Tensor x = randn(size, {DType::f64, device});
    const Tensor kept = arange(size, {.device = device}) < size - 2;
    for (const double huge : {1e12, -1e30, std::numeric_limits<double>::lowest(), -kInf, kInf}) {
      INFO(huge);
      check_tells_apart(
          "masked", [&](const Tensor& t) { return where(kept, sin(t), huge); }, x);
    }
    check_tells_apart(
        "log_softmax", [&](const Tensor& t) { return log_softmax(where(kept, t, -kInf)); }, x);
    check_tells_apart(
        "infinite inputs", [](const Tensor& t) { return log_softmax(t); }, where(kept, x, -kInf));
    check_tells_apart(
        "offset", [](const Tensor& t) { return sin(t) + 1e6; }, x);
    check_tells_apart(
        "offset loss", [](const Tensor& t) { return sum(t * t) + 1e9; }, x);
    check_tells_apart(
        "many sizes", [](const Tensor& t) { return exp(t); }, x * 10);
    const auto beside_steep = [](const Tensor& t) {
      return cat({t.slice(0, 0, 2) * 1e12, with_gradient_times(t.slice(0, 2, t.numel()), 2)}, 0);
    };
    CHECK_FALSE(gradcheck(beside_steep, x));
  }
}

DEVICE_TEST("gradcheck: the step suits the function") {
  for (const Shape& shape : {Shape{2, 8}, Shape{32, 64}}) {
    const Tensor x = randn(shape, {DType::f64, device});
    const auto plain_norm = [](const Tensor& t) { return planted(t, Bug::none); };
    CHECK(gradcheck(nn::LayerNorm(shape[1]), x + 1e4));
    check_tells_apart("large mean", plain_norm, x + 1e4);
    check_tells_apart(
        "large mean inside", [&](const Tensor& t) { return plain_norm(t + 1e6); }, x);
    check_tells_apart(
        "large inputs", [](const Tensor& t) { return t - 1e12; }, x + 1e12);
    check_tells_apart(
        "sharp curve", [](const Tensor& t) { return sin(t * 2e4); }, x);
    check_tells_apart(
        "edge of the domain", [](const Tensor& t) { return log(t); }, abs(x) * 1e-5 + 5e-7);
    // Long steps see none of the ripple, and would agree with this gradient.
    CHECK(verdict_of([](const Tensor& t) { return t + sin(t.detach() * 1e5) * 1e-7; }, x) == "wrong");

    const auto guarded = [&](const Tensor& t) {
      if (max(abs(t - x)).item<double>() > 0.01) throw std::domain_error("too far");
      return sin(t) + 1e5;
    };
    check_tells_apart("throws at long steps", guarded, x);
  }
}

DEVICE_TEST("gradcheck: when it cannot tell, it says so and fails") {
  for (const int size : {6, 600}) {
    INFO(size);
    const Tensor x = randn(size, {DType::f64, device});
    for (const double offset : {1e14, 1e20, 1e300}) {
      INFO(offset);
      CHECK(verdict_of([&](const Tensor& t) { return sin(t) + t + offset; }, x) == "cannot tell");
      CHECK(verdict_of([&](const Tensor& t) { return sin(t) + offset; }, x) == "cannot tell");
      CHECK_FALSE(gradcheck([&](const Tensor& t) { return t.detach() + offset; }, x));
    }
    CHECK(verdict_of(relu, x * 0) == "cannot tell");
    CHECK(verdict_of(norma::log, x) == "cannot tell");
    CHECK(verdict_of(norma::log, relu(x)) == "cannot tell");
    CHECK(verdict_of(norma::sqrt, x * 0) == "cannot tell");
    CHECK(verdict_of([](const Tensor& t) { return t + kInf; }, x) == "cannot tell");
  }
}
