// Gradients in 16 bits: long sums of them, and the loss scale that keeps small ones from becoming 0 in f16.
#include "tests/support/test.hpp"

DEVICE_TEST("accumulation: 1000 bf16 gradients add up on one tape, for a leaf, a result and their slices") {
  for (const bool is_leaf : {true, false}) {
    for (const bool slices : {false, true}) {
      for (const bool record : {false, true}) {
        const Tensor w = ones(2, {DType::bf16, device}).set_requires_grad();
        Tape tape;
        const Tensor shared = is_leaf ? w : w * 1;
        Tensor loss = zeros({}, {.device = device});
        for (int use = 0; use < 1000; ++use) loss = loss + sum(slices ? shared.slice(0, 0, 2) : shared * 1);
        const Tensor expected = full(2, 1000, w.options());
        CHECK(identical(tape.gradients(loss, {w, shared}, {.retain = true, .record = record}), {expected, expected}));
        tape.backward_with(loss, {.record = record});
        CHECK(identical(w.grad(), expected));
      }
    }
  }
}

DEVICE_TEST("accumulation: 1000 bf16 micro-batches add up, whether or not the gradient is read in between") {
  for (const int reads_every : {1, 7, 1000}) {
    for (const bool in_graph : {false, true}) {
      Tensor w = ones(2, {DType::bf16, device}).set_requires_grad();
      const auto micro_batch = [&] {
        Tape tape;
        tape.backward(sum(w * 1));
      };
      Graph graph(micro_batch);
      for (int batch = 1; batch <= 1000; ++batch) {
        in_graph ? graph() : micro_batch();
        if (batch % reads_every == 0) REQUIRE(identical(w.grad(), full(2, batch, w.options())));
      }
      w.grad().slice(0, 0, 1).fill(5);
      micro_batch();
      CHECK(values(w.grad()) == Values{6, 1000});
      w.zero_grad();
      micro_batch();
      CHECK(values(w.grad()) == Values{1, 1});
    }
  }
}

DEVICE_TEST("loss_scale: a pass through an f16 Autocast needs it, and gives the unscaled gradients") {
  nn::Linear layer(16, 256);
  layer.to(device);
  const Tensor x = randn({64, 16}, {.device = device}).set_requires_grad();
  const Tensor target = layer(x) + x.detach().slice(1, 0, 1);
  Tape tape;
  Tensor hidden;
  const auto loss_in = [&](DType dtype) {
    const Autocast autocast(dtype);
    hidden = x * 1;
    return mse_loss(layer(hidden), target) * 1e-5;
  };
  Tensor loss = loss_in(DType::f32);
  const Tensors expected = tape.gradients(loss, {layer.weight, hidden});
  const auto error = [](const Tensor& got, const Tensor& right) {
    return (max(abs(got - right)) / max(abs(right))).detach().item<double>();
  };

  CHECK_ERROR(tape.backward(loss_in(DType::f16)), "use bf16, or pass a loss_scale");
  CHECK_FALSE(layer.weight.grad().defined());
  loss = loss_in(DType::f16);
  const Tensors got = tape.gradients(loss, {layer.weight, hidden}, {.retain = true, .loss_scale = 0x1p30});
  for (std::size_t i = 0; i < got.size(); ++i) CHECK(error(got[i], expected[i]) < 0.01);
  tape.backward_with(loss, {.retain = true, .loss_scale = 0x1p30});
  tape.backward_with(loss, {.loss_scale = 0x1p28});
  CHECK(error(layer.weight.grad(), expected[0] * 2) < 0.01);

  (void)loss_in(DType::f16);  // which the next loss does not use
  tape.backward(sum(x));
  CHECK_ERROR(tape.backward_with(sum(x), {.loss_scale = 0}), "loss_scale is 0");
  CHECK_ERROR(tape.backward_with(sum(x).to(DType::f16), {.loss_scale = 65536}), "compute the loss in f32");
}
