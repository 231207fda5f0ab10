// The options of cross_entropy, and linear_cross_entropy.
#include "tests/support/test.hpp"

namespace {

constexpr std::array kReductions = {LossReduction::mean, LossReduction::sum, LossReduction::none};

/// Calls `check` with labels of each kind for [2, count] rows of 5 classes, and with each mix of options.
void for_each_loss(int64_t count, Device device,
                   const std::function<void(const Tensor&, const CrossEntropyOptions&)>& check) {
  const TensorOptions f64 = {DType::f64, device};
  for (const Tensor& labels : {ops::randint(5, {2, count}, device), softmax(randn({2, count, 5}, f64))}) {
    for (const LossReduction reduction : kReductions) {
      for (int mix = 0; mix < 8; ++mix) {
        INFO(fmt::format("{} labels, reduction {}, mix {}", labels.dtype(), static_cast<int>(reduction), mix));
        check(labels, {1, (mix & 1) * 0.2, reduction, (mix & 2) != 0 ? rand(5, f64) + 0.5 : Tensor(),
                       (mix & 4) != 0 ? rand({2, count}, f64) + 0.5 : Tensor()});
      }
    }
  }
}

Tensor loss_formula(const Tensor& logits, const Tensor& labels, const CrossEntropyOptions& options) {
  const bool is_soft = is_floating(labels.dtype());
  const Tensor given = is_soft ? labels : ops::one_hot(labels, 5).to(DType::f64);
  const Tensor weight = options.weight.defined() ? options.weight : ones(5, given.options());
  Tensor row =
      options.row_weight.defined() ? options.row_weight : ones({logits.size(0), logits.size(1)}, given.options());
  if (!is_soft) row = row * ne(labels, static_cast<double>(options.ignore_index));
  const Tensor target = given * (1 - options.label_smoothing) + options.label_smoothing / 5;
  const Tensor each = -sum(log_softmax(logits) * target * weight, -1) * row;
  if (options.reduction != LossReduction::mean) return options.reduction == LossReduction::sum ? sum(each) : each;
  return sum(each) / sum(is_soft ? row : row * sum(given * weight, -1));
}

}  // namespace

DEVICE_TEST("cross_entropy: weights and probabilities have PyTorch's results") {
  // F.cross_entropy(x, labels, weight, label_smoothing=0.2, reduction=...), in f64.
  const TensorOptions f64 = {DType::f64, device};
  const Tensor x = tensor({{1, 2, 4}, {0, 0, 9}, {-1, 3, 0}}, f64), weight = tensor({0.5, 2, 3}, f64);
  const Tensor indices = tensor({2, -100, 0}, {DType::i32, device});
  const Tensor probabilities = tensor({{0.5, 0.25, 0.25}, {0, 0, 1}, {0.125, 0.875, 0}}, f64);
  const auto loss = [&](const Tensor& labels, LossReduction reduction) {
    return cross_entropy(x, labels, {.label_smoothing = 0.2, .reduction = reduction, .weight = weight});
  };
  CHECK(distance(loss(indices, LossReduction::mean), Values{0.9201195181866}) < 1e-11);
  CHECK(distance(loss(indices, LossReduction::sum), Values{3.220418313653}) < 1e-11);
  CHECK(distance(loss(indices, LossReduction::none), Values{0.8365739874391, 0, 2.383844326214}) < 1e-11);
  CHECK(distance(loss(probabilities, LossReduction::mean), Values{1.528821324152}) < 1e-11);
  CHECK(distance(loss(probabilities, LossReduction::sum), Values{4.586463972455}) < 1e-11);
  CHECK(distance(loss(probabilities, LossReduction::none), Values{2.032758763972, 1.500682783324, 1.053022425159}) <
        1e-11);
}

DEVICE_TEST("cross_entropy: each mix of options follows the formula, and has second derivatives") {
  const Tensor x = randn({2, 3, 5}).to(DType::bf16);
  for_each_loss(3, device, [&](const Tensor& labels, const CrossEntropyOptions& options) {
    const auto form = [&](const Tensors& t) { return cross_entropy(t[0], labels, options); };
    const auto formula = [&](const Tensors& t) { return loss_formula(t[0], labels, options); };
    const Tensors expected = with_gradients(formula, {x}, {DType::f64, device});
    for (const DType dtype : kFloats) {
      const Tensors got = with_gradients(form, {x}, {dtype, device});
      const double tolerance = std::array{1e-13, 1e-6, 0x1p-10, 0x1p-7}.at(static_cast<std::size_t>(dtype));
      CHECK(got[0].dtype() == dtype);
      for (std::size_t i = 0; i < got.size(); ++i) CHECK(distance(got[i], expected[i]) < tolerance);
    }
    const auto of_all = [&](const Tensors& t) {
      return cross_entropy(t[0], t[1], {1, options.label_smoothing, options.reduction, t[2], t[3]});
    };
    CHECK(gradcheck(of_all, {x.to(device), labels, options.weight, options.row_weight}, {.order = 2}));
    const Autocast autocast(DType::bf16);
    CHECK(distance(form({x.to(device)}), expected[0]) < 1e-6);
  });
}

DEVICE_TEST("cross_entropy: ignored rows and impossible classes change nothing") {
  const TensorOptions f32 = {.device = device};
  const Tensor x = tensor({{0, 0, 0}, {kNan, kInf, 0}}, f32), labels = tensor({1, -100}, {DType::i64, device});
  const auto outcome = [&](const Tensor& logits, const Tensor& targets, const CrossEntropyOptions& options) {
    return with_gradients([&](const Tensors& t) { return cross_entropy(t[0], targets, options); }, {logits}, f32);
  };
  const CrossEntropyOptions weighted = {.label_smoothing = 0.3, .weight = ones(3, f32)};
  const Tensors one_row = outcome(x, labels, weighted), no_row = outcome(x, labels * 0 - 100, weighted);
  CHECK(distance(one_row[0], Values{std::log(3)}) < 1e-6);
  CHECK(distance(one_row[1], Values{0.7 / 3, -1.4 / 3, 0.7 / 3, 0, 0, 0}) < 1e-6);
  CHECK(identical(no_row, {full({}, kNan), zeros({2, 3})}));
  const Tensors masked = outcome(tensor({0, -kInf, 0}), tensor({1, 0, 0}, f32), {});
  CHECK(distance(masked[0], Values{std::log(2)}) < 1e-6);
  CHECK(distance(masked[1], Values{-0.5, 0, 0.5}) < 1e-6);
  CHECK(
      identical(cross_entropy(x.slice(0, 0, 0), labels.slice(0, 0, 0), {.reduction = LossReduction::sum}), zeros({})));

  CHECK_ERROR(cross_entropy(x, labels, {.weight = ones(2, f32)}), "weight has shape [2], but logits [2, 3] needs [3]");
  CHECK_ERROR(cross_entropy(x, labels, {.row_weight = ones({2, 1}, f32)}), "row_weight has shape [2, 1]");
  CHECK_ERROR(cross_entropy(x, ones(2, f32)), "or probabilities of its shape");
  CHECK_ERROR(cross_entropy(x, labels * 0 + 3, {.reduction = LossReduction::none}), "but needs one in [0, 3)");
}

DEVICE_TEST("linear_cross_entropy: it is the loss of the whole product, with each mix of options") {
  const Tensors head = {randn({2, 150, 4}), randn({5, 4}), randn(5)};
  for_each_loss(150, device, [&](const Tensor& labels, const CrossEntropyOptions& options) {
    const auto form = [&](const Tensors& t) { return linear_cross_entropy(t[0], t[1], labels, options, t[2]) * 3; };
    const auto whole = [&](const Tensors& t) { return cross_entropy(linear(t[0], t[1], t[2]), labels, options) * 3; };
    const Tensors got = with_gradients(form, head, {DType::f64, device});
    const Tensors expected = with_gradients(whole, head, {DType::f64, device});
    for (std::size_t i = 0; i < got.size(); ++i) CHECK(distance(got[i], expected[i]) < 1e-12);
  });
}

DEVICE_TEST("linear_cross_entropy: it has second derivatives, also for its weights of rows and inside a checkpoint") {
  const Tensor labels = ops::randint(3, 130, device);
  const Tensors inputs = {randn({130, 2}).to(device), randn({3, 2}).to(device), rand(130).to(device)};
  for (const LossReduction reduction : kReductions) {
    const auto loss = [&](const Tensors& t) {
      return linear_cross_entropy(t[0], t[1], labels,
                                  {.reduction = reduction, .row_weight = t.size() > 2 ? t[2] : Tensor()});
    };
    const auto inside = [&](const Tensors& t) {
      return ops::checkpoint([&](const Tensor& x, const Tensor& weight) { return loss({x, weight}); }, t[0], t[1]);
    };
    CHECK(gradcheck(loss, inputs, {.order = 2}));
    CHECK(gradcheck(loss, {inputs[0], inputs[1]}, {.order = 2}));
    CHECK(gradcheck(inside, {inputs[0], inputs[1]}));
  }
}

DEVICE_TEST("linear_cross_entropy: under Autocast it gives f32, and in f16 needs a loss scale") {
  const Tensor x = randn({300, 16}).to(device).set_requires_grad(), labels = ops::randint(40, 300, device);
  const Tensor weight = (randn({40, 16}) / 4).to(device).set_requires_grad();
  const auto outcome = [&](DType dtype, bool in_chunks, std::optional<double> loss_scale) {
    Tape tape;
    const Autocast autocast(dtype);
    const Tensor loss = in_chunks ? linear_cross_entropy(x, weight, labels) : cross_entropy(linear(x, weight), labels);
    const Tensors grads = tape.gradients(loss, {x, weight}, {.loss_scale = loss_scale});
    return Tensors{loss.detach(), grads[0] * 300, grads[1] * 30};
  };
  for (const DType dtype : {DType::bf16, DType::f16}) {
    const Tensors got = outcome(dtype, true, 1024), expected = outcome(dtype, false, 1024);
    CHECK(got[0].dtype() == DType::f32);
    for (std::size_t i = 0; i < got.size(); ++i) CHECK(distance(got[i], expected[i]) < (i == 0 ? 1e-4 : 0x1p-6));
  }
  CHECK_ERROR(outcome(DType::f16, true, {}), "loss_scale");
}

DEVICE_TEST("linear_cross_entropy: it never holds all the logits") {
  const Tensor x = randn({2048, 4}, {.device = device}).set_requires_grad(), labels = ops::randint(512, 2048, device);
  const Tensor weight = randn({512, 4}, {.device = device}).set_requires_grad();
  for (const LossReduction reduction : kReductions) {
    const auto step = [&] {
      Tape tape;
      tape.backward(sum(linear_cross_entropy(x, weight, labels, {.reduction = reduction})));
    };
    step();
    const auto before = memory_stats(device).in_use;
    reset_peak_memory(device);
    step();
    CHECK(memory_stats(device).peak - before < 2048 * 512 * 4 / 2);
  }
  CHECK(std::isnan(linear_cross_entropy(x.slice(0, 0, 0), weight, labels.slice(0, 0, 0)).item<double>()));
  CHECK_ERROR(linear_cross_entropy(x, weight, labels.slice(0, 0, 9)),
              "linear_cross_entropy: logits has shape [2048, 512]");
}
