#include "tests/support/test.hpp"

DEVICE_TEST("norms: a wrong argument gets an error that says what it needs") {
  const TensorOptions on{.device = device};
  const Tensor x = randn({2, 6, 768}, on);
  const Tensor whole = x.to(DType::i32);
  CHECK_ERROR(layer_norm(x, 768, ones(512, on)), "layer_norm: weight has shape [512], but normalized_shape is [768]");
  CHECK_ERROR(layer_norm(x, 768, {}, ones({1, 768}, on)), "bias has shape [1, 768]");
  CHECK_ERROR(layer_norm(x, 6), "normalized_shape is [6]");
  CHECK_ERROR(layer_norm(x, {1, 2, 6, 768}), "normalized_shape");
  CHECK_ERROR(layer_norm(x, {}), "one or more");
  CHECK_ERROR(layer_norm({}, 768), "x is undefined");
  CHECK_ERROR(layer_norm(whole, 768), "x is i32");
  CHECK_ERROR(rms_norm(x, 768, ones(768, {DType::u8, device})), "weight is u8");
  CHECK_ERROR(rms_norm(x, 768, {}, {.out_dtype = DType::i64}), "out_dtype is i64");
  CHECK_ERROR(rms_norm(x, 768, {}, {.weight_offset = kNan}), "weight_offset");
  CHECK_ERROR(add_rms_norm(x, x.slice(0, 0, 1), 768), "residual has shape [1, 6, 768]");
  CHECK_ERROR(add_layer_norm(x, {}, 768), "residual is undefined");
  CHECK_ERROR(l2_norm(x, {.dim = 3}), "l2_norm: got axis 3");
  CHECK_ERROR(normalize(whole), "normalize: x is i32");
  CHECK_ERROR(weight_norm(x, ones(6, on)), "needs [2, 1, 1] or [2]");
  CHECK_ERROR(weight_norm(x, ones({6, 1, 1}, on), {.dim = 1}), "needs [1, 6, 1]");
  CHECK_ERROR(weight_norm(x, ones(2, on), {.dim = -4}), "got axis -4");
  CHECK_ERROR(weight_norm(whole, ones(2, on)), "v is i32");
  CHECK_ERROR(group_norm(x, 4), "got 4 groups");
  CHECK_ERROR(group_norm(x, 0), "got 0 groups");
  CHECK_ERROR(group_norm(whole, 2), "x is i32");
  CHECK_ERROR(group_norm(ones(6, on), 2), "needs a batch axis");
  CHECK_ERROR(group_norm(x, 2, ones(768, on)), "weight has shape [768]");
  CHECK_ERROR(group_norm(x, 2, {}, {}, {.padding_mask = zeros({2, 768}, on)}), "needs boolean [2, 768]");
  CHECK_ERROR(group_norm(x, 2, {}, {}, {.padding_mask = zeros({2, 6}, {DType::boolean, device})}), "padding_mask");
  for (const double eps : {-1e-5, kNan, kInf}) {
    CHECK_ERROR(layer_norm(x, 768, {}, {}, {.eps = eps}), "layer_norm: eps");
    CHECK_ERROR(rms_norm(x, 768, {}, {.eps = eps}), "rms_norm: eps");
    CHECK_ERROR(l2_norm(x, {.eps = eps}), "l2_norm: eps");
    CHECK_ERROR(normalize(x, {.eps = eps}), "normalize: eps");
    CHECK_ERROR(group_norm(x, 2, {}, {}, {.eps = eps}), "group_norm: eps");
  }
  const NormCase c{Kind::layer, {4, 768}};
  CHECK(verify(c, draw_inputs(c, device)));
}

GPU_TEST("norms: tensors on two devices are refused") {
  const Tensor x = randn({2, 4}, {.device = Device::cuda()});
  CHECK_ERROR(layer_norm(x, 4, ones(4)), "weight is on cpu");
  CHECK_ERROR(add_rms_norm(x, ones({2, 4}), 4), "residual is on cpu");
  CHECK_ERROR(weight_norm(ones({2, 4}), x.slice(1, 0, 1)), "g is on cuda:0");
  CHECK_ERROR(group_norm(x, 2, {}, {}, {.padding_mask = zeros(2, {DType::boolean})}), "padding_mask is on cpu");
  CHECK_ERROR(x + ones(4), "add: the second input is on cpu");
  CHECK_ERROR(matmul(x, ones({4, 2})), "is on cpu");
  CHECK_ERROR(cross_entropy(x, zeros(2, {DType::i64})), "labels is on cpu");
}

DEVICE_TEST("norms: backward refuses a tensor that has changed since forward") {
  for (const bool memory_efficient : {false, true}) {
    const NormCase c{.kind = Kind::layer, .shape = {4, 8}, .memory_efficient = memory_efficient};
    for (const int changed : {0, 1, 2}) {
      NormInputs inputs = draw_inputs(c, device);
      inputs.x.set_requires_grad();
      Tape tape;
      const Tensor y = apply(c, inputs).out;
      Tensors{inputs.x, y, inputs.weight}[changed].slice(0, 0, 1).fill(1);
      // Only one of x and y is saved.
      const bool harmless = changed == (memory_efficient ? 0 : 1);
      const char* error = harmless ? "no error" : "backward of layer_norm: a saved";
      CHECK_ERROR(tape.backward(y, inputs.dy),
                  changed == 1 ? "a recorded result whose buffer was then changed" : error);
    }
  }
}

DEVICE_TEST("norms: memory_efficient saves about one activation for each norm") {
  constexpr int kNorms = 8;
  const Tensor x = randn({8192, 64}, {.device = device});
  const auto peak_of = [&](bool memory_efficient) {
    nn::Sequential model(nn::Linear(64, 64));
    for (int i = 0; i < kNorms; ++i) {
      i % 2 == 0 ? model.add(nn::LayerNorm(64, {.memory_efficient = memory_efficient}))
                 : model.add(nn::RMSNorm(64, {.memory_efficient = memory_efficient}));
      model.add(nn::Linear(64, 64));
    }
    model.to(device);
    reset_peak_memory(device);
    Tape tape;
    tape.backward(mean(model(x)));
    return static_cast<double>(memory_stats(device).peak);
  };
  const double per_norm = (peak_of(false) - peak_of(true)) / kNorms / static_cast<double>(x.numel() * 4);
  MESSAGE("activations saved for each norm: ", per_norm);
  CHECK(per_norm == doctest::Approx(1).epsilon(0.1));
}
