#include "tests/support/test.hpp"

namespace {

using OfImage = std::function<Tensor(const Tensor&)>;

bool lies_channels_last(const Tensor& x) { return x.is_channels_last() && !x.is_contiguous(); }

/// The most memory that `body` has in use at once, in tensors like x, rounded down.
std::int64_t peak_in_tensors_like(const Tensor& x, const std::function<void()>& body) {
  reset_peak_memory(x.device());
  const std::int64_t before = memory_stats(x.device()).in_use;
  body();
  return (memory_stats(x.device()).peak - before) / (x.numel() * size_of(x.dtype()));
}

}  // namespace

DEVICE_TEST("channels last: operations keep it in both passes, and give the same values") {
  for (const Shape& shape : {Shape(2, 6, 5), Shape(2, 8, 3, 5), Shape(2, 4, 3, 2, 3)}) {
    const TensorOptions on = {DType::f64, device};
    const Tensor x = randn(shape, on), other = randn(shape, on), weight = randn(shape[1], on);
    const Tensor per_channel = mean(other, -1, true).slice(0, 0, 1), per_position = max(other, 1, true);
    const Tensor mask = max(other, 1) > 1.5;
    const std::vector<OfImage> functions = {
        [&](const Tensor& v) { return -silu(2 * v + 1) / 3; },
        [&](const Tensor& v) { return other * v + per_channel / exp(v) - per_position; },
        [&](const Tensor& v) { return where(v > 0, other, v) * where(other > 0, v, 1); },
        [&](const Tensor& v) { return v.to(DType::f32).to(Device::cpu()).to(device); },
        [&](const Tensor& v) {
          return cat({other, v, v * v}, 1);
        },
        [&](const Tensor& v) { return v.slice(1, 0, 2) * sigmoid(v.slice(1, 2, 4)); },
        [&](const Tensor& v) {
          return v * mean(v, {0, 2}, true) * max(v, 1, true);
        },
        [&](const Tensor& v) { return group_norm(v, 2, weight, weight) + v; },
        [&](const Tensor& v) {
          return group_norm(v, 2, weight, {}, {.padding_mask = mask, .activation = Activation::silu});
        }};
    for (const OfImage& function : functions) {
      Tensors results, grads;
      for (const Tensor& input : {x, x.channels_last()}) {
        const Tensor leaf = input.detach().set_requires_grad();
        Tensor arrived;
        Tape tape;
        const Tensor y = function(record("spy", leaf, {leaf}, [&](const Tensor& dy) { return Tensors{arrived = dy}; }));
        tape.backward(sum(y * cos(arange(y.numel(), on)).reshape(y.shape())));
        CHECK(lies_channels_last(y) == !input.is_contiguous());
        CHECK(lies_channels_last(arrived) == !input.is_contiguous());
        CHECK(lies_channels_last(leaf.grad()) == !input.is_contiguous());
        results.push_back(y.detach());
        grads.push_back(leaf.grad());
      }
      CHECK(distance(results[1], results[0]) < 1e-12);
      CHECK(distance(grads[1], grads[0]) < 1e-12);
    }
  }
}

DEVICE_TEST("channels last: a permuted view with the same strides gives contiguous results") {
  const Tensor x = randn({2, 5, 4}, {.device = device}).transpose(1, 2);
  REQUIRE(lies_channels_last(x));
  for (const Tensor& y : {x * 2, x + x, exp(x), -x, x > 0, x.to(DType::f16), group_norm(x, 2), cat({x, x}, 0)}) {
    CHECK(y.is_contiguous());
  }
  const Tensor marked = x.channels_last();
  CHECK(marked.data_ptr() == x.data_ptr());
  CHECK(lies_channels_last(marked * 2));
  CHECK((x * 2).is_contiguous());
  CHECK(marked.clone().is_contiguous());
  CHECK((marked.contiguous() * mean(marked, 2, true)).is_contiguous());
}

DEVICE_TEST("channels last: reductions over any axes") {
  const Tensor x = (randn({3, 4, 2, 5}, {.device = device}) * 9).to(DType::i32), last = x.channels_last();
  for (int bits = 0; bits < 16; ++bits) {
    std::vector<int> axes;
    for (int axis = 0; axis < 4; ++axis) {
      if ((bits >> axis & 1) != 0) axes.push_back(axis);
    }
    CHECK(identical(sum(last, axes), sum(x, axes)));
    CHECK(identical(max(last, axes, true), max(x, axes, true)));
    CHECK(sum(last, axes).is_contiguous() == !axes.empty());
  }
  for (int axis = 0; axis < 4; ++axis) CHECK(identical(argmax(last, axis), argmax(x, axis)));
  CHECK(values(sum(zeros({0, 2, 3}, {.device = device}).channels_last(), {0, 2})) == Values{0, 0});
}

DEVICE_TEST("channels last: sums, GroupNorm and the gradient of a mean make no copy") {
  const Tensor x = randn({4, 16, 64, 64}, {.device = device}).channels_last().set_requires_grad();
  CHECK(peak_in_tensors_like(x, [&] { (void)mean(x); }) == 0);
  CHECK(peak_in_tensors_like(x, [&] { (void)sum(x, {0, 2, 3}); }) == 0);
  CHECK(peak_in_tensors_like(x, [&] { (void)mean(x, {2, 3}); }) == 0);
  CHECK(peak_in_tensors_like(x, [&] { (void)group_norm(x, 4); }) == 1);

  Tape tape;
  const Tensor y = group_norm(x, 4, {}, {}, {.activation = Activation::silu});
  CHECK(peak_in_tensors_like(x, [&] { tape.backward(y, x.detach()); }) == 1);
  // The tape hands on the one buffer that the product writes.
  const Tensor loss = mean(x * 2);
  CHECK(peak_in_tensors_like(x, [&] { CHECK(lies_channels_last(tape.gradients(loss, {x})[0])); }) == 1);
}

DEVICE_TEST("channels last: a leaf's gradient has the leaf's layout, and an optimizer takes either") {
  const Tensor start = randn({2, 4, 3, 3}, {.device = device}), target = randn(start.shape(), start.options());
  const auto trained = [&](Tensor leaf, bool converts) {
    optim::AdamW optimizer(Tensors{leaf.set_requires_grad()}, {.lr = 0.1});
    for (int step = 0; step < 3; ++step) {
      optimizer.zero_grad();
      Tape tape;
      tape.backward(mse_loss(converts ? leaf.channels_last() : leaf, target));
      CHECK(leaf.grad().is_contiguous() == leaf.is_contiguous());
      optimizer.step();
    }
    return leaf.detach();
  };
  const Tensor plain = trained(start.clone(), false);
  CHECK(identical(trained(start.clone(), true), plain));
  CHECK(identical(trained(start.channels_last(), false), plain));
}
