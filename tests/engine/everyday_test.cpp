// What the comparison with PyTorch does not reach: large sizes, accuracy, views, sampling and errors.
#include <algorithm>
#include <numeric>

#include "tests/support/test.hpp"

namespace {

using Integers = std::vector<int64_t>;

Integers integers(const Tensor& tensor) { return tensor.to_vector<int64_t>(); }

/// The stable order of each row, by the standard library.
Integers expected_order(const Tensor& x, bool descending, int64_t kept) {
  const Values all = values(x);
  const auto below = [](double a, double b) { return a < b || (std::isnan(b) && !std::isnan(a)); };
  Integers result, order(x.size(-1));
  for (const double* row = all.data(); row != all.data() + all.size(); row += order.size()) {
    std::iota(order.begin(), order.end(), 0);
    std::stable_sort(order.begin(), order.end(),
                     [&](int64_t i, int64_t j) { return descending ? below(row[j], row[i]) : below(row[i], row[j]); });
    result.insert(result.end(), order.begin(), order.begin() + kept);
  }
  return result;
}

/// Whether the draws are within five standard deviations of these probabilities.
bool follows_distribution(const Tensor& draws, const Values& probabilities) {
  Values counts(probabilities.size());
  for (const int64_t draw : integers(draws)) ++counts.at(draw);
  const auto total = static_cast<double>(draws.numel());
  return std::equal(counts.begin(), counts.end(), probabilities.begin(), [&](double count, double p) {
    return std::abs(count - total * p) <= 5 * std::sqrt(total * p * (1 - p));
  });
}

}  // namespace

DEVICE_TEST("everyday: sort and topk are stable, for one long row and for many short ones") {
  for (const DType dtype :
       {DType::f64, DType::f32, DType::f16, DType::bf16, DType::i64, DType::i32, DType::u8, DType::boolean}) {
    for (const Shape& shape :
         {Shape{1, dtype == DType::f32 ? 50257 : 9001}, Shape{3, 70}, Shape{1500, 5}, Shape{4, 1}}) {
      INFO(dtype, " ", shape);
      Tensor x = ops::randint(-300, 300, shape, device).to(DType::f64) / 3;
      if (is_floating(dtype))
        x = where(x < 95, where(x > -95, x, x * kInf), kNan) * (2 * ops::randint(2, shape, device) - 1);
      x = (dtype == DType::i64 ? x * 0x1p30 : x).to(dtype);
      const int64_t k = std::min<int64_t>(shape[1], 50);
      CHECK(integers(ops::sort(x).indices) == expected_order(x, false, shape[1]));
      CHECK(integers(ops::topk(x, k).indices) == expected_order(x, true, k));
    }
  }
  constexpr int64_t kMost = std::numeric_limits<int64_t>::max(), kLeast = std::numeric_limits<int64_t>::min();
  const Tensor extremes = from_vector<int64_t>({kMost, kLeast + 1, -1, kMost - 1, kLeast}, 5).to(device);
  CHECK(integers(ops::sort(extremes).values) == Integers{kLeast, kLeast + 1, -1, kMost - 1, kMost});
  CHECK(ops::min(extremes).item<int64_t>() == kLeast);
  CHECK(ops::topk(extremes, 0).values.shape() == Shape(0));
}

DEVICE_TEST("everyday: cumsum and its gradient are exact along long and short axes") {
  for (const Shape& shape :
       {Shape{1, 70001, 1}, Shape{2, 1000, 3}, Shape{2, 700, 67}, Shape{301, 5, 1}, Shape{3, 1, 2}}) {
    INFO(shape);
    Tensor x = ops::randint(-9, 10, shape, device).to(DType::f32).set_requires_grad();
    Values forward = values(x), backward = forward;
    const int64_t inner = shape[2], count = shape.numel();
    for (int64_t i = 0; i < count; ++i) {
      if (i / inner % shape[1] == 0) continue;
      forward[i] += forward[i - inner];
      backward[count - 1 - i] += backward[count - 1 - i + inner];
    }
    Tape tape;
    const Tensor y = ops::cumsum(x, 1);
    tape.backward(y, x.detach());
    CHECK(values(y) == forward);
    CHECK(values(x.grad()) == backward);
    CHECK(values(ops::cumsum(x.to(DType::i32), 1)) == forward);
  }
  const Tensor noise = randn(70001, {DType::f64, device});
  CHECK(identical(ops::cumsum(noise, 0), ops::cumsum(noise, 0)));
  CHECK(ops::select(ops::cumsum(ones(4096, {DType::bf16, device}), 0), 0, -1).item<double>() == 4096);
}

DEVICE_TEST("everyday: large integers stay exact") {
  constexpr int64_t kLarge = (int64_t{1} << 60) + 1;
  const Tensor x = from_vector<int64_t>({kLarge, kLarge + 2, -3 * kLarge}, 3).to(device);
  const Tensor indices = tensor({1, 1, 0}, {DType::u8, device});
  CHECK(integers(ops::cumsum(x, 0)) == Integers{kLarge, 2 * kLarge + 2, 2 - kLarge});
  CHECK(integers(ops::scatter_add(x, 0, indices, x)) == Integers{-2 * kLarge, 3 * kLarge + 4, -3 * kLarge});
  CHECK(integers(ops::maximum(x, ops::gather(x, 0, indices))) == Integers{kLarge + 2, kLarge + 2, kLarge});
  CHECK(integers(ops::clamp(x, 0)) == Integers{kLarge, kLarge + 2, 0});
}

DEVICE_TEST("everyday: small results and large inputs keep their digits") {
  const auto relative_error = [](const Tensor& got, double exact) { return std::abs(got.item<double>() / exact - 1); };
  for (const double x : {-80.0, -17.0, -9.0, 0.0}) {
    const Tensor logit = full({}, x, {.device = device});
    const double exact = std::log1p(std::exp(x));
    CHECK(relative_error(ops::softplus(logit), exact) < 1e-6);
    CHECK(relative_error(ops::binary_cross_entropy_with_logits(logit, logit > 0), exact) < 1e-6);
  }
  CHECK(relative_error(ops::var(tensor({0, 0, 1}, {.device = device}) + 8e6), 1.0 / 3) < 1e-6);
  const TensorOptions half = {DType::f16, device};
  CHECK(relative_error(ops::var(ops::pad(full(1, 1024, half), {0, 1023})), 1024) == 0);
  CHECK(relative_error(ops::logsumexp(full(100000, 100, half), 0), 100 + std::log(1e5)) < 0x1p-11);
  CHECK(ops::l1_loss(tensor({6e4, 0}, half), tensor({-6e4, 0}, half)).item<double>() == 6e4);
  const auto log_total = [](const Tensors& x) { return ops::logsumexp(x[0], 0); };
  CHECK(values(with_gradients(log_total, {tensor({100, kInf})}, {.device = device})[1])[0] == 0);
  const Autocast autocast(DType::f16);
  CHECK(ops::l1_loss(ones(2, half), ones(2, half)).dtype() == DType::f32);
  CHECK(ops::binary_cross_entropy_with_logits(ones(2, half), ones(2, half)).dtype() == DType::f32);
}

DEVICE_TEST("everyday: binary_cross_entropy_with_logits has a gradient for its targets") {
  const Tensors inputs = {tensor({-2, 0, 3}, {.device = device}), tensor({0.25, 1, 0}, {.device = device})};
  CHECK(gradcheck([](const Tensors& x) { return ops::binary_cross_entropy_with_logits(x[0], x[1]); }, inputs,
                  {.order = 2}));
}

DEVICE_TEST("everyday: views share their buffer, and the other results do not") {
  Tensor x = zeros({2, 3, 4}, {.device = device}).transpose(0, 2);
  const Tensors views = {ops::unsqueeze(x, 1), ops::squeeze(x.slice(1, 2, 3)), ops::select(x, 1, -1),
                         ops::split(x, 3)[1]};
  const Tensors copies = {
      ops::flip(x, std::vector<int>{}),         ops::pad(x, {}),          ops::pad(x, {0, 0}, ops::PadMode::reflect),
      ops::interpolate(x, {.scale_factor = 1}), ops::slice_scatter(x, x), ops::stack({x})};
  x.fill(1);
  for (const Tensor& view : views) CHECK(ops::min(view).item<double>() == 1);
  for (const Tensor& copy : copies) CHECK(max(copy).item<double>() == 0);
}

DEVICE_TEST("everyday: a channels-last image stays so") {
  const Tensor x = randn({2, 3, 4, 5}, {DType::bf16, device}).channels_last();
  for (const Tensor& y : {ops::pad(x, {1, 1, 1, 1}), ops::pad(x, {1, 1, 1, 1}, ops::PadMode::reflect), ops::flip(x, -1),
                          ops::interpolate(x, {.scale_factor = 2}), ops::zeros_like(x), ops::randn_like(x),
                          ops::interpolate(x, {.size = {6, 7}, .mode = ops::InterpolateMode::linear})}) {
    CHECK(y.is_channels_last());
    CHECK(y.dtype() == DType::bf16);
    CHECK(y.device() == device);
  }
}

DEVICE_TEST("everyday: randint and multinomial follow their distributions") {
  CHECK(follows_distribution(ops::randint(-2, 3, 5000, device) + 2, Values(5, 0.2)));
  CHECK(ops::randint(7, {2, 3}, device).dtype() == DType::i64);
  const Tensor weights = tensor({0, 4, 1, 0, 3, 0}, {DType::bf16, device}), rows = weights.expand({4000, 6});
  const Values first = {0, 0.5, 0.125, 0, 0.375, 0};
  CHECK(follows_distribution(ops::multinomial(rows, 1), first));
  CHECK(follows_distribution(ops::multinomial(weights, 4000, true), first));
  CHECK(follows_distribution(ops::multinomial(rows.slice(1, 1, 5), 2, true), {0.5, 0.125, 0, 0.375}));

  const Tensor three = ops::multinomial(rows, 3);
  CHECK(identical(ops::sort(three).values, tensor({1, 2, 4}, three.options()).expand({4000, 3})));
  Values second(6);
  for (int i = 0; i < 6; ++i) {
    for (int j = 0; j < 6; ++j) second[j] += i == j ? 0 : first[i] * first[j] / (1 - first[i]);
  }
  CHECK(follows_distribution(ops::select(three, 1, 1), second));
  CHECK(integers(ops::multinomial(ones(1, {.device = device}), 2, true)) == Integers{0, 0});
}

DEVICE_TEST("everyday: top-k sampling over a vocabulary draws the same in a Graph") {
  const Tensor logits = randn({2, 50257}, {.device = device});
  const auto sample = [&] {
    const auto [best, tokens] = ops::topk(logits, 50);
    return cat({ops::gather(tokens, -1, ops::multinomial(softmax(best), 1)), ops::randint(1000, {2, 1}, device),
                ops::multinomial(softmax(logits), 2, true)},
               1);
  };
  Tensor drawn = sample();
  Graph graph([&] { drawn.copy_from(sample()); });
  for (int call = 0; call < 4; ++call) {
    const Tensor state = rng_state(device), expected = sample();
    CHECK(!identical(drawn, expected));
    set_rng_state(device, state);
    graph();
    CHECK(identical(drawn, expected));
  }
}

DEVICE_TEST("everyday: bad values are reported") {
  const Tensor x = ones({3, 4}, {.device = device});
  // Each of these is inside the flattened tensor.
  for (const double index : {4.0, -1.0}) {
    const Tensor indices = tensor({{0}, {index}}, {DType::i64, device});
    CHECK_ERROR(ops::gather(x, 1, indices), "needs one in [0, 4)");
    CHECK_ERROR(ops::scatter_add(x, 1, indices, x), "needs one in [0, 4)");
  }
  for (const double weight : {-0.5, kNan, kInf, 0.0}) {
    const Tensor weights = tensor({{1, 1}, {weight, weight == 0 ? 0.0 : 1.0}}, {.device = device});
    CHECK_ERROR(ops::multinomial(weights, 1), device.is_cuda() ? "got index 1" : "multinomial: row 1");
  }
}

CPU_TEST("everyday: an error names the operation that was called") {
  const Tensor x = ones({2, 3, 4}), indices = zeros({2, 3, 4}, {DType::i64}), none;
  CHECK_ERROR(ops::clamp(x, {}), "clamp: got no bound");
  CHECK_ERROR(ops::minimum(x, ones(3)), "minimum: got shapes");
  CHECK_ERROR(ops::logical_or(x, none), "logical_or:");
  CHECK_ERROR(ops::masked_fill(x, x, 0), "masked_fill: the mask is f32");
  CHECK_ERROR(ops::softplus(indices), "softplus:");
  CHECK_ERROR(ops::binary_cross_entropy_with_logits(x, ones(4)), "binary_cross_entropy_with_logits: logits has");
  CHECK_ERROR(ops::rotary(ones(3), x, x), "rotary: x has shape [3]");
  CHECK_ERROR(ops::rotary(x, ones(4), ones(2)), "rotary: got shape [4]");
  CHECK_ERROR(ops::min(ones({2, 0}), 1), "min: got shape");
  CHECK_ERROR(ops::var(x, {0, -3}), "var: got axes");
  CHECK_ERROR(ops::logsumexp(x, 3), "logsumexp: got axis 3");
  CHECK_ERROR(ops::cumsum(none, 0), "cumsum:");
  CHECK_ERROR(ops::topk(x, 5), "topk: got k = 5");
  CHECK_ERROR(ops::unsqueeze(x, 4), "unsqueeze: got axis 4");
  CHECK_ERROR(ops::select(x, 0, 2), "select: got index 2");
  CHECK_ERROR(ops::split(x, 0), "split: got size 0");
  CHECK_ERROR(ops::split(x, {1, 1}, 1), "split: got sizes [1, 1]");
  CHECK_ERROR(ops::split(x, {4, -1}, 1), "split: got sizes [4, -1]");
  CHECK_ERROR(ops::stack({x, ones(4)}), "stack: got shapes");
  CHECK_ERROR(ops::slice_scatter(x, x, 0, 1), "slice_scatter: the source has shape");
  CHECK_ERROR(ops::gather(x, 0, x), "gather: indices is f32");
  CHECK_ERROR(ops::gather(x.slice(1, 0, 2), 0, indices), "gather: indices has shape");
  CHECK_ERROR(ops::scatter_add(x, 0, indices, x.slice(0, 0, 1)), "scatter_add: the source");
  CHECK_ERROR(ops::tril(ones(3)), "tril:");
  CHECK_ERROR(ops::pad(x, {1}), "pad: got [1]");
  CHECK_ERROR(ops::pad(x, {-3, -2}), "pad: got -3 and -2");
  CHECK_ERROR(ops::pad(x, {0, 4}, ops::PadMode::reflect), "at most 3 on a side");
  CHECK_ERROR(ops::interpolate(x, {}), "interpolate: got neither");
  CHECK_ERROR(ops::interpolate(x, {.size = {2, 2}}), "interpolate: got size [2, 2]");
  CHECK_ERROR(ops::interpolate(x, {.scale_factor = 0.1}), "interpolate: axis 2");
  CHECK_ERROR(ops::interpolate(x, {.scale_factor = 2, .align_corners = true}), "needs the linear or the cubic mode");
  CHECK_ERROR(ops::linspace(0, 1, -1), "linspace:");
  CHECK_ERROR(ops::randint(3, 3, 1), "randint: got the range [3, 3)");
  CHECK_ERROR(ops::multinomial(ones(3), 4), "multinomial: got 4 samples");
}
