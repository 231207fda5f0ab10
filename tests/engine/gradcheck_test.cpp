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
