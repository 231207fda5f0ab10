// Attention's masks and grouped heads, and its two fast paths against the plain one in f64.
#include "tests/support/test.hpp"

namespace {

struct AttentionCase {
  const char* name;
  int64_t heads, key_heads, queries, keys, width, value_width;
  bool causal = false;
  int64_t query_offset = 0;
  enum Masks { none, padding, visible, hidden, added } masks = none;
};

/// Each mask leaves some query with no key, and hides whole tiles of keys from others.
AttentionOptions options_of(const AttentionCase& c, Device device) {
  AttentionOptions options{.causal = c.causal, .query_offset = c.query_offset};
  const Tensor keys = arange(c.keys), rows = arange(c.queries).reshape({-1, 1});
  if (c.masks == AttentionCase::padding) {
    options.padding_mask = cat({keys < double(c.keys) * 0.7, keys >= 5}, 0).reshape({2, -1}).to(device);
  } else if (c.masks != AttentionCase::none) {
    const Tensor hidden = (sin(keys * 3 + rows * 7) > 0.5) + (keys < rows) + eq(rows, 2);
    const Tensor added = where(eq(hidden, 0), where(ne(rows, 1), cos(keys + rows) * 2, -1e4), -kInf);
    if (c.masks == AttentionCase::visible) options.visible = eq(hidden, 0).to(device);
    if (c.masks == AttentionCase::hidden) options.hidden = hidden.to(device);
    if (c.masks == AttentionCase::added) options.mask = added.to(device);
  }
  return options;
}

/// Values that are exact in every dtype. The padded keys hold NaN.
Tensors inputs_of(const AttentionCase& c, const AttentionOptions& options) {
  const auto draw = [](const Shape& shape) { return (randn(shape) * 16).to(DType::i32).to(DType::f32) / 16; };
  Tensors qkv = {draw({2, c.heads, c.queries, c.width}), draw({2, c.key_heads, c.keys, c.width}),
                 draw({2, c.key_heads, c.keys, c.value_width})};
  for (int i = 1; options.padding_mask.defined() && i < 3; ++i) {
    qkv[i] = where(eq(options.padding_mask.to(Device::cpu()), 0).reshape({2, 1, -1, 1}), qkv[i], kNan);
  }
  return qkv;
}

/// The formula, with every head and mask written out.
Tensor written_out(const Tensors& qkv, const AttentionOptions& options) {
  const Tensor& q = qkv[0];
  const int64_t keys = qkv[1].size(2);
  const int64_t group = q.size(1) / qkv[1].size(1);
  const Tensor own_head = (arange(q.size(1), q.options()) / double(group)).to(DType::i64);
  const auto for_each_head = [&](const Tensor& x) { return index_select(where(eq(x, x), x, 0), 1, own_head); };
  Tensor bias = zeros({2, 1, q.size(2), keys}, q.options());
  const auto hide = [&](const Tensor& hidden) { bias = where(eq(hidden, 0), bias, -kInf); };
  if (options.causal) {
    hide(arange(keys, q.options()) > arange(q.size(2), q.options()).reshape({-1, 1}) + double(options.query_offset));
  }
  if (options.padding_mask.defined()) hide(options.padding_mask.reshape({2, 1, 1, -1}));
  if (options.visible.defined()) hide(eq(options.visible, 0));
  if (options.hidden.defined()) hide(options.hidden);
  if (options.mask.defined()) bias = bias + options.mask;
  const Tensor sees = max(bias, -1, true) > -kInf;
  const Tensor scores = matmul(q, for_each_head(qkv[1]).transpose(2, 3)) / std::sqrt(q.size(3));
  return where(sees, matmul(softmax(scores + where(sees, bias, 0)), for_each_head(qkv[2])), 0);
}

/// The largest error of the result and the gradients, each as a share of its largest value.
double worst_error(const Tensors& got, const Tensors& expected) {
  double worst = 0;
  for (std::size_t i = 0; i < got.size(); ++i) {
    const double largest = std::max(max(abs(expected[i])).item<double>(), 1e-3);
    const auto error = max(abs(got[i].to(DType::f64) - expected[i])).item<double>() / largest;
    if (std::isnan(error)) return kInf;
    worst = std::max(worst, error);
  }
  return worst;
}

double tolerance_of(DType dtype) { return dtype == DType::bf16 ? 0x1p-5 : (dtype == DType::f16 ? 0x1p-8 : 1e-10); }

/// Whether this device has a fused kernel for attention, as a usual call shows.
bool fuses(Device device) {
  const Tensor x = zeros({2, 2, 64, 64}, {DType::bf16, device});
  (void)scaled_dot_product_attention(x, x, x, {.causal = true});
  return ops::last_path() == "cuDNN";
}

/// The error in bf16, against f64 from the same values. It checks that cuDNN has run, if the device has it.
double error_in_bf16(Tensors qkv, const AttentionOptions& options, Device device) {
  for (Tensor& x : qkv) x = x.to(DType::bf16);
  const auto attend = [&](const Tensors& t) { return scaled_dot_product_attention(t[0], t[1], t[2], options); };
  const std::string_view path = fuses(device) ? "cuDNN" : "blocks";
  const Tensors got = with_gradients(attend, qkv, {DType::bf16, device});
  CHECK(ops::last_path() == path);
  return worst_error(got, with_gradients(attend, qkv, {DType::f64, device}));
}

void check_case(const AttentionCase& c, DType dtype, Device device) {
  INFO(fmt::format("{} in {}", c.name, dtype));
  const AttentionOptions options = options_of(c, device);
  const Tensors qkv = inputs_of(c, options);
  const auto attend = [&](const Tensors& t) { return scaled_dot_product_attention(t[0], t[1], t[2], options); };
  const Tensors expected =
      with_gradients([&](const Tensors& t) { return written_out(t, options); }, qkv, {DType::f64, device});
  const std::string_view path = dtype != DType::f64 && fuses(device) ? "cuDNN" : "blocks";
  const Tensors got = with_gradients(attend, qkv, {dtype, device});
  CHECK(ops::last_path() == path);
  CHECK(worst_error(got, expected) < tolerance_of(dtype));
  CHECK(identical(got, with_gradients(attend, qkv, {dtype, device})));
}

}  // namespace

DEVICE_TEST("attention: grouped heads, masks and offsets follow the formula, at odd sizes too") {
  using enum AttentionCase::Masks;
  const std::array<AttentionCase, 13> cases = {{
      {"causal", 2, 2, 64, 64, 64, 64, true},
      {"causal at odd sizes", 6, 2, 77, 77, 20, 12, true},
      {"more keys than queries", 2, 1, 33, 150, 32, 32},
      {"causal with more queries than keys", 2, 2, 100, 37, 32, 32, true},
      {"padding", 2, 2, 40, 200, 32, 32, false, 0, padding},
      {"causal and padding", 4, 2, 200, 200, 64, 64, true, 0, padding},
      {"a mask that hides", 2, 2, 190, 200, 32, 32, false, 0, hidden},
      {"an added mask", 2, 2, 190, 200, 32, 32, true, 20, added},
      {"an offset", 4, 2, 7, 40, 128, 128, true, 30},
      {"one query with padding", 2, 2, 1, 64, 64, 64, false, 0, padding},
      {"padding at planned lengths", 2, 1, 256, 128, 64, 64, false, 0, padding},
      {"one query of a cache", 9, 3, 1, 50, 64, 64, true, 41},
      {"a mask that shows", 2, 2, 190, 200, 32, 32, false, 0, visible},
  }};
  for (std::size_t i = 0; i < cases.size(); ++i) {
    check_case(cases[i], DType::f64, device);
    check_case(cases[i], i % 2 == 0 ? DType::bf16 : DType::f16, device);
  }
}

DEVICE_TEST("attention: a key is seen only where all masks allow it, and they may be refilled before backward") {
  const TensorOptions on = {DType::f64, device};
  const Tensor zero = zeros({1, 3, 1}, on), v = tensor({1, 10, 100}, on).reshape({1, 3, 1}).set_requires_grad();
  Tensor lower = ops::tril(ones({3, 3}, {DType::boolean, device}));
  const auto attend = [&](const AttentionOptions& options) {
    return scaled_dot_product_attention(zero, zero, v, options);
  };
  CHECK(distance(attend({.visible = lower}), Values{1, 5.5, 37}) < 1e-13);
  CHECK(distance(attend({.hidden = lower}), Values{55, 100, 0}) < 1e-13);
  CHECK(distance(attend({.mask = tensor({0, 0, -kInf}, on), .visible = lower, .hidden = arange(3, on) < 1}),
                 Values{0, 10, 10}) < 1e-13);
  Tape tape;
  const Tensor y = attend({.visible = lower});
  lower.fill(1);
  tape.backward(sum(y) * 6);
  CHECK(distance(v.grad(), Values{11, 5, 2}) < 1e-13);
}

DEVICE_TEST("attention: the scale applies to the f32 scores, and is not rounded into q") {
  // The products are both 3·129·128, so the weights are equal. But 0.1·3 and 0.1·129 round apart in 16 bits.
  const Tensor q = tensor({{3, 129}}), k = tensor({{129 * 128, 0}, {0, 3 * 128}}), v = tensor({{-8}, {2}});
  for (const DType dtype : {DType::f16, DType::bf16}) {
    const auto attend = [&](DType of_q, DType of_k) {
      // A mask that needs a gradient rules cuDNN out.
      const Tape tape;
      Tensor y = scaled_dot_product_attention(q.to(of_q).to(device), k.to(of_k).to(device), v.to(dtype).to(device),
                                              {.scale = 0.1, .mask = zeros(2, {.device = device}).set_requires_grad()});
      CHECK(ops::last_path() == "blocks");
      return y;
    };
    CHECK(distance(attend(dtype, dtype), Values{-3}) < 1e-3);
    CHECK(distance(attend(dtype, DType::f32), Values{-3}) < 1e-3);
    const Autocast autocast(dtype);
    CHECK(distance(attend(DType::f32, DType::f32), Values{-3}) < 1e-3);
  }
}

DEVICE_TEST("attention: scores near -128 have gradients, with one query and with parts of a tile") {
  for (const auto& [queries, keys] :
       {std::pair(1, 128), {1, 50}, {16, 16}, {32, 128}, {64, 64}, {150, 150}, {197, 197}, {8, 180}}) {
    const std::string name = fmt::format("{} queries and {} keys", queries, keys);
    INFO(name);
    // Softmax ignores this shift of all scores, which 32 columns share so that dq stays as exact as without it.
    const auto shifted = [](int64_t length, double value) {
      return cat({randn({1, 2, length, 32}), full({1, 2, length, 32}, value)}, 3);
    };
    CHECK(error_in_bf16({shifted(queries, -16), shifted(keys, 2), randn({1, 2, keys, 64})}, {}, device) <
          tolerance_of(DType::bf16));
  }
}

DEVICE_TEST("attention: more lengths than get plans of their own keep their bits when they come again") {
  Tensors firsts;
  for (int turn = 0; turn < 2; ++turn) {
    for (int64_t length = 100; length < 110; ++length) {
      const Tensor x = cos(arange(length * 32)).reshape({1, 1, length, 32}).to(DType::bf16).to(device);
      const Tensor y = scaled_dot_product_attention(x, x, x), exact = x.to(DType::f64);
      CHECK(distance(y, scaled_dot_product_attention(exact, exact, exact)) < tolerance_of(DType::bf16));
      if (turn == 0) firsts.push_back(y);
      CHECK(identical(y, firsts[length - 100]));
    }
  }
}

DEVICE_TEST("attention: more than 65,535 samples or heads have gradients") {
  const int64_t length = device.is_cuda() ? 16 : 2;
  for (const auto& [samples, heads, key_heads] : {std::tuple(65537, 1, 1), {1, 65536, 65536}, {2, 65538, 32769}}) {
    const std::string name = fmt::format("{} samples and {} heads", samples, heads);
    INFO(name);
    const auto draw = [&, samples = samples](int64_t count) {
      return randn({samples, count, length, length}, {.device = device});
    };
    const Tensor padding = (rand({samples, length}, {.device = device}) < 0.2);
    CHECK(error_in_bf16({draw(heads), draw(key_heads), draw(key_heads)},
                        {.padding_mask = heads > 1 ? Tensor() : padding}, device) < tolerance_of(DType::bf16));
  }
}

DEVICE_TEST("attention: an added mask gets its gradient, and all have second derivatives") {
  const TensorOptions on = {DType::f64, device};
  const Tensors inputs = {randn({2, 4, 3, 2}, on), randn({2, 2, 5, 2}, on), randn({2, 2, 5, 3}, on),
                          randn({4, 1, 5}, on)};
  const auto attend = [](const Tensors& t) {
    return scaled_dot_product_attention(t[0], t[1], t[2], {.causal = true, .mask = t[3], .query_offset = 1});
  };
  CHECK(gradcheck(attend, inputs, {.order = 2}));

  // A gradient penalty through the fused kernel.
  const auto penalty_gradient = [&](DType dtype) {
    manual_seed(3);
    const Tensor x = randn({2, 2, 64, 64}).to(DType::bf16).to(dtype).to(device).set_requires_grad();
    Tape tape;
    const Tensor y = scaled_dot_product_attention(x, x, x, {.causal = true});
    const Tensor slope = tape.gradients(sum(sin(y.to(DType::f64))), {x}, {.record = true})[0];
    return tape.gradients(sum(pow(slope.to(DType::f64), 2)), {x});
  };
  CHECK(worst_error(penalty_gradient(DType::f16), penalty_gradient(DType::f64)) < 0x1p-6);
}

DEVICE_TEST("attention: the views of a packed projection give what copies give, with and without a Graph") {
  const Tensor packed = randn({2, 64, 8 * 64}).to(DType::bf16);
  const auto attend = [](const Tensor& all, bool copies) {
    const auto part = [&](int64_t first, int64_t heads) {
      const Tensor view = nn::split_heads(all.slice(2, first * 64, (first + heads) * 64), heads);
      CHECK(view.data_ptr() == all.slice(2, first * 64, first * 64 + 1).data_ptr());
      return copies ? view.clone() : view;
    };
    return nn::join_heads(scaled_dot_product_attention(part(0, 4), part(4, 2), part(6, 2), {.causal = true}));
  };
  const auto run = [&](bool copies, DType dtype) {
    return with_gradients([&](const Tensors& t) { return attend(t[0] * 1, copies); }, {packed}, {dtype, device});
  };
  CHECK(worst_error(run(false, DType::bf16), run(true, DType::f64)) < tolerance_of(DType::bf16));

  const Tensor x = packed.to(device).set_requires_grad();
  Tensor grad = zeros(x.shape(), x.options());
  const auto step = [&] {
    Tape tape;
    grad.copy_from(tape.gradients(sum(sin(attend(x * 1, false))), {x})[0]);
  };
  step();
  const Tensor direct = grad.clone();
  Graph graph(step);
  for (int call = 0; call < 3; ++call) {
    grad.fill(0);
    graph();
    CHECK(identical(grad, direct));
  }
}

DEVICE_TEST("attention: dropout keeps the mean, follows the seed, and uses one mask in both passes") {
  // With q = 0 and v the identity, the result is the dropped weights, and v's gradient is their transpose times dy.
  const TensorOptions on = {DType::bf16, device};
  const Tensor q = zeros({2, 2, 64, 64}, on);
  const Tensor v =
      eq(arange(64), arange(64).reshape({-1, 1})).to(on.dtype).to(device).expand(q.shape()).clone().set_requires_grad();
  const auto weights = [&] { return scaled_dot_product_attention(q, q, v, {.dropout = 0.5}); };
  manual_seed(2);
  Tape tape;
  const Tensor first = weights();
  tape.backward(first, v.detach());
  CHECK(identical(v.grad(), first.transpose(2, 3)));
  CHECK(mean(first.to(DType::f32)).item<double>() == doctest::Approx(1.0 / 64).scale(0).epsilon(0.04));
  CHECK_FALSE(identical(first.slice(0, 0, 1), first.slice(0, 1, 2)));
  CHECK_FALSE(identical(first, weights()));
  manual_seed(2);
  CHECK(identical(first, weights()));
}

DEVICE_TEST("attention: dropout drops its share, and trains with wide heads and with one query") {
  const TensorOptions on = {DType::bf16, device};
  for (const auto& [queries, width, value_width] :
       {std::tuple(1, 64, 64), {64, 192, 128}, {64, 64, 136}, {64, 256, 256}}) {
    const std::string name = fmt::format("{} queries of width {} and values of {}", queries, width, value_width);
    INFO(name);
    const int64_t samples = 1024 / queries;
    const Tensor k = zeros({samples, 1, 64, width}, on),
                 v = ones({samples, 1, 64, value_width}, on).set_requires_grad();
    Tape tape;
    const Tensor y = scaled_dot_product_attention(k.slice(2, 0, queries), k, v, {.dropout = 0.1}).to(DType::f32);
    tape.backward(sum(y));
    CHECK(distance(mean(y), Values{1}) < 0x1p-8);
    CHECK(distance(mean(v.grad().to(DType::f32), {1, 2, 3}) * (64.0 / queries), mean(y, {1, 2, 3})) < 0x1p-8);
  }
}

DEVICE_TEST("attention: a long sequence trains in blocks, in memory that grows with its length") {
  const int64_t length = device.is_cuda() ? 32768 : 6144;
  const Tensor x = randn({1, 1, length, 4}, {.device = device}).set_requires_grad();
  reset_peak_memory(device);
  const int64_t before = memory_stats(device).peak;
  Tape tape;
  const Tensor y = scaled_dot_product_attention(x, x, x, {.causal = true});
  const Tensor grad = tape.gradients(sum(y.slice(2, length - 70, length - 30)), {x})[0];
  CHECK(memory_stats(device).peak - before < length * length * 4 * 2 / 3);
  const Tensor few = scaled_dot_product_attention(x.slice(2, length - 70, length - 30), x, x,
                                                  {.causal = true, .query_offset = length - 70});
  CHECK(distance(few, y.slice(2, length - 70, length - 30)) < 1e-5);
  CHECK(distance(grad, tape.gradients(sum(few), {x})[0]) < 1e-5);
}

GPU_TEST("attention: 32,768 tokens train in 16 bits, head by head") {
  const Device device = Device::cuda();
  const int64_t length = 32768;
  const Tensors qkv = {randn({1, 4, length, 64}, {DType::bf16, device}),
                       randn({1, 2, length, 64}, {DType::bf16, device}),
                       randn({1, 2, length, 64}, {DType::bf16, device})};
  const auto attend = [](const Tensors& t) { return scaled_dot_product_attention(t[0], t[1], t[2], {.causal = true}); };
  const Tensors fused = with_gradients(attend, qkv, {DType::bf16, device});
  CHECK(worst_error(fused, with_gradients(attend, qkv, {DType::f64, device})) < tolerance_of(DType::bf16));
}

CPU_TEST("attention: misuse of heads, masks and offsets gets a message") {
  const Tensor q = zeros({2, 4, 3, 8}), k = zeros({2, 3, 5, 8});
  CHECK_ERROR(scaled_dot_product_attention(q, k, k), "k's 3 heads need to divide q's 4");
  CHECK_ERROR(scaled_dot_product_attention(q, q, q, {.mask = zeros({2, 3, 3})}), "the scores' [2, 4, 3, 3]");
  CHECK_ERROR(scaled_dot_product_attention(q, q, q, {.mask = zeros(3, {DType::i64})}), "mask is i64 [3]");
  CHECK_ERROR(scaled_dot_product_attention(q, q, q, {.mask = zeros(3) > 0}), "as .visible if true lets a query see");
  CHECK_ERROR(scaled_dot_product_attention(q, q, q, {.mask = zeros(3) > 0}), "as .hidden if true hides");
  CHECK_ERROR(scaled_dot_product_attention(q, q, q, {.visible = zeros(3)}),
              "visible is f32 [3], but needs to be boolean");
  CHECK_ERROR(scaled_dot_product_attention(q, q, q, {.hidden = zeros(4) > 0}), "hidden is boolean [4]");
  CHECK_ERROR(scaled_dot_product_attention(q, q, q, {.query_offset = -1}), "query_offset is -1");
  CHECK_ERROR(scaled_dot_product_attention(q, q, q, {.dropout = 2}), "dropout is 2");
  const Tensor none = zeros({2, 2, 0, 8});
  CHECK(identical(scaled_dot_product_attention(q, none, none, {.causal = true}), q));
}
