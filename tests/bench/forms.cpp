// forms.py has the same cases for PyTorch.
#include "tests/bench/large_tensors.hpp"

namespace bench {
namespace {

struct Form {
  const char* name;
  int moved_forward, moved_backward;  // the tensors of x's size that each pass has to move
  std::function<std::vector<Tensor>()> inputs;
  std::function<Tensor(const std::vector<Tensor>&)> run;
};

std::vector<Form> forms_on(Device device) {
  using In = const std::vector<Tensor>&;
  using List = std::vector<Tensor>;
  constexpr Activation kSilu = Activation::silu;
  const auto draw = [=](const Shape& shape) { return randn(shape, {DType::bf16, device}); };
  // The CPU takes a quarter of each batch.
  const auto batch = [=](const Shape& shape) { return draw(device.is_cuda() ? shape : shape.with(0, shape[0] / 4)); };
  const auto wide = [=](int64_t count) { return randn(count, {.device = device}); };
  const auto queries = [=] { return List{batch({8, 2048, 48, 128}).slice(2, 0, 32), draw(128)}; };
  const Tensor angles = randn({2048, 1, 64}, {.device = device});
  const RowNormOptions rotation = {.cos = cos(angles), .sin = sin(angles)};
  const Shape tokens = {4, 4096, 3072}, sample = {4, 1, 3072};
  const auto batch_norm = [](In t) { return ops::batch_norm(t[0], {}, {}, t[1], t[2]); };
  // clang-format off
  return {
      {"strided_rms_norm", 2, 3, queries, [](In t) { return rms_norm(t[0], 128, t[1]); }},
      {"strided_rms_norm_rotary", 2, 3, queries, [=](In t) { return rms_norm(t[0], 128, t[1], rotation); }},
      {"modulated_layer_norm", 2, 3, [=] { return List{batch(tokens), batch(sample), batch(sample)}; },
       [](In t) { return layer_norm(t[0], 3072, {}, {}, {.scale = t[1], .shift = t[2]}); }},
      {"scaled_add_modulated_layer_norm", 4, 5,
       [=] { return List{batch(tokens), batch(tokens), batch(sample), batch(sample), batch(sample)}; },
       [](In t) {
         return add_layer_norm(t[0], t[1], 3072, {}, {}, {.scale = t[2], .shift = t[3], .branch_scale = t[4]}).out;
       }},
      {"rms_norm_then_gate", 3, 5, [=] { return List{batch({524288, 128}), batch({524288, 128}), draw(128)}; },
       [](In t) { return rms_norm(t[0], 128, t[2], {.gate = t[1]}); }},
      {"gate_then_rms_norm", 3, 5, [=] { return List{batch({16384, 4096}), batch({16384, 4096}), draw(4096)}; },
       [](In t) { return rms_norm(t[0], 4096, t[2], {.gate = t[1], .gate_first = true}); }},
      {"rms_norm_silu", 2, 3, [=] { return List{batch({399360, 192}), draw(192)}; },
       [](In t) { return rms_norm(t[0], 192, t[1], {.activation = kSilu}); }},
      {"group_norm_silu_channels_last", 2, 3,
       [=] { return List{batch({32, 320, 64, 64}).channels_last(), draw(320), draw(320)}; },
       [](In t) { return group_norm(t[0], 32, t[1], t[2], {.activation = kSilu}); }},
      {"modulated_group_norm_silu_channels_last", 2, 3,
       [=] {
         return List{batch({32, 320, 64, 64}).channels_last(), draw(320), draw(320), batch({32, 320}), batch({32, 320})};
       },
       [](In t) { return group_norm(t[0], 32, t[1], t[2], {.activation = kSilu, .scale = t[3], .shift = t[4]}); }},
      {"layer_norm_over_channels", 2, 3, [=] { return List{batch({128, 96, 56, 56}), draw(96), draw(96)}; },
       [](In t) { return layer_norm(t[0], 96, t[1], t[2], {.dim = 1}); }},
      {"batch_norm", 2, 3, [=] { return List{batch({128, 256, 56, 56}), wide(256), wide(256)}; }, batch_norm},
      {"batch_norm_channels_last", 2, 3,
       [=] { return List{batch({128, 256, 56, 56}).channels_last(), wide(256), wide(256)}; }, batch_norm},
      {"batch_norm_channels_last_14x14", 2, 3,
       [=] { return List{batch({256, 1024, 14, 14}).channels_last(), wide(1024), wide(1024)}; }, batch_norm}};
  // clang-format on
}

}  // namespace

void time_forms(const LargeTensors& large) {
  for (const Form& form : forms_on(large.a.device())) {
    const std::vector<Tensor> inputs = form.inputs();
    const double bytes = bytes_of(inputs[0]);
    large.print(form.name, large.time([&] { (void)form.run(inputs); }), form.moved_forward * bytes, false);
    const auto recorded = [&](const Tensor& x) {
      std::vector<Tensor> leaves = {x};
      for (std::size_t i = 1; i < inputs.size(); ++i) leaves.push_back(inputs[i].detach().set_requires_grad());
      return form.run(leaves);
    };
    const Tensor dy = sin(form.run(inputs));
    large.print(form.name + std::string(" backward"), large.time_backward(recorded, inputs[0], dy),
                form.moved_backward * bytes, true);
  }
}

}  // namespace bench
