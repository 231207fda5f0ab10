// Dropout's kernels: one mask for each seed, whatever the device, the dtype and the layout.
#include "tests/support/guards.hpp"

namespace {

Tensor seeded_dropout(const Tensor& x, double p) { return manual_seed(7), dropout(x, p); }

double share_of(const Tensor& flags) { return mean(flags.to(DType::f64)).item<double>(); }

}  // namespace

DEVICE_TEST("dropout: a seed has one mask on each device, in each dtype, layout and alignment") {
  const GuardBytes guards(device);
  for (const Shape& shape : std::vector<Shape>{{1, 1, 1}, {3, 16, 8, 8}, {3, 24, 7, 7}, {2, 5, 3}, {3, 7, 1003}}) {
    const Tensor kept = ne(seeded_dropout(ones(shape), 0.3), 0).to(device);
    for (const DType dtype : kFloats) {
      INFO(dtype, " ", shape);
      const Tensor all = randn(shape.numel() + 1, {dtype, device}), dy = randn(shape, all.options());
      const Tensor aligned = all.slice(0, 0, shape.numel()).reshape(shape);
      const Tensor shifted = all.slice(0, 1, shape.numel() + 1).reshape(shape);
      for (const Tensor& given :
           {aligned, shifted, aligned.channels_last(), shifted.transpose(0, -1).contiguous().transpose(0, -1)}) {
        const Tensor x = given.detach().set_requires_grad();
        Tape tape;
        const Tensor y = seeded_dropout(x, 0.3);
        tape.backward(y, dy);
        CHECK(identical(y, where(kept, given * (1 / (1 - 0.3)), 0)));
        CHECK(identical(x.grad(), where(kept, dy * (1 / (1 - 0.3)), 0)));
      }
      CHECK(dropout(aligned.channels_last(), 0.3).is_channels_last());
      CHECK(identical(eq(seeded_dropout(aligned * kNan, 0.3), 0), eq(kept, 0)));
    }
  }
  CHECK(dropout(zeros({0, 3}, {.device = device})).shape() == Shape(0, 3));
}

DEVICE_TEST("dropout: each element is dropped with probability p, on its own") {
  const Tensor x = ones({1 << 15, 8}, {.device = device});
  const Tensor dropped = eq(dropout(x, 0.3), 0), again = eq(dropout(x, 0.3), 0);
  const auto column = [&](int64_t index) { return dropped.slice(1, index, index + 1); };
  // Each bound is about five standard deviations.
  CHECK(std::abs(share_of(dropped * again) - 0.09) < 0.003);
  for (int64_t i = 0; i < 8; ++i) {
    CHECK(std::abs(share_of(column(i)) - 0.3) < 0.013);
    for (int64_t j = 0; j < i; ++j) CHECK(std::abs(share_of(column(i) * column(j)) - 0.09) < 0.008);
  }
  // With 16 bits for each element, about four would be dropped or kept.
  CHECK(share_of(eq(dropout(x, 1e-9), 0)) == 0);
  CHECK(share_of(eq(dropout(x, 1 - 1e-9), 0)) == 1);
}

DEVICE_TEST("dropout: each replay of a Graph has a new mask, which its backward pass has too") {
  Tensor x = ones(1000, {.device = device}).set_requires_grad();
  Tensor y = zeros(1000, x.options()), dx = zeros(1000, x.options());
  Graph step([&] {
    Tape tape;
    const Tensor dropped = dropout(x, 0.5);
    const Tensor gradient = tape.gradients(sum(dropped), {x})[0];
    y.copy_from(dropped.detach());
    dx.copy_from(gradient);
  });
  Tensors masks;
  for (int i = 0; i < 4; ++i) {
    step();
    CHECK(identical(y, dx));
    masks.push_back(y.clone());
  }
  manual_seed(1);
  for (const Tensor& mask : masks) CHECK(identical(mask, dropout(x, 0.5)));
  CHECK_FALSE(identical(masks[2], masks[3]));
}

DEVICE_TEST("dropout: has a second derivative, in both layouts") {
  const Tensor x = randn({2, 3, 5}, {DType::f64, device});
  CHECK(gradcheck([](const Tensor& t) { return dropout(t * t, 0.4) * t; }, x, {.order = 2}));
  CHECK(gradcheck([](const Tensor& t) { return dropout((t * t).channels_last(), 0.4) * t; }, x, {.order = 2}));
}
