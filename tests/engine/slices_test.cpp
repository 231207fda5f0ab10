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
