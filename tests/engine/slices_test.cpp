// The gradient of a tensor whose slices are used, which the tape puts together from theirs.
#include "tests/support/test.hpp"

DEVICE_TEST("slices: in any order, with gaps and overlaps, on two axes and beside the whole") {
  const Tensor x = randn({3, 6, 4}, {DType::f64, device});
  for (int trial = 0; trial < 40; ++trial) {
    const auto drawn = ops::randint(6, 12).to_vector<int64_t>();
    const auto uses = [&](const Tensor& leaf) {
      const Tensor whole = trial % 5 == 0 ? (leaf * 2).channels_last() : leaf * 2;
      Tensor loss = trial % 4 == 0 ? sum(sin(whole)) : zeros({}, x.options());
      for (std::size_t i = 0; i < 12; i += 3) {
        const Tensor part = whole.slice(drawn[i] == 0 ? 2 : 1, drawn[i + 1] / 2 * 2, drawn[i + 1] / 2 * 2 + 2);
        loss = loss + (drawn[i + 2] < 2 ? sum(part) : sum(sin(drawn[i + 2] < 4 ? part : part.transpose(0, 2))));
      }
      return trial % 4 == 1 ? loss + sum(cos(whole)) : loss;
    };
    CHECK(gradcheck(uses, x));
  }
}

DEVICE_TEST("slices: gradients that already lie side by side are not copied, and are not written over") {
  const Tensor x = randn({4, 6}, {.device = device}).set_requires_grad(), dy = randn({4, 6}, x.options());
  const Tensor given = dy.clone();
  const auto backward = [&](bool uses_all) {
    Tensor arrived;
    Tape tape;
    const Tensor whole = record("spy", x * 1, {x}, [&](const Tensor& grad) { return Tensors{arrived = grad}; });
    Tensors parts = ops::split(whole, 2, 1);
    if (!uses_all) parts[0] = parts[0].detach();
    tape.backward(cat(parts, 1), given);
    return arrived;
  };
  CHECK(backward(true).data_ptr() == given.data_ptr());
  CHECK(identical(backward(false), where(arange(6, x.options()) >= 2, dy, 0)));
  CHECK(identical(given, dy));
}

DEVICE_TEST("slices: norms of the slices of a projection give the gradients that norms of their copies give") {
  const Tensor x = randn({2, 5, 6, 16}, {.device = device}).set_requires_grad(), weight = randn(16, x.options());
  const Tensor angles = randn({5, 1, 8}, x.options());
  for (int trial = 0; trial < 60; ++trial) {
    const auto drawn = ops::randint(6, 12).to_vector<int64_t>();
    const auto gradients = [&](bool copies) {
      Tape tape;
      const Tensor whole = x * 2;
      Tensors wanted = {x};
      const auto part = [&](int64_t index) {
        const Tensor slice = whole.slice(2, index % 3 * 2, index % 3 * 2 + 2);
        if (trial % 7 == 0) wanted.push_back(slice);
        return copies ? slice.clone() : slice;
      };
      Tensor loss = trial % 4 == 0 ? sum(sin(whole)) : zeros({}, x.options());
      for (std::size_t i = 0; i < 12; i += 3) {
        const Tensor rows = part(drawn[i]);
        RowNormOptions options;
        if (drawn[i + 1] < 2) options.gate = part(drawn[i + 2]), options.gate_first = drawn[i + 1] == 0;
        if (drawn[i + 1] == 2) options.cos = cos(angles), options.sin = sin(angles);
        if (drawn[i + 1] == 3) options.activation = Activation::silu;
        const auto norm = [=](const Tensor& t) { return rms_norm(t, 16, weight, options); };
        loss = loss + sum(sin(drawn[i + 1] == 5 ? rows : (trial % 3 == 0 ? ops::checkpoint(norm, rows) : norm(rows))));
        if (drawn[i + 2] == 5) loss = loss + sum(cos(rows));
      }
      return tape.gradients(trial % 4 == 1 ? loss + sum(cos(whole)) : loss, wanted);
    };
    const Tensors got = gradients(false), expected = gradients(true);
    for (std::size_t i = 0; i < got.size(); ++i) CHECK(distance(got[i], expected[i]) < 1e-5);
  }
}

DEVICE_TEST("slices: a norm writes the gradients of its input and its gate inside that of their projection") {
  const Tensor x = randn({1 << 14, 2, 64}, {.device = device}).set_requires_grad();
  const Tensor dy = randn({1 << 14, 1, 64}, x.options());
  Tape tape;
  const Tensors parts = ops::split(x.reshape(x.shape()), 1, 1);
  const Tensor y = rms_norm(parts[0], 64, {}, {.gate = parts[1]});
  reset_peak_memory(device);
  const int64_t before = memory_stats(device).in_use;
  tape.backward(y, dy);
  CHECK(memory_stats(device).peak - before < 6 * x.numel());  // its gradient has 4 bytes for each element
}

DEVICE_TEST("slices: of a leaf and with steps, to the second order") {
  const auto uses = [](const Tensor& x) {
    Tensor loss = sum(sin(x.slice(1, 1, 6, 2))) * sum(cos(x.slice(0, 0, 3, 2))) + sum(x.slice(0, 2, 1)) + sum(exp(x));
    for (const Tensor& part : ops::split(x, 2, 1)) loss = loss + sum(part * part * part);
    return loss;
  };
  CHECK(gradcheck(uses, randn({3, 6}, {DType::f64, device}), {.order = 2}));
}

DEVICE_TEST("slices: each row of a leaf costs no gradient of the whole size, in a recorded pass either") {
  const Tensor x = randn({64, 256}, {.device = device}).set_requires_grad();
  Tape tape;
  Tensor loss = zeros({}, x.options());
  for (int64_t row = 0; row < 64; ++row) loss = loss + sum(pow(ops::select(x, 0, row), 2));
  reset_peak_memory(device);
  const int64_t before = memory_stats(device).in_use;
  const Tensor slope = tape.gradients(loss, {x}, {.record = true})[0];
  CHECK(memory_stats(device).peak - before < x.numel() * 4 * 3);
  tape.backward(sum(slope));
  CHECK(distance(slope, x * 2) < 1e-6);
  CHECK(values(x.grad()) == Values(x.numel(), 2));
}
