// A backward pass frees and reuses memory as it goes, unless the tape is retained.
#include "tests/support/test.hpp"

namespace {

/// How many bytes the backward pass needs beyond what the forward pass has left.
int64_t bytes_of_backward(Device device, const std::function<Tensor()>& loss_of) {
  Tape tape;
  const Tensor loss = loss_of();
  const int64_t before = memory_stats(device).in_use;
  reset_peak_memory(device);
  tape.backward(loss);
  return memory_stats(device).peak - before;
}

}  // namespace

DEVICE_TEST("backward memory: the gradient of a wide activation takes that activation's place") {
  const TensorOptions on = {.device = device};
  const Tensor x = randn({1 << 15, 40}, on), up = randn({320, 40}, on).set_requires_grad();
  const Tensor down = randn({40, 320}, on).set_requires_grad();
  const auto loss_of = [&] { return sum(sin(linear(gelu(linear(x, up)), down))); };
  CHECK(bytes_of_backward(device, loss_of) < x.size(0) * 320 * 4 * 9 / 10);

  Tape tape;
  const Tensor loss = loss_of();
  const Tensors retained = tape.gradients(loss, {up, down}, {.retain = true});
  CHECK(identical(tape.gradients(loss, {up, down}), retained));
}

DEVICE_TEST("backward memory: a gradient that another input or the caller holds is not written over") {
  const Tensor x = randn(64, {DType::f64, device}).set_requires_grad(), dy = randn(64, x.options()), kept = dy.clone();
  Tape tape;
  tape.backward(sin(x) + exp(x), dy);
  CHECK(distance(x.grad(), dy * (cos(x) + exp(x))) < 1e-12);
  tape.backward(sin(x), dy);
  CHECK(identical(dy, kept));
  const Tensor y = sin(x);
  const Tensors grads = tape.gradients(sum(y * dy), {y, x});
  CHECK(identical(grads[0], dy));
}

DEVICE_TEST("backward memory: mse_loss keeps no wide copy, and has the gradients of its formula") {
  const Tensor prediction = randn(1 << 18, {DType::bf16, device}).set_requires_grad();
  const Tensor target = randn(1 << 18, prediction.options());
  const int64_t before = memory_stats(device).in_use;
  const auto loss_of = [&] {
    Tensor loss = mse_loss(prediction, target);
    CHECK(memory_stats(device).in_use - before < 4096);
    return loss;
  };
  CHECK(bytes_of_backward(device, loss_of) < 3 * prediction.numel());
  CHECK(identical(prediction.grad(), ((prediction.detach().to(DType::f32) - target) * 0x1p-17).to(DType::bf16)));

  const auto loss = [](const Tensors& t) { return mse_loss(t[0], t[1]); };
  const auto draw = [&](const Shape& shape) { return randn(shape, {.device = device}); };
  CHECK(gradcheck(loss, {draw({2, 3, 4}).channels_last(), draw({3, 1})}, {.order = 2}));
  CHECK(gradcheck(loss, {draw(4), draw({3, 4})}, {.order = 2}));
}
