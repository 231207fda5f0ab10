#include "tests/norms/table.hpp"
#include "tests/support/guards.hpp"
#include "tests/support/kernel_call.hpp"

DEVICE_TEST("kernels: each norm gives the bits of the recorded one, inside buffers of the sizes that it asks for") {
  std::vector<NormCase> cases = variants(DType::f32);
  for (const DType dtype : {DType::bf16, DType::f64}) {
    for (const int64_t width : {40, 3001, 70000}) {
      for (const NormCase& c : layouts(dtype, width, width == 40 ? 300 : 3)) cases.push_back(c);
    }
  }
  for (const bool memory_efficient : {false, true}) {
    cases.push_back({.shape = {70, 96}, .out_dtype = DType::bf16, .memory_efficient = memory_efficient});
  }
  cases.push_back({.shape = {700, 96}, .dtype = DType::f16, .parameter_dtype = DType::f32});
  cases.push_back({.shape = {0, 96}});
  for (const int64_t width : {96, 3001, 70000}) {
    cases.push_back({.kind = Kind::rms, .shape = {5, width}, .dtype = DType::bf16, .residual = DType::bf16});
    cases.push_back({.shape = {5, width}, .out_dtype = DType::f16, .residual = DType::f32, .memory_efficient = true});
  }
  const GuardBytes guards(device);
  for (const NormCase& c : cases) {
    if (!KernelCall::covers(c)) continue;
    INFO(c.text());
    const NormInputs inputs = draw_inputs(c, device);
    const NormOutputs expected = run(c, inputs);
    const KernelCall training(c, inputs), inference(c, inputs);
    training.forward();
    training.backward();
    inference.forward(true);
    CHECK(identical(training.outputs().all(), expected.all()));
    CHECK(identical(inference.outputs().y, expected.y));
  }
}

DEVICE_TEST("kernels: GroupNorm's moments are those of the valid positions") {
  const Tensor x = tensor({{1, 3, 100}, {5, 7, 100}, {2, 2, 2}, {2, 2, 8}}, {DType::bf16, device}).reshape({2, 2, 3});
  const GroupNormOptions options = {.padding_mask = tensor({{0, 0, 1}, {0, 0, 0}}, {DType::boolean, device})};
  const kernels::BufferSizes sizes = kernels::group_norm_sizes(x, 1, options);
  const Tensor stats = empty(sizes.stats, {DType::u8, device}), workspace = empty(sizes.workspace, stats.options());
  kernels::group_norm_forward(x, 1, {}, {}, empty(x.shape(), x.options()), stats, workspace, options);
  const Tensor means = empty({2, 1}, x.options()), variances = empty({2, 1}, {DType::f64, device});
  kernels::group_norm_moments(x, 1, stats, means, variances, options);
  CHECK(values(means) == Values{4, 3});
  CHECK(distance(variances, Values{5, 5}) < 1e-6);
  CHECK_ERROR(kernels::group_norm_moments(x, 2, stats, means, variances), "mean is bf16 [2, 1], but needs to be");
}

DEVICE_TEST("kernels: nothing is recorded, and a saved result that is overwritten is noticed") {
  const Tensor x = randn({4, 8}, {.device = device}).set_requires_grad();
  const Tensor y = empty(x.shape(), x.options());
  const Tensor workspace = empty(kernels::rms_norm_sizes(x, 8).workspace, {DType::u8, device});
  const Tape tape;
  const Saved saved = save(y);
  kernels::rms_norm_forward(x, 8, {}, y, {}, workspace);
  CHECK_FALSE(y.requires_grad());
  CHECK_ERROR(saved.get(), "changed in place");
}

DEVICE_TEST("kernels: what would need a copy or more memory is refused") {
  using namespace kernels;
  const TensorOptions floats{.device = device}, bytes{DType::u8, device};
  const Tensor x = randn({8, 8}, floats), y = zeros({8, 8}, floats), weight = ones(8, floats);
  const BufferSizes sizes = rms_norm_sizes(x, 8);
  const Tensor stats = empty(sizes.stats, bytes), workspace = empty(sizes.workspace, bytes);
  const Tensor shifted = empty(65, floats).slice(0, 1, 65).reshape({8, 8});
  CHECK_ERROR(l2_norm_forward(x.transpose(0, 1), y, stats, workspace), "l2_norm_forward: x is strided");
  CHECK_ERROR(rms_norm_forward(x, 8, {}, shifted, stats, workspace), "needs a multiple of 16");
  CHECK_ERROR(rms_norm_forward(x, 8, {}, y.to(DType::f16), stats, workspace), "y is f16 [8, 8], but needs to be f32");
  CHECK_ERROR(rms_norm_forward(x, 8, {}, {}, stats, workspace), "y is undefined");
  CHECK_ERROR(rms_norm_forward(x, 8, {}, x, stats, workspace), "y overlaps x");
  CHECK_ERROR(rms_norm_forward(x, 8, {}, y, empty(1, bytes), workspace), "stats is u8 [1], but needs 32");
  CHECK_ERROR(rms_norm_forward(x, 8, {}, y, {}, empty(1, bytes)), "workspace is u8 [1], but needs");
  CHECK_ERROR(rms_norm_forward(x, 4, {}, y, stats, workspace), "normalized_shape is [4]");
  CHECK_ERROR(rms_norm_sizes(x, 8, {.out_dtype = DType::f64}), "needs one dtype");
  CHECK_ERROR(rms_norm_backward(y, x, 8, weight, {}, {.dweight = weight.clone()}, workspace), "stats is undefined");
  CHECK_ERROR(rms_norm_backward(y, x, 8, weight, stats, {.dbias = weight.clone()}, workspace), "needs its parameter");
  CHECK_ERROR(layer_norm_forward(x, 8, weight, weight.to(DType::f16), y, stats, workspace), "needs its weight's f32");
  CHECK_ERROR(weight_norm_forward(x, {}, y, stats, workspace), "g is undefined");
  CHECK_ERROR(add_rms_norm_forward(x, x.to(DType::f64), 8, {}, y, x.clone(), stats, workspace), "residual is f64");
  CHECK_ERROR(add_rms_norm_forward(x, x, 8, {}, y, y, stats, workspace), "sum overlaps y");
  CHECK(values(y) == Values(64, 0));
}
