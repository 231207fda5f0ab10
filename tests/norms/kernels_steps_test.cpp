// norma::kernels with steps, strides and BatchNorm, against the recorded norms.
#include "tests/support/test.hpp"

namespace {

Tensor nans_like(const Tensor& t) { return t.defined() ? full(t.shape(), kNan, t.options()) : Tensor(); }

/// The last third of each row of a wider tensor, as in a packed projection.
Tensor as_packed_slice(const Tensor& t) {
  const Tensor wide = cat({nans_like(t), nans_like(t), t}, -1);
  return wide.slice(-1, 2 * t.size(-1), wide.size(-1));
}

/// The results of a recorded norm, and then the gradient of each input, which may be undefined.
Tensors recorded_outputs(Tensors inputs, const Tensors& given, const std::function<Tensors(const Tensors&)>& norm) {
  for (Tensor& input : inputs) {
    if (input.defined()) input = input.detach().set_requires_grad();
  }
  Tape tape;
  Tensors outputs = norm(inputs);
  tape.backward(record("results", zeros({}), outputs, [&](const Tensor& /*one*/) { return given; }));
  for (const Tensor& input : inputs) outputs.push_back(input.defined() ? input.grad() : Tensor());
  return outputs;
}

struct OwnBuffers {
  OwnBuffers(kernels::BufferSizes sizes, Device device)
      : stats(empty(sizes.stats, {DType::u8, device})), workspace(empty(sizes.workspace, stats.options())) {}
  Tensor stats, workspace;
};

/// A LayerNorm if there is a bias, and otherwise an RMSNorm.
void check_rows_on_buffers(const Tensor& x, const Tensor& weight, const Tensor& bias, const RowNormOptions& options) {
  const Shape sizes = weight.shape();
  const auto like_x = [&](const Tensor& t) { return x.is_contiguous() ? t : as_packed_slice(t); };
  const Tensor dy = like_x(randn(x.shape(), x.options())), y = like_x(nans_like(x));
  const kernels::RowNormGrads grads = {like_x(nans_like(x)),     nans_like(weight),        nans_like(bias),
                                       nans_like(options.scale), nans_like(options.shift), nans_like(options.gate)};
  const OwnBuffers own((bias.defined() ? kernels::layer_norm_sizes : kernels::rms_norm_sizes)(x, sizes, options),
                       x.device());
  if (bias.defined()) {
    kernels::layer_norm_forward(x, sizes, weight, bias, y, own.stats, own.workspace, options);
    kernels::layer_norm_backward(dy, x, sizes, weight, bias, own.stats, grads, own.workspace, options);
  } else {
    kernels::rms_norm_forward(x, sizes, weight, y, own.stats, own.workspace, options);
    kernels::rms_norm_backward(dy, x, sizes, weight, own.stats, grads, own.workspace, options);
  }
  const Tensors expected = recorded_outputs(
      {x, weight, bias, options.scale, options.shift, options.gate}, {dy}, [&](const Tensors& t) -> Tensors {
        RowNormOptions tied = options;
        tied.scale = t[3], tied.shift = t[4], tied.gate = t[5];
        return {bias.defined() ? layer_norm(t[0], sizes, t[1], t[2], tied) : rms_norm(t[0], sizes, t[1], tied)};
      });
  CHECK(identical({y, grads.dx, grads.dweight, grads.dbias, grads.dscale, grads.dshift, grads.dgate}, expected));
}

}  // namespace

DEVICE_TEST("kernels: each form of the row norms gives the bits of the recorded one") {
  for (const DType dtype : kFloats) {
    INFO(fmt::format("{}", dtype));
    const auto draw = [&](const Shape& shape) { return randn(shape, {dtype, device}); };
    const Tensor x = draw({2, 5, 32}), weight = draw(32), bias = draw(32), gate = draw(x.shape());
    const Tensor angles = randn({5, 16}, {.device = device});
    check_rows_on_buffers(as_packed_slice(x), weight, bias, {});
    check_rows_on_buffers(as_packed_slice(x), weight, {}, {.cos = cos(angles), .sin = sin(angles)});
    check_rows_on_buffers(x, weight, bias, {.scale = draw({2, 1, 32}), .shift = draw({2, 1, 32})});
    check_rows_on_buffers(x, weight, bias, {.shift = draw(x.shape())});
    check_rows_on_buffers(x, weight, {}, {.gate = gate});
    check_rows_on_buffers(x, weight, {}, {.gate = as_packed_slice(gate), .gate_first = true});
    check_rows_on_buffers(x, weight, {}, {.activation = Activation::silu});
    check_rows_on_buffers(x, weight, {}, {.round_before_weight = true});
    check_rows_on_buffers(x, draw(5), draw(5), {.dim = 1});
    check_rows_on_buffers(draw({0, 32}), weight, {}, {.activation = Activation::silu});
  }
}

DEVICE_TEST("kernels: a strided dx may lie between the rows of x, but needs a place for each element") {
  const Tensor whole = randn({6, 64}, {.device = device}), dy = randn({6, 32}, whole.options()), y = nans_like(dy);
  const Tensor x = whole.slice(1, 0, 32), dx = whole.slice(1, 32, 64), expected = nans_like(dy);
  const OwnBuffers own(kernels::rms_norm_sizes(x, 32), device);
  const auto backward = [&](const Tensor& to) {
    kernels::rms_norm_backward(dy, x, 32, {}, own.stats, {to}, own.workspace);
  };
  kernels::rms_norm_forward(x, 32, {}, y, own.stats, own.workspace);
  backward(expected);
  backward(dx);
  CHECK(identical(dx, expected));
  CHECK_ERROR(backward(y.slice(0, 0, 1).expand(y.shape())), "axis 0 of dx is expanded");
}

DEVICE_TEST("kernels: the backward pass of a residual addition with steps works from the sum") {
  for (const DType dtype : kFloats) {
    for (const bool scales : {false, true}) {
      INFO(fmt::format("{}, branch_scale: {}", dtype, scales));
      const auto draw = [&](const Shape& shape) { return randn(shape, {dtype, device}); };
      const Shape shape = {2, 5, 32}, each = {2, 1, 32};
      const Tensor x = draw(shape), residual = draw(shape), weight = draw(32), dy = draw(shape), dsum = draw(shape);
      const RowNormOptions options = {.scale = draw(each), .branch_scale = scales ? draw(each) : Tensor()};
      const Tensors expected = recorded_outputs(
          {x, residual, weight, options.scale, options.branch_scale}, {dy.clone(), dsum.clone()}, [](const Tensors& t) {
            const auto [out, sum] = add_layer_norm(t[0], t[1], 32, t[2], {}, {.scale = t[3], .branch_scale = t[4]});
            return Tensors{out, sum};
          });

      const Tensor y = nans_like(x), sum = nans_like(x), dx = nans_like(x);
      const kernels::RowNormGrads grads = {.dx = dx,
                                           .dweight = nans_like(weight),
                                           .dscale = nans_like(options.scale),
                                           .dresidual = scales ? nans_like(x) : Tensor(),
                                           .dbranch_scale = nans_like(options.branch_scale),
                                           .branch = x};
      const OwnBuffers own(kernels::layer_norm_sizes(x, 32, options), device);
      kernels::add_layer_norm_forward(x, residual, 32, weight, {}, y, sum, own.stats, own.workspace, options);
      kernels::add_layer_norm_backward(dy, dsum, sum, 32, weight, {}, own.stats, grads, own.workspace, options);
      CHECK(identical(Tensors{y, sum, scales ? grads.dresidual : dx, grads.dweight, grads.dscale, grads.dbranch_scale},
                      Tensors{expected[0], expected[1], expected[3], expected[4], expected[5], expected[6]}));
      CHECK(identical(dx, expected[2]));

      // Alone, dx needs no branch. Another kernel may then run, so it may differ by a rounding.
      const Tensor alone = nans_like(x);
      kernels::add_layer_norm_backward(dy, dsum, sum, 32, weight, {}, own.stats, {alone}, own.workspace, options);
      CHECK(distance(alone, expected[2]) < (size_of(dtype) == 2 ? 0x1p-6 : 1e-5));
    }
  }
}

DEVICE_TEST("kernels: a vector of branch scales, and BatchNorm's residual, get the recorded gradients") {
  const auto draw = [&](const Shape& shape) { return randn(shape, {.device = device}); };
  const Tensor x = draw({6, 32}), residual = draw({6, 32}), dy = draw({6, 32}), y = nans_like(x), sum = nans_like(x);
  const RowNormOptions scaled = {.branch_scale = draw(32)};
  kernels::RowNormGrads grads = {.dx = nans_like(x), .dresidual = nans_like(x), .dbranch_scale = draw(32), .branch = x};
  const OwnBuffers rows(kernels::layer_norm_sizes(x, 32, scaled), device);
  kernels::add_layer_norm_forward(x, residual, 32, {}, {}, y, sum, rows.stats, rows.workspace, scaled);
  kernels::add_layer_norm_backward(dy, {}, sum, 32, {}, {}, rows.stats, grads, rows.workspace, scaled);
  CHECK(identical({y, grads.dx, grads.dresidual, grads.dbranch_scale},
                  recorded_outputs({x, residual, scaled.branch_scale}, {dy}, [](const Tensors& t) {
                    return Tensors{add_layer_norm(t[0], t[1], 32, {}, {}, {.branch_scale = t[2]}).out};
                  })));

  const BatchNormOptions joined = {.activation = Activation::relu, .residual = residual};
  const OwnBuffers columns(kernels::batch_norm_sizes(x, joined), device);
  grads.dbranch_scale = {};
  kernels::batch_norm_forward(x, {}, {}, {}, {}, y, columns.stats, columns.workspace, joined);
  kernels::batch_norm_backward(dy, x, {}, {}, {}, {}, columns.stats, grads, columns.workspace, joined);
  CHECK(identical({y, grads.dx, grads.dresidual}, recorded_outputs({x, residual}, {dy}, [](const Tensors& t) {
                    return Tensors{relu(batch_norm(t[0], {}, {}) + t[1])};
                  })));
}

DEVICE_TEST("kernels: a gate after a residual addition, which a GPU composes, gives the bits of the recorded one") {
  const auto draw = [&](const Shape& shape) { return randn(shape, {DType::bf16, device}); };
  const Shape shape = {6, 32};
  const Tensor x = draw(shape), residual = draw(shape), gate = draw(shape), dy = draw(shape), dsum = draw(shape);
  const Tensors expected = recorded_outputs({x, residual, gate}, {dy.clone(), dsum.clone()}, [](const Tensors& t) {
    const auto [out, sum] = add_rms_norm(t[0], t[1], 32, {}, {.gate = t[2]});
    return Tensors{out, sum};
  });
  const Tensor y = nans_like(x), sum = nans_like(x);
  const kernels::RowNormGrads grads = {.dx = nans_like(x), .dgate = nans_like(x)};
  const OwnBuffers own(kernels::rms_norm_sizes(x, 32, {.gate = gate}), device);
  kernels::add_rms_norm_forward(x, residual, 32, {}, y, sum, own.stats, own.workspace, {.gate = gate});
  kernels::add_rms_norm_backward(dy, dsum, sum, 32, {}, own.stats, grads, own.workspace, {.gate = gate});
  CHECK(identical({y, sum, grads.dx, grads.dx, grads.dgate}, expected));
}

DEVICE_TEST("kernels: GroupNorm with a scale, a shift or ReLU gives the bits of the recorded one") {
  for (const DType dtype : kFloats) {
    for (const bool channels_last : {false, true}) {
      for (const Activation activation : {Activation::silu, Activation::relu}) {
        INFO(fmt::format("{}, channels_last: {}", dtype, channels_last));
        const auto draw = [&](const Shape& shape) { return randn(shape, {dtype, device}); };
        const Shape shape = channels_last ? Shape(3, 5, 7, 16) : Shape(3, 16, 5, 7);
        const Tensor x = draw(shape), weight = draw(16), bias = draw(16), dy = draw(shape), y = nans_like(x);
        GroupNormOptions options = {.channels_last = channels_last, .activation = activation};
        if (activation == Activation::silu) options.scale = draw({3, 16}), options.shift = draw({3, 16});
        const kernels::GroupNormGrads grads = {nans_like(x), nans_like(weight), nans_like(bias),
                                               nans_like(options.scale), nans_like(options.shift)};
        const OwnBuffers own(kernels::group_norm_sizes(x, 4, options), device);
        kernels::group_norm_forward(x, 4, weight, bias, y, own.stats, own.workspace, options);
        kernels::group_norm_backward(dy, x, 4, weight, bias, own.stats, grads, own.workspace, options);
        const Tensors expected =
            recorded_outputs({x, weight, bias, options.scale, options.shift}, {dy}, [&](const Tensors& t) {
              options.scale = t[3], options.shift = t[4];
              return Tensors{group_norm(t[0], 4, t[1], t[2], options)};
            });
        CHECK(identical({y, grads.dx, grads.dweight, grads.dbias, grads.dscale, grads.dshift}, expected));
      }
    }
  }
}

DEVICE_TEST("kernels: BatchNorm gives the bits of the recorded one, and updates the running statistics once") {
  for (const DType dtype : kFloats) {
    for (const int layout : {0, 1, 2}) {
      for (const BatchNormOptions& options : {BatchNormOptions{},
                                              {.momentum = 0.3, .activation = Activation::relu},
                                              {.activation = Activation::silu},
                                              {.training = false, .activation = Activation::silu}}) {
        INFO(fmt::format("{}, layout {}, training: {}", dtype, layout, options.training));
        const auto draw = [&] {
          const Tensor t = randn(layout == 2 ? Shape(9, 8) : Shape(3, 8, 5, 7), {dtype, device});
          return layout == 1 ? t.channels_last() : t;
        };
        const Tensor x = draw(), dy = draw(), y = draw(), dx = draw();
        const Tensor weight = randn(8, {.device = device}), bias = randn(8, {.device = device});
        const Tensors running = {randn(8, {.device = device}), rand(8, {.device = device}) + 1};
        const Tensor mean = running[0].clone(), variance = running[1].clone();
        const kernels::GroupNormGrads grads = {dx, nans_like(weight), nans_like(bias)};
        const OwnBuffers own(kernels::batch_norm_sizes(x, options), device);
        kernels::batch_norm_forward(x, mean, variance, weight, bias, y, own.stats, own.workspace, options);
        kernels::batch_norm_backward(dy, x, mean, variance, weight, bias, own.stats, grads, own.workspace, options);
        const Tensors expected = recorded_outputs({x, weight, bias}, {dy}, [&](const Tensors& t) {
          return Tensors{ops::batch_norm(t[0], running[0], running[1], t[1], t[2], options)};
        });
        CHECK(identical({y, dx, grads.dweight, grads.dbias}, expected));
        CHECK(identical(Tensors{mean, variance}, running));
      }
    }
  }
}

DEVICE_TEST("kernels: fused steps and BatchNorm take no temporary of x's size in either pass") {
  const auto draw = [&](const Shape& shape) { return randn(shape, {.device = device}); };
  const Tensor x = draw({16384, 128}), dy = draw(x.shape()), y = nans_like(x), weight = draw(128);
  const RowNormOptions options = {.scale = draw({1, 128}), .gate = draw(x.shape())};
  const kernels::RowNormGrads grads = {nans_like(x), nans_like(weight), {}, nans_like(options.scale), {}, nans_like(x)};
  const OwnBuffers rows(kernels::rms_norm_sizes(x, 128, options), device), batch(kernels::batch_norm_sizes(x), device);
  reset_peak_memory(device);
  const auto before = memory_stats(device).peak;
  kernels::rms_norm_forward(x, 128, weight, y, rows.stats, rows.workspace, options);
  kernels::rms_norm_backward(dy, x, 128, weight, rows.stats, grads, rows.workspace, options);
  kernels::batch_norm_forward(x, {}, {}, weight, {}, y, batch.stats, batch.workspace);
  kernels::batch_norm_backward(dy, x, {}, {}, weight, {}, batch.stats, {grads.dx, grads.dweight}, batch.workspace);
  CHECK(std::cmp_less(memory_stats(device).peak - before, x.numel() * 4));
}

DEVICE_TEST("kernels: a step records nothing, and leaves the caller's tape and gradients alone") {
  const Tensor x = randn({4, 8}, {.device = device}).set_requires_grad(), y = nans_like(x), dx = nans_like(x);
  const Tensor dy = ones(x.shape(), x.options());
  Tape tape;
  const Tensor loss = sum(x * 3);
  const OwnBuffers own(kernels::rms_norm_sizes(x, 8, {.gate = x}), device);
  kernels::rms_norm_forward(x, 8, {}, y, own.stats, {}, {.gate = x});
  kernels::rms_norm_backward(dy, x, 8, {}, own.stats, {dx}, {}, {.gate = x});
  CHECK_FALSE(y.requires_grad());
  CHECK_FALSE(x.grad().defined());
  CHECK(values(dy) == Values(32, 1));
  tape.backward(loss);
  CHECK(values(x.grad()) == Values(32, 3));
}

DEVICE_TEST("kernels: a wrong buffer for a step is refused before anything is written") {
  using namespace kernels;
  const Tensor x = randn({4, 8}, {.device = device}), out = zeros(x.shape(), x.options()),
               row = ones({1, 8}, x.options());
  const Tensor mean = zeros(8, x.options()), variance = ones(8, x.options());
  const RowNormOptions scaled = {.scale = row}, branched = {.branch_scale = row};
  CHECK_ERROR(rms_norm_forward(x, 8, {}, row.clone(), {}, {}, scaled), "y is f32 [1, 8], but needs to be f32 [4, 8]");
  CHECK_ERROR(rms_norm_forward(x, 8, {}, out, {}, {}, {.gate = out}), "y overlaps gate");
  CHECK_ERROR(rms_norm_forward(x, 8, {}, out, {}, {}, {.scale = mean}), "scale has shape [8]");
  CHECK_ERROR(rms_norm_forward(x, 8, {}, out, {}, {}, {.memory_efficient = true, .scale = row}),
              "got memory_efficient");
  CHECK_ERROR(rms_norm_backward(x, x, 8, {}, {}, {.dx = out, .dscale = x.clone()}, {}, scaled), "dscale is f32 [4, 8]");
  CHECK_ERROR(rms_norm_backward(x, x, 8, {}, {}, {out}, {}, scaled), "stats is undefined");
  CHECK_ERROR(rms_norm_backward(x, x, 8, {}, {}, {.dgate = out}, {}, scaled), "got dgate, but that needs the option");
  CHECK_ERROR(rms_norm_backward(x, x, 8, {}, {}, {.dshift = out}, {}), "got dshift, but that needs the option");
  CHECK_ERROR(rms_norm_backward(x, x, 8, {}, {}, {out}, {}, branched), "got branch_scale, but that needs a residual");
  CHECK_ERROR(add_rms_norm_backward(x, {}, x, 8, {}, {}, {.dresidual = out}, {}), "needs the option branch_scale");
  CHECK_ERROR(add_rms_norm_backward(x, {}, x, 8, {}, {}, {.dbranch_scale = row.clone()}, {}, branched),
              "branch is undefined");
  CHECK_ERROR(group_norm_backward(x, x, 2, {}, {}, {}, {.dscale = out}, {}, {.shift = x}), "needs the option scale");
  CHECK_ERROR(batch_norm_forward(x, mean, variance, {}, {}, row.clone(), {}, {}),
              "batch_norm_forward: y is f32 [1, 8]");
  const Tensor in_out = out.reshape(32).slice(0, 0, 8);
  CHECK_ERROR(batch_norm_forward(x, mean, variance, in_out, {}, out, {}, {}), "y overlaps weight");
  CHECK_ERROR(group_norm_forward(x, 2, {}, in_out, out, {}, {}, {.shift = x}), "y overlaps bias");
  CHECK(values(out) == Values(32, 0));
  CHECK(values(mean) == Values(8, 0));
}
