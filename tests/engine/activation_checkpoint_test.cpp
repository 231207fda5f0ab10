#include <algorithm>
#include <set>
#include <thread>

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
  const auto check_leaf = [&](const Tensor& leaf) {
    ++hooks;
    CHECK(identical(leaf.grad(), slope));
  };
  CHECK_ERROR((void)tape.gradients(loss, {w}, {.hook = check_leaf}), "gradients: got a hook");
  tape.backward_with(loss, {.hook = check_leaf});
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
}

DEVICE_TEST("ops::checkpoint: a constant or a number that has changed is an error, through every kind of job") {
  const TensorOptions options = {.device = device};
  const Tensor w = randn({4, 4}, options).set_requires_grad(), image = randn({1, 1, 4, 4}, options);
  const Tensor kernel = randn({1, 1, 1, 1}, options), heads = randn({1, 1, 4, 16}, {DType::bf16, device});
  Tensor constant, indices;
  double number = 0;
  const auto whole = [&] { return static_cast<int64_t>(number); };
  const std::vector<std::function<Tensor()>> of_the_number = {
      [&] { return w * 0 * number; },
      [&] { return tensor({number}, options); },
      [&] { return constant.slice(0, whole(), whole() + 1); },
      [&] { return sum(constant, static_cast<int>(number) - 1); },
      [&] { return ops::cumsum(w, static_cast<int>(number) - 1); },
      [&] { return ops::sort(constant, 1, number > 1).values; },
      [&] { return dropout(constant, number / 4); },
      [&] { return layer_norm(w, 4, {}, {}, {.eps = number}); },
      [&] { return rms_norm(w, 4, {}, {.eps = number, .activation = Activation::silu}); },
      [&] { return cross_entropy(w, indices, {.label_smoothing = number / 4}); },
      [&] { return sum(max_pool2d(image, 2 * whole() + 1, {.stride = 1, .padding = whole()})); },
      [&] { return sum(scaled_dot_product_attention(heads, heads, heads, {.scale = number})); }};
  const std::vector<std::function<Tensor()>> of_the_tensors = {
      [&] { return (constant > 0).to(DType::f32); },
      [&] { return softmax(matmul(constant, constant)); },
      [&] { return embedding(w, indices); },
      [&] {
        return cat({constant, constant}, 0).slice(0, 2, 6);
      },
      [&] { return sum(conv2d(constant.reshape(image.shape()), kernel)); },
      [&] { return sum(ops::swiglu(constant)); }};
  const auto error_after = [&](const std::function<Tensor()>& factor, const std::function<void()>& change) {
    number = 1, constant = randn({4, 4}, options), indices = arange(4, {DType::i64, device});
    Tape tape;
    const Tensor loss = sum(ops::checkpoint([&](const Tensor& x) { return x * factor(); }, w));
    change();
    return error_of([&] { tape.backward(loss); });
  };
  const auto differs = [](const std::string& error) { return error.find("gives other values") != std::string::npos; };
  for (const auto& factor : of_the_number) {
    CHECK(error_after(factor, [] {}) == "no error");
    CHECK(differs(error_after(factor, [&] { number = 2; })));
  }
  for (const auto& factor : of_the_tensors) {
    CHECK(error_after(factor, [] {}) == "no error");
    CHECK(differs(error_after(factor, [&] { constant.fill(1), indices.fill(1); })));
    CHECK(differs(error_after(factor, [&] { constant = randn({4, 4}, options), indices = indices * 0; })));
  }
}

DEVICE_TEST("ops::checkpoint: a change that goes through an address is an error too") {
  const Tensor x = ones(4, {.device = device}).set_requires_grad(), mask = ones(4, x.options());
  const auto through_address = [](const Tensor& t) { return from_blob(t.data_ptr(), t.shape(), t.options()); };
  double factor = 2;
  const std::function<Tensor(const Tensor&)> masked = [&](const Tensor& h) { return h * (mask > 0).to(DType::f32); };
  const std::function<Tensor(const Tensor&)> own = [&](const Tensor& h) {
    const Tensor y = empty(4, h.options());
    through_address(y).copy_from(h.detach() * factor);
    return record("own", y, {h}, [by = factor](const Tensor& dy) { return std::vector{dy * by}; });
  };
  for (const auto& function : {masked, own}) {
    for (const bool changes : {false, true}) {
      through_address(mask).fill(1);
      Tape tape;
      const Tensor loss = sum(ops::checkpoint([&](const Tensor& h) { return ops::checkpoint(function, sin(h)); }, x));
      if (changes) through_address(mask).fill(0), factor += 1;
      CHECK_ERROR(tape.backward(loss), changes ? "it gives other values" : "no error");
    }
  }
}

DEVICE_TEST("ops::checkpoint: running statistics are updated once, and a cache or a log does no harm") {
  const Tensor x = tensor({{9}, {11}}, {.device = device}).set_requires_grad();
  nn::BatchNorm norm(1);
  norm.to(device);
  Tensor total = zeros({}, x.options()), table;
  const auto function = [&](const Tensor& h) {
    if (!table.defined()) {
      table = exp(ones(1, x.options()));
      CHECK(sum(h.detach()).item<int>() == 20);
    }
    total.copy_from(total + sum(h.detach()));
    return ops::checkpoint(norm, h) * table;
  };
  Tape tape;
  tape.backward(sum(pow(ops::checkpoint(function, x), 3)));
  CHECK(distance(norm.running_mean, Values{1}) < 1e-6);
  CHECK(norm.num_batches_tracked.item<int>() == 1);
  CHECK(total.item<int>() == 20);

  const auto reads_what_it_writes = [&](const Tensor& h) {
    Tensor y = h * (total + 1);
    total.fill(0);
    return y;
  };
  CHECK_ERROR(tape.backward(sum(ops::checkpoint(reads_what_it_writes, x))), "multiply gives other values");
}

DEVICE_TEST("ops::checkpoint: it repeats its own draws, and leaves those of other threads alone") {
  const Tensor x = ones(1000, {.device = device}).set_requires_grad();
  Values drawn;
  const auto loader = [&] {
    std::thread([&] { drawn.push_back(rand(1, {DType::f64, device}).item<double>()); }).join();
  };
  const auto function = [&](const Tensor& h) {
    loader();
    if (drawn.size() > 1) loader();  // so that the second run meets more draws than the first
    return dropout(dropout(h, 0.5), 0.5);
  };
  Tape tape;
  const Tensor y = ops::checkpoint(function, x);
  loader();
  tape.backward(sum(y));
  loader();
  CHECK(identical(x.grad(), y));
  CHECK(std::set(drawn.begin(), drawn.end()).size() == drawn.size());
}

DEVICE_TEST("ops::checkpoint: one inside another keeps only its own inputs in the outer one's second run") {
  const Tensor x = randn(1 << 16, {.device = device}).set_requires_grad();
  const auto eight = [](Tensor h) {
    for (int i = 0; i < 8; ++i) h = sin(h);
    return h;
  };
  const auto nested = [&](Tensor h) {
    for (int i = 0; i < 8; ++i) h = ops::checkpoint(eight, h);
    return h;
  };
  reset_peak_memory(device);
  const std::int64_t before = memory_stats(device).in_use;
  Tape tape;
  const Tensor slope = tape.gradients(sum(ops::checkpoint(nested, x)), {x})[0];
  CHECK((memory_stats(device).peak - before) / (4 * x.numel()) <= 18);
  CHECK(identical(slope, tape.gradients(sum(nested(x)), {x})[0]));
}

DEVICE_TEST("ops::checkpoint: a gradient may be taken inside, on the same tape or on another") {
  nn::Sequential block = block_with_dropout(device);
  const Tensor x = randn({8, 16}, {.device = device}).set_requires_grad();
  const auto step = [&](bool checkpoints, bool record, bool own_tape) {
    manual_seed(4);
    Tape tape;
    const auto maybe = [&](const auto& function, const Tensor& h) {
      return checkpoints ? ops::checkpoint(function, h) : function(h);
    };
    const auto energy = [&](const Tensor& h) { return sum(sin(block(h)) * x.slice(0, 0, 1)); };
    const auto force = [&](const Tensor& h) {
      if (!own_tape) return tape.gradients(maybe(energy, h), {h}, {.retain = true, .record = record})[0] * sin(h);
      const Tensor position = h.detach().set_requires_grad();
      {
        Tape inner;
        inner.backward(maybe(energy, position));
      }
      return position.grad() * sin(h);
    };
    tape.backward(sum(pow(maybe(force, maybe(force, x * 2)), 2)));
    Tensors grads = take_grads(block);
    grads.push_back(x.grad());
    Tensor(x).zero_grad();
    return grads;
  };
  for (const auto& [record, own_tape] : {std::pair(true, false), {false, false}, {false, true}}) {
    CHECK(identical(step(true, record, own_tape), step(false, record, own_tape)));
  }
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
