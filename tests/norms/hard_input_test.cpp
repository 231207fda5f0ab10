// Faults that were reported against other libraries: each value, and then its kind in every norm.
#include <algorithm>

#include "tests/norms/table.hpp"
#include "tests/support/test.hpp"

namespace {

/// The layouts at a width that one team takes, and at widths that are cut into parts. Many samples make a call
/// too large for a single launch.
std::vector<NormCase> hard_layouts(DType dtype) {
  std::vector<NormCase> cases;
  for (const int64_t width : {3, 16, 256, 2500, 70001}) {
    for (NormCase c : layouts(dtype, width, width == 16 ? 1025 : (width > 256 ? 2 : 5))) {
      c.memory_efficient = false;
      if (width < 70001 || dtype == DType::f32) cases.push_back(c);
    }
  }
  return cases;
}

constexpr std::array kHardPadding = {kNan, kInf, -kInf, 1e38, -3e38};

bool is_centred(const NormCase& c) { return c.kind == Kind::layer || c.kind == Kind::group; }
bool is_finite(const Tensor& t) { return sum(abs(t) < kInf).item<int64_t>() == t.numel(); }

}  // namespace

DEVICE_TEST("hard input: reported values") {
  const TensorOptions on{.device = device};
  CHECK(distance(layer_norm(tensor({1, 2, 3}, on), 3), {-1.2247, 0, 1.2247}) < 1e-4);
  CHECK(distance(layer_norm(tensor({40000, 40001, 40002, 40003}, on), 4), {-1.3416, -0.4472, 0.4472, 1.3416}) < 1e-4);
  CHECK(distance(layer_norm(tensor({1e30, -1e30}, on), 2), {1, -1}) < 1e-6);
  CHECK(values(rms_norm(tensor({300, 300}, {DType::f16, device}), 2)) == Values{1, 1});
  CHECK(distance(l2_norm(tensor({1e-3, 0}, on)), {0.7071, 0}) < 1e-4);
  CHECK(distance(normalize(tensor({1e-3, 0}, on)), {1, 0}) < 1e-6);
  const Tensor bias = randn(256, on);
  CHECK(identical(layer_norm(full(256, 1234, on), 256, randn(256, on), bias), bias));
  CHECK(values(layer_norm(full(3, 1000.1F, on), 3)) == Values{0, 0, 0});
  const Tensor by_last = weight_norm(tensor({{3, 0}, {4, 2}}, on), tensor({1, 5}, on), {.dim = -1});
  CHECK(distance(by_last, {0.6, 0, 0.8, 5}) < 1e-6);
}

DEVICE_TEST("hard input: a group of one gives the bias, and no dx or dweight") {
  for (const DType dtype : kFloats) {
    for (NormCase c :
         {NormCase{Kind::layer, {7, 1}}, NormCase{Kind::group, {7, 5}, 5}, NormCase{Kind::group, {7, 5, 1}, 5}}) {
      c.dtype = dtype;
      c.mean = dtype == DType::f16 ? 6e4 : 1e6;
      const NormInputs inputs = draw_inputs(c, device);
      const NormOutputs out = run(c, inputs);
      CHECK(identical(out.y.reshape({7, -1}), inputs.bias.expand({7, -1})));
      CHECK(max(abs(out.dx)).item<double>() == 0);
      CHECK(max(abs(out.dweight)).item<double>() == 0);
    }
  }
}

DEVICE_TEST("hard input: a constant group gives exactly the bias") {
  for (const DType dtype : kFloats) {
    for (NormCase c : hard_layouts(dtype)) {
      if (!is_centred(c) || c.residual) continue;
      c.silu = c.zero_padding = false;
      NormInputs inputs = draw_inputs(c, device);
      inputs.x.fill(0);
      const Tensor bias = run(c, inputs).y;
      for (const double value : {1000.1, 1e-20, 1e30, -3e38}) {
        if (dtype == DType::f16 && std::abs(value) > 6e4) continue;
        for (const double eps : {1e-5, 0.0}) {
          c.eps = eps;
          INFO(c.text(), " value ", value);
          inputs.x.fill(value);
          const NormOutputs out = run(c, inputs);
          CHECK(identical(out.y, bias));
          CHECK(compare(c, inputs, out));
        }
      }
    }
  }
}

DEVICE_TEST("hard input: an outlier, and a spread of one last place") {
  for (const NormCase& c : hard_layouts(DType::f32)) {
    INFO(c.text());
    NormInputs inputs = draw_inputs(c, device);
    inputs.x.reshape(-1).slice(0, 0, 1).fill(1e7);
    CHECK(verify(c, inputs));
    const Tensor rare = rand(c.shape, {.device = device}) < 0.02;
    inputs.x = where(rare, full({}, 0x1.234568p33, {.device = device}), 0x1.234566p33);
    CHECK(verify(c, inputs));
  }
}

DEVICE_TEST("hard input: sums and squares that overflow or underflow") {
  const std::vector<std::pair<DType, Values>> ranges = {{DType::f32, {1e18, 1e30, 3e38, 1e-20, 1e-30, 1e-36}},
                                                        {DType::bf16, {1e30, 3e38, 1e-30}},
                                                        {DType::f16, {6e4}},
                                                        {DType::f64, {1e200, 1.7e308, 1e-200}}};
  for (const auto& [dtype, sizes] : ranges) {
    for (NormCase c : hard_layouts(dtype)) {
      if (c.residual) continue;
      const NormInputs drawn = draw_inputs(c, device);
      const Tensor unit = rand(c.shape, {DType::f64, device}) * 2 - 1;
      for (const double size : sizes) {
        c.eps = size < 1 ? std::optional(0.0) : std::nullopt;
        INFO(c.text(), " size ", size);
        NormInputs inputs = drawn;
        if (c.masked && size == std::ranges::max(sizes) && dtype != DType::f16) {
          // Where the valid values are all equal, x̂ of such padding overflows, and so would its true gradients.
          inputs.dy = ops::masked_fill(inputs.dy, ne(inputs.mask.reshape(c.shape.with(c.channel_axis(), 1)), 0), 0);
        }
        inputs.x = (unit * size).to(dtype);
        CHECK(verify(c, inputs));
        inputs.x = (abs(unit) * size).to(dtype);
        CHECK(verify(c, inputs));
      }
    }
  }
}

DEVICE_TEST("hard input: the parts of one group may need different scales") {
  for (const NormCase& c : layouts(DType::f32, 150000, 1)) {
    INFO(c.text());
    NormInputs inputs = draw_inputs(c, device);
    inputs.x.reshape(-1).slice(0, 0, 70000).fill(1e-30);
    inputs.x.reshape(-1).slice(0, 140000, 140010).fill(-2e38);
    if (c.masked) inputs.mask.fill(0);
    CHECK(verify(c, inputs));
  }
}

DEVICE_TEST("hard input: a NaN or an infinity stays in its group") {
  for (const NormCase& c : hard_layouts(DType::f32)) {
    NormInputs inputs = draw_inputs(c, device);
    if (c.masked) inputs.mask.fill(0);
    const NormOutputs clean = run(c, inputs);
    const auto spoiled = [&](double value) {
      inputs.x.reshape(-1).slice(0, -1, c.shape.numel()).fill(value);
      return run(c, inputs);
    };
    // With NaN, the reference says which elements are in the group.
    const NormOutputs with_nan = spoiled(kNan);
    INFO(c.text());
    CHECK(compare(c, inputs, with_nan));
    const Tensor outside = eq(with_nan.y, with_nan.y);
    CHECK(sum(outside).item<int64_t>() * 2 >= c.shape.numel());
    for (const NormOutputs& out : {with_nan, spoiled(kInf)}) {
      CHECK(identical(where(outside, out.y, 0), where(outside, clean.y, 0)));
      CHECK(identical(where(outside, out.dx, 0), where(outside, clean.dx, 0)));
    }
  }
}

DEVICE_TEST("hard input: a zero weight has a gradient, or an error if memory_efficient") {
  const TensorOptions on{.device = device};
  NormCase c{Kind::rms, {1, 2}};
  const NormInputs small{.x = tensor({{3, 4}}, on), .weight = tensor({0, 1}, on), .dy = ones({1, 2}, on)};
  CHECK(distance(run(c, small).dweight, {0.8485, 1.1314}) < 1e-4);
  c.memory_efficient = true;
  CHECK_ERROR(run(c, small), "zero at index 0");

  for (const Kind kind : {Kind::layer, Kind::rms}) {
    for (const int64_t width : {1, 33, 40000}) {
      c = {.kind = kind, .shape = {3, width}, .weight_offset = 1};
      const NormInputs inputs = draw_inputs(c, device);
      inputs.weight.slice(0, -1, width).fill(-1);
      CHECK(verify(c, inputs));
      c.memory_efficient = true;
      CHECK_ERROR(run(c, inputs), fmt::format("zero at index {},", width - 1));
    }
  }
}

DEVICE_TEST("hard input: a group of zeros is finite everywhere") {
  for (NormCase c : hard_layouts(DType::f32)) {
    if (c.residual) continue;
    c.eps = 0;
    NormInputs inputs = draw_inputs(c, device);
    inputs.x.slice(c.kind == Kind::weight ? c.arg : 0, 0, 1).fill(0);
    const NormOutputs out = run(c, inputs);
    INFO(c.text());
    CHECK(compare(c, inputs, out));
    CHECK(is_finite(out.dx));
    if (c.kind != Kind::weight) continue;
    for (const Tensor& result : {out.y, out.dx}) CHECK(max(abs(result.slice(c.arg, 0, 1))).item<double>() == 0);
    CHECK(values(out.dweight)[0] == 0);
  }
}

DEVICE_TEST("hard input: NaN under the mask") {
  for (NormCase c : variants(DType::f32)) {
    if (!c.masked) continue;
    INFO(c.text());
    NormInputs inputs = draw_inputs(c, device);
    inputs.mask.slice(0, 0, 1).fill(1);
    const NormOutputs clean = run(c, inputs);
    const Tensor valid = eq(inputs.mask.reshape(c.shape.with(c.channel_axis(), 1)), 0);
    inputs.x = where(valid, inputs.x, kNan);
    if (c.zero_padding) inputs.dy = where(valid, inputs.dy, kNan);
    const NormOutputs out = run(c, inputs);
    CHECK(compare(c, inputs, out));
    CHECK(identical(where(valid, out.y, 0), where(valid, clean.y, 0)));
    if (c.zero_padding) CHECK(identical(out.all(), clean.all()));
    // The first sample is all padding.
    CHECK(is_finite(out.y.slice(0, 0, 1)));
    if (out.dx.defined()) CHECK(max(abs(out.dx.slice(0, 0, 1))).item<double>() == 0);
  }
}

DEVICE_TEST("hard input: padding whose dy is zero changes no gradient of the kernels") {
  for (const DType dtype : kFloats) {
    std::vector<NormCase> cases = hard_layouts(dtype);
    std::ranges::copy(variants(dtype), std::back_inserter(cases));
    for (const NormCase& c : cases) {
      if (!c.masked) continue;
      NormInputs inputs = draw_inputs(c, device);
      // The other padded elements keep their dy, which still counts.
      const Tensor ignored =
          ne(inputs.mask.reshape(c.shape.with(c.channel_axis(), 1)), 0) * (rand(c.shape, {.device = device}) < 0.8);
      inputs.dy = ops::masked_fill(inputs.dy, ignored, 0);
      const NormOutputs clean = run(c, inputs);
      for (const double padding : kHardPadding) {
        INFO(c.text(), " padding ", padding);
        inputs.x = ops::masked_fill(inputs.x, ignored, padding);
        const NormOutputs out = run(c, inputs);
        CHECK(identical({out.dx, out.dweight, out.dbias}, {clean.dx, clean.dweight, clean.dbias}));
        if (std::isnan(padding)) CHECK(compare(c, inputs, out));
      }
    }
  }
}

DEVICE_TEST("hard input: padding whose dy is zero changes no gradient with steps, or in a recorded pass") {
  const TensorOptions on{.device = device};
  for (const Shape& shape : {Shape(3, 8, 21), Shape(2, 1, 40), Shape(4, 6, 1)}) {
    const Shape each = {shape[0], shape[1]};
    const int64_t groups = std::min<int64_t>(shape[1], 2);
    const Tensor lengths = (arange(shape[0], on) * 9).reshape({-1, 1}), mask = arange(shape[2], on) >= lengths;
    const Tensor padded = ops::unsqueeze(mask, 1), dy = ops::masked_fill(randn(shape, on), padded, 0);
    const Tensors drawn = {randn(shape, on) / 100, randn(shape[1], on), randn(shape[1], on), randn(each, on),
                           randn(each, on)};
    for (int choice = 0; choice < 24; ++choice) {
      const bool channels_last = (choice & 1) != 0, modulated = (choice & 2) != 0, recorded = (choice & 4) != 0;
      const Activation activation = std::array{Activation::none, Activation::silu, Activation::relu}.at(choice / 8);
      const auto gradients = [&](double padding) {
        Tensors t(drawn.begin(), drawn.begin() + (modulated ? 5 : 3));
        t[0] = ops::masked_fill(t[0], padded, padding);
        for (Tensor& leaf : t) leaf = leaf.detach().set_requires_grad();
        GroupNormOptions options = {.padding_mask = mask, .activation = activation};
        if (modulated) options.scale = t[3], options.shift = t[4];
        Tape tape;
        const Tensor y = group_norm(channels_last ? t[0].channels_last() : t[0], groups, t[1], t[2], options);
        Tensors all = tape.gradients(sum(y * dy), t, {.record = recorded});
        if (recorded) all.push_back(tape.gradients(sum(all[0] * all[0]), {t[1]})[0]);
        return all;
      };
      const Tensors clean = gradients(0);
      for (const Tensor& gradient : clean) CHECK(is_finite(gradient));
      for (const double padding : kHardPadding) {
        CHECK_MESSAGE(identical(gradients(padding), clean), fmt::format("{} choice {}, {}", shape, choice, padding));
      }
    }
  }
}

DEVICE_TEST("hard input: a gradient's derivative for a padded dy is right where that dy is zero") {
  const TensorOptions on{DType::f64, device};
  const Tensor x = randn({1, 2, 5}, on), mask = arange(5, on).reshape({1, 5}) > 2;
  const Tensor weight = randn(2, on).set_requires_grad(), dy = zeros(x.shape(), on).set_requires_grad();
  Tape tape;
  const Tensor y = group_norm(x, 1, weight, {}, {.padding_mask = mask});
  const Tensor dweight = tape.gradients(sum(y * dy), {weight}, {.record = true})[0];
  CHECK(distance(tape.gradients(sum(dweight), {dy})[0], group_norm(x, 1, {}, {}, {.padding_mask = mask})) < 1e-12);
}

DEVICE_TEST("hard input: 65536 rows and more") {
  for (const NormCase& c : layouts(DType::f32, 6, 65536 + 4099))
    CHECK_MESSAGE(verify(c, draw_inputs(c, device)), c.text());
}

DEVICE_TEST("hard input: the same dy in every row does not drift in the sums") {
  for (const Kind kind : {Kind::layer, Kind::group}) {
    const NormCase c{kind, {300000, 8}, 1};
    NormInputs inputs = draw_inputs(c, device);
    inputs.dy.fill(0.1);
    CHECK(verify(c, inputs));
  }
}

DEVICE_TEST("hard input: empty input gives empty output and zero parameter gradients") {
  for (const NormCase& c : std::vector<NormCase>{{Kind::layer, {3, 0, 2520}},
                                                 {Kind::rms, {3, 0, 2520}},
                                                 {Kind::l2, {3, 0, 2520}, 1},
                                                 {Kind::weight, {3, 0, 2520}, 0},
                                                 {Kind::weight, {3, 0, 2520}, 2},
                                                 {Kind::group, {3, 4, 0}, 2},
                                                 {Kind::group, {3, 0, 2520}, 2}}) {
    const NormInputs inputs = draw_inputs(c, device);
    const NormOutputs out = run(c, inputs);
    CHECK(out.y.shape() == c.shape);
    CHECK(out.dx.shape() == c.shape);
    if (inputs.weight.defined()) CHECK(values(out.dweight) == Values(inputs.weight.numel(), 0));
    if (inputs.bias.defined()) CHECK(values(out.dbias) == Values(inputs.bias.numel(), 0));
  }
}

DEVICE_TEST("hard input: a second run gives the same bits, and dy is left as it was") {
  for (const auto& cases : {layouts(DType::bf16, 1000, 300), layouts(DType::f32, 50001, 3)}) {
    for (const NormCase& c : cases) {
      const NormInputs inputs = draw_inputs(c, device);
      const Tensor dy = inputs.dy.clone();
      CHECK_MESSAGE(identical(run(c, inputs).all(), run(c, inputs).all()), c.text());
      CHECK(identical(inputs.dy, dy));
    }
  }
}

DEVICE_TEST("hard input: in norm(x) + x, both branches get the true dy") {
  for (const NormCase& c : layouts(DType::f64, 50, 4)) {
    if (c.residual) continue;
    NormInputs inputs = draw_inputs(c, device);
    const Tensor through_norm = run(c, inputs).dx;
    inputs.x.set_requires_grad();
    Tape tape;
    const Tensor copy = inputs.x * 1;
    tape.backward((apply(c, inputs).out + copy) * 2, inputs.dy);
    CHECK(distance(inputs.x.grad(), (through_norm + inputs.dy) * 2) < 1e-12);
  }
}

DEVICE_TEST("hard input: normalize is clamped below eps, and not at eps itself") {
  for (const DType dtype : kFloats) {
    // The same three vectors as rows and as columns.
    for (const int axis : {1, 0}) {
      const auto laid_out = [&](const Tensor& x) { return axis == 1 ? x : x.transpose(0, 1).contiguous(); };
      Tensor x = laid_out(tensor({{2, 0}, {1, 0}, {4, 0}}, {dtype, device})).set_requires_grad();
      Tape tape;
      const Tensor y = normalize(x, {.dim = axis, .eps = 2});
      tape.backward(y, ones(y.shape(), y.options()));
      CHECK(values(laid_out(y)) == Values{1, 0, 0.5, 0, 1, 0});
      CHECK(values(laid_out(x.grad())) == Values{0, 0.5, 0.5, 0.5, 0, 0.25});
    }
  }
}
