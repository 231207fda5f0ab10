// Each mistake that would lose a gradient throws, and what looks like one but is meant does not.
#include <future>

#include "tests/support/test.hpp"

namespace {

Tensor leaf(Device device) { return tensor({1, 2, 3}, {.device = device}).set_requires_grad(); }

void train_once(nn::Linear& layer, optim::Optimizer& optimizer) {
  optimizer.zero_grad();
  Tape tape;
  tape.backward(sum(layer(ones({1, 2}, layer.bias.options()))));
  optimizer.step();
}

}  // namespace

DEVICE_TEST("lost gradients: a result that an earlier backward has freed") {
  Tensor x = leaf(device);
  Tape tape;
  const Tensor h = x * x;
  tape.backward(sum(h));
  x.zero_grad();
  CHECK_ERROR(tape.backward(sum(h * x)), "an input of multiply comes from a result that an earlier backward");
  CHECK_ERROR(tape.backward(sum(exp(h.reshape({3, 1}) + 1)) + sum(x)), "earlier backward");
  CHECK_ERROR(tape.backward(sum(rms_norm(h, 3, x))), "earlier backward");
  CHECK_FALSE(x.grad().defined());
  CHECK_FALSE((h * 2).requires_grad());

  CHECK(values(h * x) == Values{1, 8, 27});  // recorded, but no part of the loss
  tape.backward(sum(h.detach() * x));
  Tensor next = (h * 2).set_requires_grad();
  tape.backward(sum(next * x));
  CHECK(values(x.grad()) == Values{3, 12, 27});
  CHECK(values(next.grad()) == Values{1, 2, 3});
}

DEVICE_TEST("lost gradients: a hidden state may go on to the next tape, as it is or in a buffer") {
  const Tensor w = leaf(device);
  Tensor h = ones(3, w.options()), buffer = ones(3, w.options()), last_loss = empty({}, w.options());
  for (int step = 0; step < 3; ++step) {
    Tape tape;
    h = h * w;
    const Tensor next = buffer.clone() * w;
    buffer.copy_from(next);
    const Tensor loss = sum(h + next);
    last_loss.copy_from(loss);
    tape.backward(loss);
  }
  CHECK(values(w.grad()) == Values{6, 14, 26});
  CHECK(last_loss.item<int>() == 72);
}

DEVICE_TEST("lost gradients: one tape may serve many steps, with sums of losses and updates by hand") {
  Tensor w = leaf(device), total = zeros({}, w.options()), last_loss = zeros({}, w.options());
  Tape tape;
  for (int step = 0; step < 3; ++step) {
    const Tensor loss = sum(w * w) / 2;
    w.zero_grad();
    tape.backward(loss);
    w.copy_from(w - w.grad() / 2);
    total = total + loss;
    last_loss.copy_from(loss);
  }
  CHECK(values(w) == Values{0.125, 0.25, 0.375});
  CHECK(total.item<double>() == 7 + 1.75 + 0.4375);
}

DEVICE_TEST("lost gradients: a result that is changed in place") {
  Tensor x = leaf(device);
  Tape tape;
  const auto after = [&](const std::function<void(Tensor)>& change) {
    const Tensor y = x * 2;
    const Tensor view = y.reshape({3, 1});
    change(y);
    return Tensors{y, view};
  };
  const auto clear_first = [](const Tensor& y) { y.slice(0, 0, 1).fill(0); };
  CHECK_ERROR(tape.backward(sum(after(clear_first)[0])), "an input of sum is a recorded result whose buffer");
  CHECK_ERROR(tape.backward(sum(after(clear_first)[1])), "changed in place");
  CHECK_ERROR(tape.backward(after(clear_first)[0], x.detach()), "changed in place");
  CHECK_ERROR(tape.backward(sum(after([&](Tensor y) { y.copy_from(x * 3); })[0])), "changed in place");
  CHECK_FALSE(x.grad().defined());

  Tensor y = x * 2;
  const Tensor loss = sum(y);
  y.fill(0);  // after its use
  const Tensor column = x.reshape({3, 1}).transpose(0, 1);
  x.slice(0, 0, 1).fill(5);  // a leaf's views follow it
  tape.backward(loss + sum(column * column));
  CHECK(values(x.grad()) == Values{12, 6, 8});
}

DEVICE_TEST("lost gradients: a recorded value that is copied into a buffer") {
  Tensor x = leaf(device), buffer = zeros({2, 3}, x.options());
  const Tensor early_view = buffer.transpose(0, 1);
  Tape tape;
  const auto put = [&](const Tensor& value) {
    buffer.slice(0, 0, 1).copy_from(value);
    return buffer;
  };
  CHECK_ERROR(tape.backward(sum(put(x * 2) * x)), "an input of multiply comes from a tensor that copy_from filled");
  CHECK_ERROR(tape.backward(sum(put(x).slice(0, 0, 1) + 1) + sum(x)), "copy_from filled");
  CHECK_ERROR(tape.backward(sum(put(put(x).slice(0, 0, 1).clone()) * x)), "copy_from filled");
  put(x);
  CHECK_ERROR(tape.backward(sum(early_view) + sum(x)), "copy_from filled");
  CHECK_ERROR(tape.backward(sum(put(x))), "no history");
  CHECK_FALSE(x.grad().defined());

  tape.backward(sum(put(x).detach() * x));
  tape.backward(sum(put(x.detach()) * x));
  put(x).fill(0);
  tape.backward(sum(buffer * x));
  {
    const NoGrad paused;
    put(x);
  }
  tape.backward(sum(buffer * x));
  CHECK(values(x.grad()) == Values{3, 6, 9});

  x.zero_grad();
  const Tensor mine = record("mine", put(x), {x}, [](const Tensor& dy) { return Tensors{sum(dy.slice(0, 0, 1), 0)}; });
  tape.backward(sum(mine) + sum(cat({x, x * 2}, 0)));
  CHECK(values(x.grad()) == Values{4, 4, 4});
}

DEVICE_TEST("lost gradients: a view of a leaf that the tape has not recorded") {
  Tensor w = leaf(device);
  const Tensor early = w.reshape({3, 1}).transpose(0, 1).slice(1, 0, 2), constant = w.detach().reshape({3, 1});
  Tensor of_old_tape, paused;
  {
    const Tape old;
    of_old_tape = w.expand({2, 3});
    const NoGrad pause;
    paused = w.expand({2, 3});
  }
  const Tensor computed = w * 2;
  Tape tape;
  for (const Tensor& view : {early, of_old_tape}) {
    CHECK_ERROR(tape.backward(sum(w) + sum(view * 2)), "comes from a view of a leaf that this tape has not recorded");
  }
  CHECK_FALSE(w.grad().defined());
  tape.backward(sum(w) + sum(early.detach()) + sum(constant) + sum(paused) + sum(computed));
  CHECK(values(w.grad()) == Values{1, 1, 1});
  w.set_requires_grad(false);
  const Tensor other = leaf(device);
  CHECK(values(tape.gradients(sum(of_old_tape * other), {other})[0]) == Values{2, 4, 6});
}

DEVICE_TEST("lost gradients: a branch that another thread has computed") {
  const Tensor w = leaf(device);
  const auto on_a_thread = [](const std::function<Tensor()>& work) {
    return std::async(std::launch::async, work).get();
  };
  const Tensor before = on_a_thread([&] { return w * w; });
  Tape tape;
  const auto refuses = [&](const std::function<Tensor()>& work) {
    CHECK_ERROR(tape.backward(sum(on_a_thread(work) + w)),
                "an input of add was computed from a leaf on another thread");
  };
  refuses([&] { return exp(rms_norm(w * w, 3)).slice(0, 0, 1); });
  refuses([h = w * 2] { return h + 1; });
  refuses([&] {
    const Tape own;
    return w * w;
  });
  CHECK_FALSE(w.grad().defined());

  const Tensor target = on_a_thread([&] {
    const NoGrad paused;
    return w * w;
  });
  const Tensor batch = on_a_thread([&] { return ones(3, w.options()) * 2; });
  tape.backward(sum(w * (before + target + batch + on_a_thread([&] { return w * w; }).detach())));
  CHECK(values(w.grad()) == Values{5, 14, 29});
}

DEVICE_TEST("lost gradients: what a nested tape has computed") {
  const Tensor w = leaf(device), x = leaf(device);
  Tape outer;
  const auto on_a_tape = [&](const std::function<Tensor(Tape&)>& work) {
    Tape inner({x});
    return work(inner);
  };
  const auto slope = [&](bool record) {
    return on_a_tape([&](Tape& inner) { return inner.gradients(sum(w * w * x * x), {x}, {.record = record})[0]; });
  };
  CHECK_ERROR(outer.backward(sum(slope(true) + w)), "on a nested tape");
  CHECK_ERROR(outer.backward(sum(on_a_tape([&](Tape&) { return w * w; }) + w)), "on a nested tape");
  CHECK_ERROR(outer.backward(sum(on_a_tape([h = w * 2](Tape&) { return h + 1; }) + w)), "on a nested tape");
  CHECK_FALSE(w.grad().defined());
  outer.backward(sum(slope(false) * w));
  CHECK(values(w.grad()) == Values{2, 16, 54});
}

DEVICE_TEST("lost gradients: a parameter that can never train") {
  nn::Linear layer(2, 2);
  layer.to(device);
  optim::SGD before(layer);
  layer.weight = zeros({2, 2}, layer.bias.options());
  optim::AdamW after(layer);
  const Values bias = values(layer.bias);
  CHECK_ERROR(train_once(layer, before), "SGD::step: only the optimizer still has parameter weight");
  CHECK_ERROR(train_once(layer, after), "AdamW::step: parameter weight does not require a gradient");
  CHECK(values(layer.bias) == bias);

  optim::SGD converted({leaf(device).to(DType::f64)});
  CHECK_ERROR(converted.step(), "parameter 0 does not require a gradient");
}

DEVICE_TEST("lost gradients: a parameter may be frozen or unused") {
  for (const bool detaches : {false, true}) {
    nn::Linear layer(2, 2);
    layer.weight = detaches ? layer.weight.detach() : layer.weight.set_requires_grad(false);
    layer.to(device);
    const Tensor unused = leaf(device);
    const Values weight = values(layer.weight), bias = values(layer.bias);
    optim::AdamW optimizer({layer.weight, layer.bias, unused});
    optimizer.step();
    train_once(layer, optimizer);
    CHECK(values(layer.weight) == weight);
    CHECK(values(layer.bias) != bias);
  }
}

DEVICE_TEST("lost gradients: a loss refuses to pair every prediction with every target") {
  const Tensor row = tensor({1, 2, 3}, {.device = device}), column = row.reshape({3, 1});
  CHECK_ERROR(mse_loss(column, row), "mse_loss: the prediction has shape [3, 1] and the target [3]");
  CHECK_ERROR(mse_loss(row, column), "both are repeated to [3, 3]");
  CHECK_ERROR(ops::l1_loss(row, column), "l1_loss: the prediction has shape [3]");
  CHECK(mse_loss(row.expand({2, 3}), row).item<double>() == 0);
  CHECK(mse_loss(row, row.reshape({1, 3})).item<double>() == 0);
  CHECK(distance(mse_loss(row, zeros({}, row.options())), Values{14.0 / 3}) < 1e-6);
}
