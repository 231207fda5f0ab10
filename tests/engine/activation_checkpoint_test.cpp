#include <algorithm>

#include "tests/support/test.hpp"

namespace {

nn::Sequential block_with_dropout(Device device) {
  nn::Sequential block(nn::LayerNorm(16), nn::Linear(16, 32), nn::GELU(), nn::Dropout(0.3), nn::Linear(32, 16));
  block.to(device);
  return block;
}

Tensors take_grads(nn::Module& model) {
  Tensors grads;
  for (auto& [name, parameter] : model.state_dict()) {
    grads.push_back(parameter.grad());
    parameter.zero_grad();
  }
  return grads;
}

}  // namespace

DEVICE_TEST("ops::checkpoint: the same bits, with dropout, an Autocast that has ended, and captured tensors") {
  nn::Sequential block = block_with_dropout(device);
  const Tensor x = randn({8, 16}, {.device = device});
  const auto step = [&](bool checkpoints) {
    manual_seed(2);
    const Tensor gain = ones(16, {.device = device}).set_requires_grad();
    Tape tape;
    const Tensor scale = exp(gain);
    const auto pair = [&block, scale](const Tensor& a, const Tensor& b) {
      return AddNormResult{ops::checkpoint(block, a) * scale, a + b};
    };
    Tensor h;
    {
      const Autocast autocast(DType::bf16);
      h = checkpoints ? ops::checkpoint(block, x) : block(x);
    }
    const auto [out, total] = checkpoints ? ops::checkpoint(pair, h, x) : AddNormResult{block(h) * scale, h + x};
    const Tensor loss = mean(dropout(out * total, 0.5));
    const Autocast other(DType::f16);
    tape.backward(loss);
    Tensors results = take_grads(block);
    results.insert(results.end(), {loss.detach(), gain.grad(), rand(4, {.device = device})});
    return results;
  };
  const Tensors plain = step(false);
  CHECK(std::ranges::all_of(plain, &Tensor::defined));
  CHECK(identical(step(true), plain));
}

DEVICE_TEST("ops::checkpoint: only the inputs are kept") {
  const Tensor x = randn(1 << 16, {.device = device}).set_requires_grad();
  const auto eight = [](Tensor h) {
    for (int i = 0; i < 8; ++i) h = sin(h);
    return h;
  };
  const auto peak_in_tensors = [&](bool checkpoints) {
    reset_peak_memory(device);
    const std::int64_t before = memory_stats(device).in_use;
    Tape tape;
    Tensor h = x;
    for (int i = 0; i < 8; ++i) h = checkpoints ? ops::checkpoint(eight, h) : eight(h);
    (void)tape.gradients(sum(h), {x});
    return (memory_stats(device).peak - before) / (4 * x.numel());
  };
  CHECK(peak_in_tensors(false) >= 64);
  CHECK(peak_in_tensors(true) <= 18);
}

DEVICE_TEST("ops::checkpoint: with hooks, a retained tape and second derivatives") {
  const Tensor w = randn(3, {.device = device}).set_requires_grad();
  int runs = 0, hooks = 0;
  const auto function = [&](const Tensor& h) {
    ++runs;
    return sin(h * w) * w;
  };
  (void)ops::checkpoint(function, w);
  CHECK(runs == 1);
  Tape tape;
  const Tensor loss = sum(ops::checkpoint(function, ops::checkpoint(function, ones(3, w.options()))));
  (void)ops::checkpoint(function, w);  // which the loss does not use
  const Tensor slope = tape.gradients(loss, {w}, {.retain = true})[0];
  tape.backward_with_hook(loss, [&](const Tensor& leaf) {
    ++hooks;
    CHECK(identical(leaf.grad(), slope));
  });
  CHECK(runs == 6);
  CHECK(hooks == 1);

  const auto inner = [](const Tensor& h) { return dropout(layer_norm(exp(h), 3), 0.3) * h; };
  CHECK(gradcheck([&](const Tensor& h) { return ops::checkpoint(inner, h); }, w, {.order = 2}));
}

CPU_TEST("ops::checkpoint: a second run that differs is an error") {
  Tensor w = ones(3).set_requires_grad(), shift = ones(3), mask = ones(3) > 0;
  const Tensor other = ones(3).set_requires_grad();
  int extra = 1;
  const auto error_after = [&](const std::function<void()>& change) {
    const auto function = [&](const Tensor& keep) {
      Tensor h = where(keep, w + shift, 0);
      for (int i = 0; i < extra; ++i) h = sin(h);
      return h;
    };
    Tape tape;
    const Tensor loss = sum(ops::checkpoint(function, mask));
    change();
    tape.backward(loss);
  };
  CHECK_ERROR(error_after([&] { shift.fill(2); }), "a tensor that it reads was changed in place");
  CHECK_ERROR(error_after([&] { mask.fill(0); }), "was changed in place");
  CHECK_ERROR(error_after([&] { w = other; }), "add has another input");
  CHECK_ERROR(error_after([&] { extra = 2; }), "it adds sin");
  CHECK_ERROR(error_after([&] { extra = 0; }), "it lacks sin");
  CHECK_ERROR(error_after([&] { shift = ones({2, 3}); }), "another shape");

  Tape tape;
  const auto differentiates = [&](const Tensor& h) { return tape.gradients(sum(h * h), {h})[0]; };
  CHECK_ERROR(ops::checkpoint(differentiates, w), "called in a checkpointed function");
  CHECK(values(tape.gradients(sum(w * 2), {w})[0]) == Values{2, 2, 2});
}

DEVICE_TEST("ops::checkpoint: in a Graph, each replay draws new numbers and repeats them") {
  nn::Sequential block = block_with_dropout(device);
  const Tensor x = randn({8, 16}, {.device = device});
  const auto four_steps = [&](bool checkpoints) {
    manual_seed(3);
    Tensor weight = block.state_dict().at("1.weight");
    Graph graph([&] {
      block.zero_grad();
      Tape tape;
      tape.backward(mean(pow(checkpoints ? ops::checkpoint(block, x) : block(x), 2)));
    });
    Tensors grads;
    for (int step = 0; step < 4; ++step) {
      graph();
      grads.push_back(weight.grad().clone());
    }
    return grads;
  };
  const Tensors plain = four_steps(false);
  CHECK(!identical(plain[2], plain[3]));
  CHECK(identical(four_steps(true), plain));
}
