#include "tests/support/test.hpp"

namespace {

using OfOne = std::function<Tensor(const Tensor&)>;
using OfSeveral = std::function<Tensor(const Tensors&)>;

void check_twice(const OfSeveral& function, const Tensors& inputs) { CHECK(gradcheck(function, inputs, {.order = 2})); }

Tensor cube_by_record(const Tensor& x, const ops::RecordOptions& options, bool detaches = false) {
  const auto backward = [detaches, saved = save(x)](const Tensor& dy) {
    return std::vector{dy * 3 * pow(detaches ? saved.get().detach() : saved.get(), 2)};
  };
  return record("cube", pow(x.detach(), 3), {x}, backward, options);
}

/// The gradient of sum(f(x)·dy), from the usual pass or from a recorded one.
Tensor gradient_by(const OfOne& function, const Tensor& at, const Tensor& dy, bool records) {
  const Tensor x = at.detach().set_requires_grad();
  Tape tape;
  return tape.gradients(sum(function(x) * dy), {x}, {.record = records})[0].detach();
}

}  // namespace

DEVICE_TEST("gradients: a recorded pass gives the second and the third derivative") {
  const Tensor x = tensor({1, 2, 3}).to(device).set_requires_grad();
  Tape tape;
  const Tensor first = tape.gradients(sum(pow(x, 3) * x), {x}, {.record = true})[0];
  const Tensor second = tape.gradients(sum(first), {x}, {.record = true})[0];
  const Tensor third = tape.gradients(sum(second), {x})[0];
  CHECK(distance(first, {4, 32, 108}) < 1e-6);
  CHECK(distance(second, {12, 48, 108}) < 1e-6);
  CHECK(distance(third, {24, 48, 72}) < 1e-6);
  CHECK(!x.grad().defined());
  CHECK(!first.requires_grad());
}

DEVICE_TEST("gradients: of results, of repeated and unused inputs, each in a buffer of its own") {
  const Tensor x = tensor({1, 2}).to(device).set_requires_grad(),
               unused = ones(3, {.device = device}).set_requires_grad();
  const Tensor w = tensor({3, 4}).to(device).set_requires_grad();
  Tape tape;
  const Tensor h = x * w;
  const Tensor loss = sum(h + x);
  Tensors grads = tape.gradients(loss, {h, x, unused, x, loss}, {.retain = true});
  CHECK(values(grads[0]) == Values{1, 1});
  CHECK(values(grads[2]) == Values{0, 0, 0});
  CHECK(values(grads[4]) == Values{1});
  grads[3].fill(0);
  CHECK(values(grads[1]) == Values{4, 5});
  CHECK(grads[0].is_contiguous());
  CHECK((!w.grad().defined() && !x.grad().defined()));

  CHECK_ERROR(tape.gradients(loss, {x, ones(2)}), "gradients: input 1 is a constant");
  CHECK_ERROR(tape.gradients(loss, {Tensor()}), "gradients: input 0 is undefined");
  CHECK_ERROR(tape.gradients(h, {x}), "gradients: the loss has shape [2]");
  CHECK(values(tape.gradients(loss, {w})[0]) == Values{1, 2});
  CHECK_ERROR(tape.backward(loss), "emptied");
}

CPU_TEST("gradients: only the work that leads to the inputs is done") {
  const Tensor x = ones(2).set_requires_grad(), w = ones(2).set_requires_grad();
  std::vector<bool> needs;
  Tape tape;
  const Tensor side = record("side", ones(2), {w}, [](const Tensor&) -> Tensors { throw Error("it ran"); });
  const Tensor y = record("both", Tensors{ones(2)}, {x, side}, [&](const BackwardContext& context) {
    needs = {context.needs(0), context.needs(1), context.is_retained, context.is_recorded};
    return Tensors{context.grads[0], {}};
  })[0];
  CHECK(values(tape.gradients(sum(y), {x}, {.record = true})[0]) == Values{1, 1});
  CHECK(needs == std::vector{true, false, true, false});
}

DEVICE_TEST("backward_with: a retained tape runs again, and a recorded grad() has a gradient") {
  Tensor x = tensor({1, 2}).to(device).set_requires_grad();
  Tape tape;
  const Tensor loss = sum(x * x * x);
  tape.backward_with(loss, {.retain = true});
  CHECK(!x.grad().requires_grad());
  tape.backward_with(loss, {.retain = true});
  CHECK(values(x.grad()) == Values{6, 24});
  x.zero_grad();
  {
    const NoGrad paused;  // which does not hold for a pass that is asked to record
    tape.backward_with(loss, {.record = true});
  }
  const Tensor slope = x.grad();
  x.zero_grad();
  tape.backward(sum(slope * slope));
  CHECK(values(slope) == Values{3, 12});
  CHECK(values(x.grad()) == Values{36, 288});
}

CPU_TEST("backward_with: a retained pass cuts no path, and the last one does") {
  const Tensor x = ones(2).set_requires_grad();
  Tape tape;
  const Tensor h = exp(x);
  tape.backward_with(sum(h), {.retain = true});
  const Tensor slope = tape.gradients(sum(h * x), {x}, {.record = true})[0];
  tape.backward(sum(slope * h));
  CHECK_ERROR(tape.backward(sum(slope * x)), "has freed");

  Tensor copy = zeros(2);
  copy.copy_from(exp(x));
  CHECK_ERROR(tape.gradients(sum(copy * x * x), {x}, {.record = true}), "copy_from filled");
}

CPU_TEST("record: an operation has a second derivative only if it says so") {
  const Tensor x = tensor({1, 2}).set_requires_grad();
  {
    Tape tape;
    const Tensor y = cube_by_record(x, {});
    const Tensor slope = tape.gradients(sum(y), {x}, {.record = true})[0];
    CHECK(values(slope) == Values{3, 12});
    CHECK(values(tape.gradients(sum(y + slope.detach()), {x}, {.retain = true})[0]) == Values{3, 12});
    CHECK_ERROR(tape.backward(sum(slope + x)), "backward of cube: a gradient of its gradient is needed");
  }
  const ops::RecordOptions twice = {.twice_differentiable = true};
  CHECK_ERROR(gradcheck([](const Tensor& v) { return cube_by_record(v, {}); }, x, {.order = 2}), "backward of cube");
  CHECK(gradcheck([&](const Tensor& v) { return cube_by_record(v, twice); }, x, {.order = 2}));

  const auto from_result = [&](const Tensor& v) {
    const Tensor y = exp(v.detach());
    return record(
        "exp", y, {v}, [y = save(y)](const Tensor& dy) { return std::vector{dy * y.get()}; }, twice);
  };
  CHECK(gradcheck(from_result, x, {.order = 2}));

  const auto wrong = [&](const Tensor& v) { return cube_by_record(v, twice, /*detaches=*/true); };
  CHECK(gradcheck(wrong, x));
  const GradcheckReport report = gradcheck(wrong, x, {.order = 2});
  CHECK(!report);
  CHECK(report.message.starts_with("second order"));
  CHECK_ERROR(gradcheck(wrong, x, {.order = 3}), "gradcheck: got order 3");
}

CPU_TEST("backward: a tape runs one pass at a time, and a recorded one checks its saved tensors") {
  Tensor x = ones(2).set_requires_grad();
  Tape tape;
  const Tensor loss = sum(x * x);
  CHECK_ERROR(tape.backward_with(loss, {.hook = [&](const Tensor&) { tape.backward(loss); }}),
              "in a backward pass already");
  const Tensor slope = tape.gradients(sum(x * x * x), {x}, {.record = true})[0];
  x.fill(2);
  CHECK_ERROR(tape.backward(sum(slope)), "changed in place");
}

DEVICE_TEST("second order: element-wise operations") {
  const Tensor x = randn({2, 3}, {.device = device}), row = randn(3, {.device = device});
  const Tensor positive = abs(x) + 0.3;
  for (Tensor (*function)(const Tensor&) : std::initializer_list<Tensor (*)(const Tensor&)>{
           exp, abs, sin, cos, tanh, sigmoid, relu, silu, gelu, gelu_tanh}) {
    CHECK(gradcheck(function, x * 2, {.order = 2}));
  }
  check_twice([](const Tensors& in) { return log(in[0]) + sqrt(in[0]) + 2 / in[0]; }, {positive});
  for (const double exponent : {0.0, 1.0, 2.0, 3.0, -1.5}) {
    check_twice([&](const Tensors& in) { return pow(in[0], exponent); }, {exponent < 0 ? positive : relu(x)});
  }
  check_twice([](const Tensors& in) { return (in[0] - in[1]) * (1 - in[1]) / in[2] * -in[0] + in[1]; },
              {x, row, positive});
  check_twice([&](const Tensors& in) { return exp(where(x > 0, in[0], in[1]) * where(x < 1, in[1], 2)); }, {x, row});
}

DEVICE_TEST("second order: the third derivative of each activation") {
  const Tensor x = randn(5, {DType::f64, device}) * 2;
  for (Tensor (*function)(const Tensor&) :
       std::initializer_list<Tensor (*)(const Tensor&)>{tanh, sigmoid, silu, gelu, gelu_tanh}) {
    const Tensor leaf = x.clone().set_requires_grad();
    const auto derivative = [&](const Tensor& at, int order) {
      Tape tape;
      Tensor y = function(at);
      for (int i = 0; i < order; ++i) y = tape.gradients(sum(y), {at}, {.record = true})[0];
      return y.detach();
    };
    const Tensor above = derivative((x + 1e-5).set_requires_grad(), 2);
    const Tensor below = derivative((x - 1e-5).set_requires_grad(), 2);
    CHECK(distance(derivative(leaf, 3), (above - below) / 2e-5) < 1e-8);
  }
}

DEVICE_TEST("second order: reductions, views and cat") {
  const Tensor x = randn({2, 3, 2}, {.device = device});
  const std::vector<OfOne> functions = {[](const Tensor& v) {
                                          return sum(v, {0, 2});
                                        },
                                        [](const Tensor& v) { return mean(v); },
                                        [](const Tensor& v) { return max(v, 1, true); },
                                        [](const Tensor& v) {
                                          return v.permute({2, 0, 1}).reshape({4, 3}).transpose(0, 1).contiguous();
                                        },
                                        [](const Tensor& v) {
                                          return v.slice(1, 0, 3, 2).expand({2, -1, -1, -1});
                                        },
                                        [](const Tensor& v) {
                                          return cat({v, v.slice(1, 1, 2) * v.slice(1, 2, 3)}, 1).clone();
                                        },
                                        [](const Tensor& v) { return mean(v.channels_last() * v, 2); },
                                        [](const Tensor& v) { return v.to(Device::cpu()); }};
  for (const OfOne& function : functions)
    check_twice([&](const Tensors& in) { return sin(function(sin(in[0]))); }, {x});
}

DEVICE_TEST("second order: row norms") {
  const TensorOptions on = {DType::f64, device};
  const Tensor x = randn({2, 2, 3}, on), residual = randn(x.shape(), on);
  const Tensor weight = rand({2, 3}, on) + 0.5, bias = randn({2, 3}, on);
  for (const bool memory_efficient : {false, true}) {
    const RowNormOptions options = {.eps = 0.1, .weight_offset = 1, .memory_efficient = memory_efficient};
    const auto both = [](const AddNormResult& result) { return result.out * sin(result.sum); };
    check_twice([&](const Tensors& in) { return layer_norm(in[0], {2, 3}, in[1], in[2], options); }, {x, weight, bias});
    check_twice([&](const Tensors& in) { return rms_norm(in[0].transpose(1, 2), 2, {}, options); }, {x});
    check_twice(
        [&](const Tensors& in) {
          return both(add_layer_norm(in[0], in[1], {2, 3}, in[2], in[3], options));
        },
        {x, residual, weight, bias});
    check_twice(
        [&](const Tensors& in) {
          return add_rms_norm(x, in[0], {2, 3}, in[1], options).out;
        },
        {residual, weight});
    check_twice([&](const Tensors& in) { return sin(add_rms_norm(in[0], in[0], 3, {}, options).sum); }, {x});
  }
  check_twice([](const Tensors& in) { return layer_norm(in[0], 4, in[0], in[0]); }, {randn(4, on)});
  nn::LayerNorm layer(3);
  CHECK(gradcheck(layer, x, {.order = 2}));

  const auto zero_scale = [&](const Tensor& v) { return rms_norm(v, 3, zeros(3, on), {.memory_efficient = true}); };
  CHECK_ERROR(gradient_by(zero_scale, x, residual, true), "memory_efficient");
  CHECK(gradient_by([](const Tensor& v) { return layer_norm(v, 3); }, zeros({0, 3}, on), ones({}, on), true).numel() ==
        0);
}

DEVICE_TEST("second order: L2Norm, WeightNorm and GroupNorm") {
  const TensorOptions on = {.device = device};
  const Tensor x = randn({2, 4, 3}, on), weight = randn(4, on), bias = randn(4, on);
  for (const int dim : {0, 1, 2}) {
    check_twice([&](const Tensors& in) { return l2_norm(in[0], {.dim = dim, .eps = 0.1}); }, {x});
    check_twice([&](const Tensors& in) { return normalize(in[0], {.dim = dim, .eps = 1.5}); }, {x});
    check_twice([&](const Tensors& in) { return weight_norm(in[0], in[1], {dim}); }, {x, randn(x.size(dim), on)});
  }
  check_twice([&](const Tensors& in) { return weight_norm(in[0], in[1], {std::nullopt}); }, {x, randn({}, on)});

  const Tensor mask = tensor({0, 1, 0, 1, 1, 1}).reshape({2, 3}).to(DType::boolean).to(device);
  const std::vector<GroupNormOptions> cases = {{},
                                               {.padding_mask = mask, .activation = Activation::silu},
                                               {.padding_mask = mask, .zero_padding = true, .channels_last = true}};
  for (const GroupNormOptions& options : cases) {
    check_twice([&](const Tensors& in) { return group_norm(in[0], 2, in[1], in[2], options); },
                {options.channels_last ? x.transpose(1, 2) : x, weight, bias});
  }
  check_twice([&](const Tensors& in) { return group_norm(in[0].channels_last(), 2, in[1], {}, cases[1]); },
              {x, weight});
  check_twice([&](const Tensors& in) { return group_norm(in[0], 1); }, {x});
}

DEVICE_TEST("second order: a recorded norm follows the kernel on hard input and in mixed dtypes") {
  const TensorOptions on = {.device = device};
  const Tensor x = randn({3, 4, 8}, on), dy = randn(x.shape(), on).to(DType::bf16);
  const auto agree = [&](const OfOne& norm, const Tensor& at, double unit, double tolerance) {
    CHECK(distance(gradient_by(norm, at, dy, true) * unit, gradient_by(norm, at, dy, false) * unit) < tolerance);
  };
  const OfOne plain = [](const Tensor& v) { return layer_norm(v, 8, {}, {}, {.eps = 0}); };
  agree(plain, x + 1e4, 1, 1e-5);
  agree(plain, x * 1e30, 1e30, 1e-5);
  agree(plain, x * 0 + 3, 1, 1e-5);
  agree([&](const Tensor& v) { return weight_norm(v, ones(3, on)); }, x * 1e-30, 1e-30, 1e-5);
  agree([&](const Tensor& v) { return weight_norm(v, ones(3, on)); }, x * 0, 1, 1e-5);
  agree([](const Tensor& v) { return normalize(v); }, x * 0, 1e-12, 1e-5);
  agree([](const Tensor& v) { return rms_norm(v, 8, {}, {.out_dtype = DType::bf16}); }, x, 1, 1e-5);
  agree([&](const Tensor& v) { return add_layer_norm(v, x, 8, ones(8, on)).out; }, x.to(DType::bf16), 1, 0x1p-7);
  const Tensor mask = (arange(8, on) > 5).expand({3, 8});
  agree([&](const Tensor& v) { return group_norm(v, 2, {}, {}, {.padding_mask = mask, .zero_padding = true}); },
        where(arange(8, on) <= 5, x, kNan), 1, 1e-5);
}

DEVICE_TEST("second order: an Autocast that is alive does not round a recorded pass") {
  const Tensor x = randn({4, 4}, {.device = device}).set_requires_grad();
  const auto slope_under = [&](DType dtype) {
    Tape tape;
    const Tensor loss = sum(sin(matmul(x, x)));
    const Autocast autocast(dtype);
    return tape.gradients(loss, {x}, {.record = true})[0].detach();
  };
  CHECK(identical(slope_under(DType::bf16), slope_under(DType::f32)));
}

DEVICE_TEST("second order: a WGAN-GP step with a LayerNorm critic matches PyTorch") {
  const StateDict file = load_safetensors(NORMA_SOURCE_DIR "/tests/files/wgan_gp.safetensors", device);
  nn::Sequential critic(
      nn::Linear(6, 12), nn::LayerNorm(12), [](const Tensor& x) { return where(x > 0, x, 0.2 * x); }, nn::Linear(12, 8),
      nn::LayerNorm(8), nn::GELU(), nn::Linear(8, 1));
  critic.to(DType::f64);
  critic.to(device);
  StateDict parameters = critic.state_dict();
  for (auto& [name, parameter] : parameters) parameter.copy_from(file.at(name));
  const Tensor &real = file.at("real"), &fake = file.at("fake"), &share = file.at("share");

  Tape tape;
  const Tensor mixed = (share * real + (1 - share) * fake).set_requires_grad();
  const Tensor slope = tape.gradients(sum(critic(mixed)), {mixed}, {.record = true})[0];
  const Tensor loss = mean(critic(fake)) - mean(critic(real)) + 10 * mean(pow(sqrt(sum(slope * slope, 1)) - 1, 2));
  tape.backward(loss);
  CHECK(distance(loss, file.at("loss")) < 1e-9);
  REQUIRE(parameters.size() == 10);
  for (const auto& [name, parameter] : parameters) CHECK(distance(parameter.grad(), file.at(name + ".grad")) < 1e-9);
}
