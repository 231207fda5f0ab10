// Seeded draws of shapes, dtypes, layouts in memory, options and value ranges, against the reference and the laws.
#include "tests/norms/draw.hpp"
#include "tests/support/guards.hpp"

namespace {

NormCase in_doubles(NormCase c) {
  c.dtype = DType::f64;
  c.parameter_dtype = c.out_dtype = c.residual = {};
  c.frozen = 0;
  c.mean = 0;
  c.spread = 1;
  return c;
}

}  // namespace

DEVICE_TEST("property: any case agrees with the reference, and its layout in memory changes no bit") {
  GuardBytes guards(device);
  Draw draw;
  for (int trial = 0; trial < 600; ++trial) {
    const NormCase c = draw.any_case();
    INFO(c.text());
    const NormInputs views =
        draw_inputs(c, device).transformed([&](const Tensor& t) { return draw.broadcast(draw.scattered(t)); });
    const NormInputs copies = views.transformed([](const Tensor& t) { return t.clone(); });
    const NormOutputs out = run(c, copies);
    CHECK(compare(c, copies, out));
    CHECK(identical(run(c, views).all(), out.all()));
  }
}

DEVICE_TEST("property: with no eps, scaling x changes nothing, and nor does a shift if the norm centres") {
  Draw draw;
  for (int trial = 0; trial < 150; ++trial) {
    NormCase c = in_doubles(draw.any_case());
    c.eps = 0;
    INFO(c.text());
    NormInputs inputs = draw_inputs(c, device);
    // Multiples of 2^-30, so that the shift is exact.
    inputs.x = (inputs.x * 0x1p30).to(DType::i64).to(DType::f64) * 0x1p-30;
    const NormOutputs base = run(c, inputs);
    const double factor = std::ldexp(3, draw.below(1200) - 600);
    const double shift = c.kind == Kind::layer || c.kind == Kind::group ? draw.below(20000) - 10000 : 0;
    inputs.x = (inputs.x + shift) * factor;
    const NormOutputs moved = run(c, inputs);
    CHECK(distance(moved.y, base.y) < 1e-10);
    CHECK(distance(moved.dx * factor, base.dx) < 1e-8);
  }
}

DEVICE_TEST("property: a sample gives the same result alone as in its batch") {
  Draw draw;
  for (int trial = 0; trial < 150; ++trial) {
    const NormCase c = in_doubles(draw.any_case());
    if (!c.has_samples()) continue;
    INFO(c.text());
    NormInputs inputs = draw_inputs(c, device);
    const NormOutputs batch = run(c, inputs);
    const int sample = draw.below(static_cast<int>(c.shape[0]));
    for (Tensor* tensor : {&inputs.x, &inputs.dy, &inputs.mask}) {
      if (tensor->defined()) *tensor = tensor->slice(0, sample, sample + 1);
    }
    const NormOutputs alone = run(c, inputs);
    CHECK(distance(alone.y, batch.y.slice(0, sample, sample + 1)) < 1e-11);
    CHECK(distance(alone.dx, batch.dx.slice(0, sample, sample + 1)) < 1e-10);
  }
}

DEVICE_TEST("property: a row's result has the same bits in any batch") {
  Draw draw;
  for (int trial = 0; trial < 60; ++trial) {
    const int64_t width = 1 + draw.below(4 << draw.below(18)), rows = 2 + draw.below(int(2 + (1 << 20) / width));
    const Kind kind = std::array{Kind::layer, Kind::rms, Kind::l2}[draw.below(3)];
    const NormCase c = {kind, {rows, width}, kind == Kind::l2 ? -1 : 1, draw.dtype()};
    INFO(c.text());
    NormInputs inputs = draw_inputs(c, device);
    const Tensor x = inputs.x, whole = apply(c, inputs).out;
    const int64_t first = draw.below(int(rows));
    for (const int64_t last : {first + 1, rows}) {
      inputs.x = x.slice(0, first, last);
      CHECK(identical(apply(c, inputs).out, whole.slice(0, first, last)));
    }
  }
}

DEVICE_TEST("property: a padded batch equals its samples alone") {
  Draw draw;
  for (int trial = 0; trial < 40; ++trial) {
    const int longest = 1 + draw.below(4 << draw.below(11));
    const bool last = draw.one_in(2);
    const int time = last ? 1 : 2;
    NormCase c{Kind::group, Shape(3, 6, 6).with(time, longest), std::array{1, 2, 6}[draw.below(3)], DType::f64};
    c.channels_last = last;
    c.silu = draw.one_in(2);
    c.zero_padding = draw.one_in(2);
    INFO(c.text());
    NormInputs inputs = draw_inputs(c, device);
    const std::vector lengths = {longest, 1 + draw.below(longest), 1 + draw.below(longest)};
    inputs.mask = (arange(longest) >= from_vector(lengths, {3, 1})).to(device);
    // By default, dy at the padding counts.
    if (!c.zero_padding) inputs.dy = where(eq(inputs.mask.reshape(c.shape.with(3 - time, 1)), 0), inputs.dy, 0);
    const NormOutputs batch = run(c, inputs);
    Tensor dweight = zeros(6, inputs.x.options());
    for (int sample = 0; sample < 3; ++sample) {
      const auto own = [&](const Tensor& t) { return t.slice(0, sample, sample + 1).slice(time, 0, lengths[sample]); };
      const NormOutputs alone =
          run(c, {.x = own(inputs.x), .weight = inputs.weight, .bias = inputs.bias, .dy = own(inputs.dy)});
      CHECK(distance(own(batch.y), alone.y) < 1e-11);
      CHECK(distance(own(batch.dx), alone.dx) < 1e-10);
      dweight = dweight + alone.dweight;
    }
    CHECK(distance(batch.dweight, dweight) < 1e-10);
  }
}

DEVICE_TEST("property: GroupNorm with one group is LayerNorm") {
  Draw draw;
  for (int trial = 0; trial < 40; ++trial) {
    const Shape shape{1 + draw.below(9), 1 + draw.below(40), 1 + draw.below(4 << draw.below(8))};
    const NormCase group{.kind = Kind::group, .shape = shape, .dtype = DType::f64, .channels_last = draw.one_in(2)};
    const NormCase layer{Kind::layer, shape, 2, DType::f64};
    NormInputs inputs = draw_inputs(group, device);
    const NormOutputs as_group = run(group, inputs);
    for (Tensor* parameter : {&inputs.weight, &inputs.bias}) {
      *parameter =
          parameter->reshape(group.channels_last ? Shape(1, -1) : Shape(-1, 1)).expand(layer.parameter_shape());
    }
    const NormOutputs as_layer = run(layer, inputs);
    CHECK(distance(as_group.y, as_layer.y) < 1e-11);
    CHECK(distance(as_group.dx, as_layer.dx) < 1e-10);
    CHECK(distance(as_group.dweight, sum(as_layer.dweight, group.channels_last ? 0 : 1)) < 1e-10);
  }
}
