// The steps before and after a norm, against their formulas in f64.
#include <omp.h>

#include "tests/support/test.hpp"

namespace {

using Form = std::function<Tensor(const Tensors&)>;

struct StepsCase {
  const char* name;
  std::vector<Shape> shapes;
  Form form, formula;
};

Tensor over_root_mean_square(const Tensor& x, int axis = -1) { return x / sqrt(mean(x * x, axis, true) + 0.01); }
Tensor standardised(const Tensor& x, int axis = -1) { return over_root_mean_square(x - mean(x, axis, true), axis); }

Tensor in_two_groups(const Tensor& x) { return standardised(x.reshape({x.size(0), 2, -1})).reshape(x.shape()); }
Tensor for_each_pixel(const Tensor& x) { return ops::unsqueeze(ops::unsqueeze(x, -1), -1); }
Tensor modulated_groups(const Tensors& t) {
  const Tensor y = in_two_groups(t[0]) * for_each_pixel(t[1]) + for_each_pixel(t[2]);
  return y * (1 + for_each_pixel(t[3])) + for_each_pixel(t[4]);
}

Tensor angles_for(const Tensor& x) { return arange(9, {DType::f64, x.device()}).reshape({3, 1, 3}); }

std::vector<StepsCase> steps_cases() {
  using T = const Tensors&;
  constexpr auto kSilu = Activation::silu, kRelu = Activation::relu;
  const Shape tokens = {2, 3, 6}, sample = {2, 1, 6}, image = {2, 4, 3, 2}, channels = {2, 4};
  const std::vector<Shape> groups = {image, 4, 4, channels, channels};
  return {
      {"a scale for each sample and a shift for each token",
       {tokens, 6, 6, sample, tokens},
       [](T t) { return layer_norm(t[0], 6, t[1], t[2], {.eps = 0.01, .scale = t[3], .shift = t[4]}); },
       [](T t) { return (standardised(t[0]) * t[1] + t[2]) * (1 + t[3]) + t[4]; }},
      {"a gate after SiLU",
       {tokens, 6, tokens},
       [](T t) {
         return rms_norm(t[0], 6, t[1], {.eps = 0.01, .weight_offset = 1, .gate = t[2], .activation = kSilu});
       },
       [](T t) { return silu(over_root_mean_square(t[0]) * (t[1] + 1)) * silu(t[2]); }},
      {"a gate first",
       {tokens, 6, tokens},
       [](T t) { return rms_norm(t[0], 6, t[1], {.eps = 0.01, .gate = t[2], .gate_first = true}); },
       [](T t) { return over_root_mean_square(t[0] * silu(t[2])) * t[1]; }},
      {"a rotation of a projection's heads",
       {{2, 3, 4, 6}, 6},
       [](T t) {
         const Tensor angles = angles_for(t[0]);
         return rms_norm(t[0].slice(2, 1, 3), 6, t[1], {.eps = 0.01, .cos = cos(angles), .sin = sin(angles)});
       },
       [](T t) {
         const Tensors halves = ops::split(over_root_mean_square(t[0].slice(2, 1, 3)) * t[1], 3, -1);
         const Tensor c = cos(angles_for(t[0])), s = sin(angles_for(t[0]));
         return cat({halves[0] * c - halves[1] * s, halves[1] * c + halves[0] * s}, -1);
       }},
      {"over the channels",
       {image, 4, 4},
       [](T t) { return layer_norm(t[0], 4, t[1], t[2], {.eps = 0.01, .activation = kRelu, .dim = 1}); },
       [](T t) { return relu(standardised(t[0], 1) * for_each_pixel(t[1]) + for_each_pixel(t[2])); }},
      {"over the channels, which are last",
       {image},
       [](T t) { return rms_norm(t[0].channels_last(), 4, {}, {.eps = 0.01, .dim = -3}); },
       [](T t) { return over_root_mean_square(t[0], 1); }},
      {"modulated groups", groups,
       [](T t) {
         return group_norm(t[0], 2, t[1], t[2], {.eps = 0.01, .activation = kSilu, .scale = t[3], .shift = t[4]});
       },
       [](T t) { return silu(modulated_groups(t)); }},
      {"modulated groups, channels last", groups,
       [](T t) {
         return group_norm(t[0].channels_last(), 2, t[1], t[2],
                           {.eps = 0.01, .activation = kRelu, .scale = t[3], .shift = t[4]});
       },
       [](T t) { return relu(modulated_groups(t)); }},
      {"groups with a shift alone",
       {image, channels},
       [](T t) { return group_norm(t[0], 2, {}, {}, {.eps = 0.01, .activation = kRelu, .shift = t[1]}); },
       [](T t) { return relu(in_two_groups(t[0]) + for_each_pixel(t[1])); }},
  };
}

/// Values that every dtype holds.
Tensors drawn(const std::vector<Shape>& shapes, const TensorOptions& options) {
  Tensors inputs;
  for (const Shape& shape : shapes) {
    inputs.push_back(((randn(shape) * 16).to(DType::i32) / 16).to(options.dtype).to(options.device));
  }
  return inputs;
}

/// One rounding, and the arithmetic before it.
double tolerance_of(DType dtype) {
  return std::array{1e-12, 1e-5, 0x1p-11, 0x1p-8}.at(static_cast<std::size_t>(dtype));
}

}  // namespace

DEVICE_TEST("steps: each form follows its formula in each dtype, rounded once, and has second derivatives") {
  for (const StepsCase& c : steps_cases()) {
    const Tensors inputs = drawn(c.shapes, {DType::f64, device});
    const Tensors expected = with_gradients(c.formula, inputs, {DType::f64, device});
    for (const DType dtype : kFloats) {
      INFO(fmt::format("{} in {}", c.name, dtype));
      const Tensors got = with_gradients(c.form, inputs, {dtype, device});
      for (std::size_t i = 0; i < got.size(); ++i) {
        CHECK(got[i].dtype() == dtype);
        CHECK(distance(got[i], expected[i]) < tolerance_of(dtype));
      }
      CHECK(identical(got, with_gradients(c.form, inputs, {dtype, device})));
    }
    CHECK_MESSAGE(gradcheck(c.form, inputs, {.order = 2}), c.name);
  }
}

DEVICE_TEST("steps: an input gets the same gradient when it alone needs one") {
  for (const StepsCase& c : steps_cases()) {
    const Tensors inputs = drawn(c.shapes, {DType::f64, device});
    const Tensors all = with_gradients(c.form, inputs, {DType::f64, device});
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      const auto of_one = [&](const Tensors& t) {
        Tensors mixed = inputs;
        mixed[i] = t[0];
        return c.form(mixed);
      };
      CHECK_MESSAGE(distance(with_gradients(of_one, {inputs[i]}, {DType::f64, device})[1], all[i + 1]) < 1e-12, c.name);
    }
  }
}

DEVICE_TEST("steps: one row, and rows of one element, are like any others") {
  for (const Shape& shape : {Shape(5), Shape(1, 5), Shape(5, 1), Shape(1)}) {
    const Tensors inputs = drawn({shape, shape[-1], shape[-1], shape, shape}, {DType::f64, device});
    const auto form = [&](const Tensors& t) {
      return layer_norm(t[0], shape[-1], t[1], t[2], {.eps = 0.01, .scale = t[3], .shift = t[4]});
    };
    const Tensors got = with_gradients(form, inputs, {DType::f64, device});
    const Tensors expected = with_gradients(steps_cases()[0].formula, inputs, {DType::f64, device});
    for (std::size_t i = 0; i < got.size(); ++i) CHECK(distance(got[i], expected[i]) < 1e-12);
  }
}

DEVICE_TEST("steps: a branch's scale may be a vector along the normalised axis") {
  for (const int axis : {1, 2}) {
    const Shape shape = {2, 8, 16};
    const auto form = [&](const Tensors& t) {
      const RowNormOptions options = {.branch_scale = t[2], .dim = axis == 1 ? std::optional(1) : std::nullopt};
      const AddNormResult results = add_layer_norm(t[0], t[1], shape[axis], {}, {}, options);
      return cat({results.out, results.sum}, 0);
    };
    const auto formula = [&](const Tensors& t) {
      return form({t[0], t[1], t[2].reshape(Shape(1, 1, 1).with(axis, -1))});
    };
    const Tensors inputs = {randn(shape), randn(shape), randn(shape[axis])};
    CHECK(identical(with_gradients(form, inputs, {.device = device}),
                    with_gradients(formula, inputs, {.device = device})));
  }
}

DEVICE_TEST("steps: a row norm adds to the gradient that its input has already, in each dtype") {
  const Tensors inputs = drawn({{2, 5, 64}, {64}, {2, 1, 64}}, {DType::bf16, Device::cpu()});
  const std::vector<Form> norms = {
      [](const Tensors& t) { return layer_norm(t[0], 64, t[1]) + t[2]; },
      [](const Tensors& t) { return layer_norm(t[0], 64, {}, t[1], {.scale = t[2]}); },
      [](const Tensors& t) { return rms_norm(t[0], 64, t[1], {.scale = t[2], .activation = Activation::silu}); },
      [](const Tensors& t) { return rms_norm(t[0], 64, {}, {.memory_efficient = true}) * t[1] + t[2]; }};
  for (const Form& norm : norms) {
    const auto block = [&](const Tensors& t) {
      const Tensor stream = t[0] * 2;
      return stream + norm({stream, t[1], t[2]});
    };
    // A leaf's gradients are added by a pass of their own.
    const auto apart = [&](const Tensors& t) { return t[0] * 2 + norm({t[0] * 2, t[1], t[2]}); };
    for (const DType dtype : kFloats) {
      const double tolerance = std::array{1e-14, 1e-6, 0x1p-9, 0x1p-6}.at(static_cast<std::size_t>(dtype));
      const Tensors got = with_gradients(block, inputs, {dtype, device});
      CHECK(distance(got[1], with_gradients(apart, inputs, {dtype, device})[1]) < tolerance);
    }
    CHECK(gradcheck(block, {inputs[0].to(device), inputs[1].to(device), inputs[2].to(device)}, {.order = 2}));
  }
}

DEVICE_TEST("steps: a scaled branch joins the residual, and the rounded sum is normalised") {
  const Tensors inputs = drawn({{2, 3, 6}, {2, 3, 6}, {2, 1, 6}, {2, 1, 6}}, {DType::bf16, device});
  const auto form = [](const Tensors& t) {
    return add_layer_norm(t[0], t[1], 6, {}, {}, {.scale = t[3], .branch_scale = t[2]});
  };
  const AddNormResult result = form(inputs);
  CHECK(identical(result.sum, (inputs[1] + inputs[0] * inputs[2].to(DType::f64)).to(DType::bf16)));
  CHECK(identical(result.out, layer_norm(result.sum, 6, {}, {}, {.scale = inputs[3]})));
  const auto both = [&](const Tensors& t) {
    const AddNormResult results = form(t);
    return cat({results.out, results.sum}, 0);
  };
  CHECK(gradcheck(both, inputs, {.order = 2}));
  CHECK(gradcheck([&](const Tensors& t) { return form(t).sum * t[3]; }, inputs, {.order = 2}));
  const auto unscaled = [](const Tensors& t) {
    const AddNormResult results = add_rms_norm(t[0], t[1], 6, {}, {.scale = t[2], .shift = t[3]});
    return results.out * results.sum;
  };
  CHECK(gradcheck(unscaled, inputs, {.order = 2}));
}

DEVICE_TEST("steps: large samples of modulated groups follow the formula, in each layout and under a mask") {
  const Tensors inputs = drawn({{2, 4, 257, 256}, 4, 4, {2, 4}, {2, 4}}, {DType::f64, device});
  const Tensors expected = with_gradients(modulated_groups, inputs, {DType::f64, device});
  const Tensor mask = zeros({2, 257, 256}, {DType::boolean, device});
  for (const bool is_masked : {false, true}) {
    const auto form = [&](const Tensors& t) {
      const GroupNormOptions options = {
          .eps = 0.01, .padding_mask = is_masked ? mask : Tensor(), .scale = t[3], .shift = t[4]};
      return group_norm(is_masked ? t[0] : t[0].channels_last(), 2, t[1], t[2], options);
    };
    const Tensors got = with_gradients(form, inputs, {DType::f64, device});
    for (std::size_t i = 0; i < got.size(); ++i) CHECK(distance(got[i], expected[i]) < 1e-10);
    CHECK(got[0].is_channels_last() != is_masked);
  }
}

CPU_TEST("steps: long runs of rows follow the formula, with the same bits on any number of threads") {
  const int threads = omp_get_max_threads();
  for (const int64_t tokens : {1, 7, 1500}) {
    const int64_t samples = 4500 / tokens;
    const Tensors inputs = drawn({{samples, tokens, 40}, 40, 40, {samples, 1, 40}, {samples, 1, 40}}, {DType::f64});
    const Form form = [](const Tensors& t) {
      return layer_norm(t[0], 40, t[1], t[2], {.eps = 0.01, .scale = t[3], .shift = t[4]});
    };
    const Tensors expected = with_gradients(steps_cases()[0].formula, inputs, {DType::f64});
    const Tensors got = with_gradients(form, inputs, {DType::f64});
    for (std::size_t i = 0; i < got.size(); ++i) CHECK(distance(got[i], expected[i]) < 1e-11);
    for (const int count : {1, 5}) {
      omp_set_num_threads(count);
      CHECK(identical(with_gradients(form, inputs, {DType::f64}), got));
    }
    omp_set_num_threads(threads);
  }
}

CPU_TEST("steps: the backward pass keeps nothing of x's size but x and the gate") {
  const Tensor x = randn({4, 64, 256}).set_requires_grad(), scale = randn({4, 1, 256}).set_requires_grad();
  const Tape tape;
  empty_cache(Device::cpu());  // which may give out larger blocks than are asked for
  const int64_t before = memory_stats(Device::cpu()).in_use;
  const Tensor y =
      layer_norm(x, 256, {}, {}, {.scale = scale, .shift = scale, .gate = x, .activation = Activation::silu});
  const int64_t bytes = y.numel() * size_of(y.dtype());
  CHECK(memory_stats(Device::cpu()).in_use - before < bytes + bytes / 8);
}

DEVICE_TEST("steps: round_before_weight gives the bits of Llama's formula") {
  const Tensor x = randn({50, 64}, {DType::bf16, device}), weight = randn(64, x.options());
  const Tensor y = rms_norm(x, 64, weight, {.round_before_weight = true});
  CHECK(identical(y, weight * rms_norm(x, 64)));
  CHECK_FALSE(identical(y, rms_norm(x, 64, weight)));
}

DEVICE_TEST("steps: layouts, padding and hard input are kept") {
  const Tensor x = randn({2, 4, 5}, {.device = device}), scale = randn({2, 4}, x.options());
  CHECK(layer_norm(x, 4, {}, {}, {.dim = 1}).is_contiguous());
  CHECK(layer_norm(x.channels_last(), 4, {}, {}, {.dim = 1}).is_channels_last());
  CHECK(group_norm(x.channels_last(), 2, {}, {}, {.scale = scale}).is_channels_last());
  const Tensor moved = group_norm(x.transpose(1, 2), 2, {}, {}, {.channels_last = true, .scale = scale});
  CHECK(distance(moved.transpose(1, 2), group_norm(x, 2, {}, {}, {.scale = scale})) < 1e-5);

  const Tensor mask = (arange(5, x.options()) >= 3).expand({2, 5});
  const Tensor padded = ops::masked_fill(x, ops::unsqueeze(mask, 1), kNan);
  const Tensors got = with_gradients(
      [&](const Tensors& t) {
        return group_norm(t[0], 2, {}, {}, {.padding_mask = mask, .zero_padding = true, .scale = t[1], .shift = t[1]});
      },
      {padded, scale}, x.options());
  const Tensor alone = group_norm(x.slice(2, 0, 3), 2, {}, {}, {.scale = scale, .shift = scale});
  CHECK(distance(got[0], ops::pad(alone, {0, 2})) < 1e-5);
  for (const Tensor& gradient : got) CHECK(std::isfinite(sum(gradient).item<double>()));

  const Tensor huge = tensor({{1e30}, {-1e30}}, x.options());
  CHECK(distance(layer_norm(huge, 2, {}, {}, {.scale = ones({1, 1}, x.options()), .dim = 0}), Values{2, -2}) < 1e-6);
  const Tensor none = zeros({0, 4, 5}, x.options());
  CHECK(rms_norm(none, 5, {}, {.gate = none}).shape() == none.shape());
  CHECK(group_norm(none, 2, {}, {}, {.shift = scale.slice(0, 0, 0)}).shape() == none.shape());
}

CPU_TEST("steps: hard rows keep their accuracy, and a NaN does not reach the rows beside it") {
  // Five kinds of rows in turn: usual, with a large mean, with squares that overflow or underflow, and with a NaN.
  const auto each_row = [](const Tensor& kinds) { return kinds.expand({7, 5}).reshape({35, 1}); };
  const Tensor size = each_row(tensor({1.0, 1.0, 1e30, 1e-30, 1.0})),
               offset = each_row(tensor({0.0, 1e4, 0.0, 0.0, kNan}));
  for (const int64_t width : {3, 17, 48, 9001}) {
    const Tensor x = randn({35, width}) * size + offset;
    for (int choice = 0; choice < 6; ++choice) {
      INFO("width " << width << ", choice " << choice);
      const Form form = [&](const Tensors& t) {
        const bool is_transposed = choice / 2 == 1;
        RowNormOptions options = {.eps = 0};
        if (is_transposed) options.dim = 0;
        if (choice / 2 == 2) options.scale = ones({1, width}, t[0].options());
        const Tensor input = is_transposed ? t[0].transpose(0, 1).contiguous() : t[0];
        const Tensor y =
            choice % 2 == 0 ? layer_norm(input, width, {}, {}, options) : rms_norm(input, width, {}, options);
        return is_transposed ? y.transpose(0, 1) : y;
      };
      const Tensors got = with_gradients(form, {x}, {}), expected = with_gradients(form, {x}, {DType::f64});
      const Tensor is_clean = eq(offset, offset);
      CHECK(distance(where(is_clean, got[0] - expected[0], 0), zeros(x.shape())) < 1e-5);
      CHECK(distance(where(is_clean, (got[1] - expected[1]) * size, 0), zeros(x.shape())) < 1e-4);
    }
  }
}

CPU_TEST("steps: the layers pass their options and inputs on") {
  const Tensors t = drawn({{2, 3, 6}, {2, 3, 6}, {2, 1, 6}, 3}, {});
  const nn::RMSNorm gated(6, {.gate_first = true, .activation = Activation::silu, .round_before_weight = true});
  const Tensor x = t[0].to(DType::bf16);
  RowNormOptions all = {.gate = t[1], .gate_first = true, .activation = Activation::silu, .cos = t[3], .sin = t[3]};
  const Tensor y = gated.with_inputs(x, {.gate = t[1], .cos = t[3], .sin = t[3]});
  CHECK_FALSE(identical(y, rms_norm(x, 6, ones(6), all)));
  all.round_before_weight = true;
  CHECK(identical(y, rms_norm(x, 6, ones(6), all)));
  const nn::LayerNorm layer(6);
  CHECK(identical(layer.with_inputs(t[0], t[1], {.scale = t[2], .shift = t[1], .branch_scale = t[2]}).out,
                  layer(t[1] + t[0] * t[2]) * (1 + t[2]) + t[1]));
  CHECK(identical(nn::LayerNorm(3, {.dim = 1})(t[0]), layer_norm(t[0], 3, ones(3), zeros(3), {.dim = 1})));
  const Tensor shift = randn({2, 3});
  CHECK(distance(nn::GroupNorm(3, 3).with_inputs(t[0], {.shift = shift}),
                 nn::InstanceNorm(3)(t[0]) + ops::unsqueeze(shift, 2)) < 1e-6);
  CHECK(distance(nn::InstanceNorm(3)(t[0]), layer_norm(t[0], 6)) < 1e-6);
  CHECK(nn::InstanceNorm(3).parameters().empty());
}

CPU_TEST("steps: misuse gets a message") {
  const Tensor x = zeros({2, 3, 6}), table = zeros(3);
  CHECK_ERROR(rms_norm(x, 6, {}, {.scale = zeros({2, 6})}),
              "rms_norm: scale has shape [2, 6], but needs x's [2, 3, 6]");
  CHECK_ERROR(rms_norm(x, 6, {}, {.shift = zeros({2, 2, 6})}), "shift has shape [2, 2, 6]");
  CHECK_ERROR(rms_norm(x, 6, {}, {.gate = zeros({1, 3, 6})}), "gate has shape [1, 3, 6]");
  CHECK_ERROR(rms_norm(x, 6, zeros(5), {.gate = x}), "weight has shape [5]");
  CHECK_ERROR(rms_norm(x, 6, {}, {.gate_first = true}), "needs a gate");
  CHECK_ERROR(rms_norm(x, 6, {}, {.branch_scale = x}), "needs a residual, as add_rms_norm has");
  CHECK_ERROR(layer_norm(x, 6, {}, {}, {.dim = 1}), "dim 1 of x, which has shape [2, 3, 6], needs [3]");
  CHECK_ERROR(layer_norm(x, 6, {}, {}, {.dim = 3}), "layer_norm");
  CHECK_ERROR(rms_norm(x, 6, {}, {.cos = table}), "one of cos and sin");
  CHECK_ERROR(rms_norm(x, 6, {}, {.cos = table, .sin = x}),
              "sin has shape [2, 3, 6], but needs to broadcast to [2, 3, 3]");
  CHECK_ERROR(group_norm(x, 3, {}, {}, {.scale = table}), "scale has shape [3], but [samples, channels] is [2, 3]");
  const Tape tape;
  CHECK_ERROR(rms_norm(x, 6, {}, {.cos = zeros(3).set_requires_grad(), .sin = table}), "cos needs a gradient");
}
