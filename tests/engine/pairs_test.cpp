// The kernel of rotary and swiglu, against their composed forms in f64.
#include "tests/support/test.hpp"

namespace {

void check_against_f64(const std::function<Tensor(const Tensors&)>& call, const Shape& shape, Device device) {
  const Tensor x = randn(shape).to(DType::bf16).to(DType::f16);
  const Tensors expected = with_gradients(call, {x}, {DType::f64, device});
  for (const auto& [dtype, tolerance] : {std::pair(DType::f32, 1e-6), {DType::f16, 0x1p-9}, {DType::bf16, 0x1p-6}}) {
    const Tensors got = with_gradients(call, {x}, {dtype, device});
    for (const int i : {0, 1}) CHECK(distance(got[i], expected[i]) < tolerance);
  }
}

}  // namespace

DEVICE_TEST("pairs: rotary on heads, on views and at odd widths") {
  for (const int64_t width : {64, 6}) {
    const Tensor angles = randn({5, width / 2}, {.device = device}), cosines = cos(angles), sines = sin(angles);
    const auto rotate = [&](const Tensor& x) { return ops::rotary(x, cosines, sines); };
    check_against_f64([&](const Tensors& t) { return rotate(t[0]); }, {5, width}, device);
    check_against_f64([&](const Tensors& t) { return rotate(t[0]); }, {2, 3, 5, width}, device);
    check_against_f64([&](const Tensors& t) { return rotate(nn::split_heads(t[0], 4).slice(1, 1, 4)); },
                      {2, 5, 4 * width}, device);
  }
}

DEVICE_TEST("pairs: swiglu follows its formula, with every gradient") {
  const Tensor x = randn({3, 4}, {DType::f64, device});
  CHECK(distance(ops::swiglu(x), x.slice(1, 0, 2) * sigmoid(x.slice(1, 0, 2)) * x.slice(1, 2, 4)) < 1e-15);
  CHECK(gradcheck(ops::swiglu, x, {.order = 2}));
  const auto gated = [](const Tensors& t) { return ops::swiglu(t[0]); };
  for (const Shape& shape : {Shape(3, 7, 96), Shape(5, 14), Shape(32)}) check_against_f64(gated, shape, device);
  check_against_f64([&](const Tensors& t) { return gated(t).transpose(0, 1); }, {8, 32}, device);
  CHECK_ERROR(ops::swiglu(zeros({2, 3})), "swiglu: x has shape [2, 3], but needs an even last size");
}
