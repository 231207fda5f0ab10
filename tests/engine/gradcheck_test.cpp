#include <set>
#include <thread>

#include "tests/support/test.hpp"

namespace {

enum class Bug { none, dropped_mean, one_percent, all_zero, one_element, not_a_number };

/// LayerNorm as a user would write it, with a planted bug in its gradient.
Tensor planted(const Tensor& input, Bug bug) {
  const Tensor x = input.detach();
  const Tensor centred = x - mean(x, -1, true);
  const Tensor r = 1 / sqrt(mean(centred * centred, -1, true) + 1e-5);
  const Tensor y = centred * r;
  return record("planted", y, {input}, [=](const Tensor& dy) {
    Tensor dx = r * (dy - y * mean(dy * y, -1, true) - mean(dy, -1, true) * (bug == Bug::dropped_mean ? 0 : 1));
    if (bug == Bug::one_percent) dx = dx * 1.01;
    if (bug == Bug::all_zero) dx.fill(0);
    if (bug == Bug::one_element) dx.slice(0, 2, 3).slice(1, 5, 6).fill(0.5);
    if (bug == Bug::not_a_number) dx.slice(0, 0, 1).fill(kNan);
    return Tensors{dx};
  });
}

/// Its gradient for x is right, and for its weight, wrong.
struct BadScale : nn::Module {
  void visit(nn::Visitor& visitor) override { visitor.parameter("scale", scale); }
  Tensor operator()(const Tensor& x) const { return x * (scale * 0.99 + scale.detach() * 0.01); }
  Tensor scale = ones(8).set_requires_grad();
};

/// A layer whose forward pass is a function of it.
struct Custom : nn::Module {
  using Forward = std::function<Tensor(Custom&, const Tensor&)>;
  Custom(Device device, Forward forward) : forward(std::move(forward)) { to(device); }
  void visit(nn::Visitor& visitor) final {
    visitor.parameter("weight", weight);
    visitor.parameter("bias", bias);
    visitor.buffer("average", average);
  }
  Tensor operator()(const Tensor& x) { return forward(*this, x); }

  Forward forward;
  Tensor weight = ones(8).set_requires_grad(), bias = zeros(8).set_requires_grad(), average = zeros(8);
};

/// `y`'s values, with the gradient of `other`.
Tensor with_gradient_of(const Tensor& y, const Tensor& other) { return y.detach() + (other - other.detach()); }

/// x, with its gradient multiplied by `factor`.
Tensor with_gradient_times(const Tensor& x, double factor) {
  return record("skewed", x.detach().clone(), {x}, [=](const Tensor& dy) { return Tensors{dy * factor}; });
}

/// "right", "wrong" or "cannot tell".
std::string verdict_of(const std::function<Tensor(const Tensor&)>& function, const Tensor& x) {
  const GradcheckReport report = gradcheck(function, x);
  if (report) return "right";
  return report.message.find("cannot tell") != std::string::npos ? "cannot tell" : "wrong";
}

/// The function passes, and fails once its gradient is off by 0.1 % or is lost.
void check_tells_apart(const char* name, const std::function<Tensor(const Tensor&)>& function, const Tensor& x) {
  INFO(std::string(name), " of ", x.numel());
  CHECK(gradcheck(function, x));
  for (const double factor : {1.001, 0.0}) {
    CHECK(verdict_of([&](const Tensor& t) { return function(with_gradient_times(t, factor)); }, x) == "wrong");
  }
}

}  // namespace

DEVICE_TEST("gradcheck: planted bugs are caught, in a small and in a large input") {
  for (const Shape& shape : {Shape{4, 8}, Shape{64, 1024}}) {
    const Tensor x = randn(shape, {.device = device});
    const auto check = [&](Bug bug) { return gradcheck([&](const Tensor& t) { return planted(t, bug); }, x); };
    CHECK(check(Bug::none));
    for (const Bug bug : {Bug::dropped_mean, Bug::one_percent, Bug::all_zero, Bug::not_a_number}) {
      CHECK(check(bug).worst > 10);
    }
    const GradcheckReport report = check(Bug::one_element);
    CHECK_FALSE(report);
    CHECK_MESSAGE(report.message.starts_with("input 0, element [2, 5]"), report);
    CHECK_FALSE(gradcheck([](const Tensor& t) { return t.detach() * 2; }, x));
  }
}

DEVICE_TEST("gradcheck: a layer's parameters are checked, and the layer is left as it was") {
  BadScale layer;
  layer.to(device);
  layer.scale.set_grad(full(8, 3, {.device = device}));
  const void* buffer = layer.scale.data_ptr();
  const Tensor x = randn({2, 8}, {.device = device});
  const Tensor copy = x.clone();
  const Tensor state = rng_state(device);
  const GradcheckReport report = gradcheck(layer, x);
  CHECK_FALSE(report);
  CHECK(report.message.starts_with("parameter scale"));
  CHECK_ERROR(gradcheck(layer, x.slice(1, 0, 3)), "multiply");

  // Captured leaves are constants, and each call draws the same random numbers.
  CHECK(gradcheck([&](const Tensor& t) { return t * layer.scale * rand(8, t.options()); }, x));
  CHECK(layer.scale.data_ptr() == buffer);
  CHECK(layer.scale.dtype() == DType::f32);
  CHECK(values(layer.scale.grad()) == Values(8, 3));
  CHECK(identical(x, copy));
  CHECK_FALSE(x.requires_grad());
  // The generator has moved as far as one call moves it.
  const Tensor after = rng_state(device);
  set_rng_state(device, state);
  (void)rand(8, {DType::f64, device});
  CHECK(identical(rng_state(device), after));
  CHECK_ERROR(gradcheck([](const Tensor& t) { return t; }, x.to(DType::i32)), "no floating-point input");
}

#define CHECK_FAILS_WITH(report, text)                                               \
  do {                                                                               \
    const GradcheckReport found = (report);                                          \
    CHECK_MESSAGE((!found && found.message.find(text) != std::string::npos), found); \
  } while (false)

DEVICE_TEST("gradcheck: parameters and buffers that start at 1 or at 0 hide nothing") {
  const Tensor x = randn({4, 8}, {.device = device});
  Custom lacks_weight(
      device, [](Custom& c, const Tensor& t) { return with_gradient_of(t * c.weight, t + t.detach() * c.weight); });
  Custom lacks_bias(
      device, [](Custom& c, const Tensor& t) { return with_gradient_of(t * (1 + c.bias), t + t.detach() * c.bias); });
  Custom lacks_buffer(device, [](Custom& c, const Tensor& t) { return with_gradient_of(t * (1 + c.average), t); });
  for (Custom* layer : {&lacks_weight, &lacks_bias, &lacks_buffer}) {
    CHECK_FAILS_WITH(gradcheck(*layer, x), "with perturbed parameters, input 0");
    CHECK(gradcheck(*layer, x, {.perturbation = 0}));
    CHECK(values(cat({layer->weight - 1, layer->bias, layer->average}, 0)) == Values(24, 0));
  }
  Custom probability(device, [](Custom& c, const Tensor& t) { return t * log(c.weight) * log(1 - c.weight); });
  for (const double p : {0.999, 1e-4}) {
    probability.weight.fill(p);
    CHECK(gradcheck(probability, x));
  }
  CHECK_ERROR(gradcheck(probability, x, {.perturbation = 1}), "got perturbation 1");
}

DEVICE_TEST("gradcheck: a layer fails if its result depends on a leaf that visit does not list") {
  const Tensor x = randn({4, 8}, {.device = device});
  Tensor gain = ones({1, 8}, x.options()).set_requires_grad();
  Custom uses(device, [&](Custom& c, const Tensor& t) { return t * c.weight * gain; });
  CHECK_FAILS_WITH(gradcheck(uses, x), "a leaf, f32 [1, 8], that visit does not list");
  CHECK_FALSE(gain.grad().defined());
  Custom ignores(device, [&](Custom& /*c*/, const Tensor& t) { return (void)(t * gain), t * gain.detach(); });
  CHECK(gradcheck(ignores, x));
  gain.set_requires_grad(false);
  CHECK(gradcheck(uses, x));

  nn::Sequential child(nn::Linear(8, 8), nn::LayerNorm(8));
  child.to(device);
  Custom parent(device, [&](Custom& /*c*/, const Tensor& t) { return ops::checkpoint(child, t); });
  CHECK_FAILS_WITH(gradcheck(parent, x), "that visit does not list");
}

DEVICE_TEST("gradcheck: it names a buffer that changes the result between calls, and puts it back") {
  const Tensor x = randn({4, 8}, {.device = device});
  for (const bool in_place : {true, false}) {
    Custom centre(device, [&](Custom& c, const Tensor& t) {
      const Tensor next = c.average * 0.9 + mean(t.detach(), 0) * 0.1;
      if (c.training()) in_place ? c.average.copy_from(next) : void(c.average = next);
      return t - c.average;
    });
    CHECK_FAILS_WITH(gradcheck(centre, x), "the buffer \"average\"");
    CHECK(identical(centre.average, zeros(8)));
    centre.train(false);
    CHECK(gradcheck(centre, x));
  }
  int calls = 0;
  CHECK_FAILS_WITH(gradcheck([&](const Tensor& t) { return t * ++calls; }, x), "changes between calls");
  // These buffers change too, but the result does not read them.
  nn::BatchNorm norm(8);
  const auto skewed = [&](const Tensors& t) { return norm(with_gradient_times(t[0], 2)); };
  CHECK(gradcheck(norm, {x}, skewed).message.starts_with("input 0"));
}

DEVICE_TEST("gradcheck: it names a narrowing to f32 as the cause") {
  const auto sine_in_f32 = [](const Tensor& t) {
    const Tensor y = sin(t.detach().to(DType::f32)).to(t.dtype());
    return record("sine", y, {t}, [t = save(t)](const Tensor& dy) { return Tensors{dy * cos(t.get())}; });
  };
  // Short steps move only the f64 part of these results, and so give a wrong slope that looks certain.
  Custom statistic(
      device, [](Custom& c, const Tensor& t) { return t * c.weight / sqrt(mean(pow(t.to(DType::f32), 2), 1, true)); });
  Custom branch(device, [&](Custom& /*c*/, const Tensor& t) { return t + sine_in_f32(t) * 0.1; });
  Custom loss(device, [](Custom& /*c*/, const Tensor& t) { return mean(pow(t.to(DType::f32), 2)).to(t.dtype()); });
  const Tensor x = randn({4, 8}, {.device = device});
  CHECK_FAILS_WITH(gradcheck(statistic, x), "narrows to f32");
  CHECK_FAILS_WITH(gradcheck(branch, x), "narrows to f32");
  CHECK_FAILS_WITH(gradcheck(loss, randn({512, 8}, x.options())), "narrows to f32");
  CHECK_ERROR(gradcheck([](const Tensor& t) { return t.to(DType::f32); }, x), "the result is f32 for f64 input");
}

DEVICE_TEST("gradcheck: it steps off a kink that the input meets by chance") {
  const Tensor x = tensor({{0.5, 0.5, -1, 2}}, {.device = device});
  check_tells_apart(
      "a tie", [](const Tensor& t) { return max_pool1d(t, 2); }, x);
  check_tells_apart(
      "a sum of zero", [](const Tensor& t) { return relu(t + 1); }, x);
}

DEVICE_TEST("gradcheck: another thread's random numbers neither disturb it nor repeat") {
  std::set<double> drawn;
  std::size_t calls = 0;
  const auto noisy = [&](const Tensor& t) {
    ++calls;
    std::thread([&] { drawn.insert(rand({}, t.options()).item<double>()); }).join();
    return dropout(t, 0.5);
  };
  CHECK(gradcheck(noisy, randn(6, {.device = device})));
  CHECK(drawn.size() == calls);
}

DEVICE_TEST("gradcheck: a backward that misuses dy is caught") {
  using Misuse = Tensor (*)(const Tensor&);
  const std::array<Misuse, 5> misuses = {
      [](const Tensor& dy) { return dy * 0 + 1; }, [](const Tensor& dy) { return abs(dy); },
      [](const Tensor& dy) { return dy * dy; }, [](const Tensor& dy) { return dy * dy * dy; },
      [](const Tensor& dy) { return relu(dy); }};
  for (const int size : {1, 8, 300}) {
    const Tensor x = randn(size, {.device = device});
    for (const Misuse misuse : misuses) {
      const auto misusing = [&](const Tensor& y) {
        return record("misusing", y.detach().clone(), {y}, [=](const Tensor& dy) { return Tensors{misuse(dy)}; });
      };
      CHECK(verdict_of([&](const Tensor& t) { return misusing(sum(t * t)); }, x) == "wrong");
      CHECK(verdict_of(misusing, x) == "wrong");
    }
  }
}

DEVICE_TEST("gradcheck: huge and infinite outputs neither hide an error nor make one") {
  for (const int size : {6, 600}) {
    const Tensor x = randn(size, {DType::f64, device});
    const Tensor kept = arange(size, {.device = device}) < size - 2;
    for (const double huge : {1e12, -1e30, std::numeric_limits<double>::lowest(), -kInf, kInf}) {
      INFO(huge);
      check_tells_apart(
          "masked", [&](const Tensor& t) { return where(kept, sin(t), huge); }, x);
    }
    check_tells_apart(
        "log_softmax", [&](const Tensor& t) { return log_softmax(where(kept, t, -kInf)); }, x);
    check_tells_apart(
        "infinite inputs", [](const Tensor& t) { return log_softmax(t); }, where(kept, x, -kInf));
    check_tells_apart(
        "offset", [](const Tensor& t) { return sin(t) + 1e6; }, x);
    check_tells_apart(
        "offset loss", [](const Tensor& t) { return sum(t * t) + 1e9; }, x);
    check_tells_apart(
        "many sizes", [](const Tensor& t) { return exp(t); }, x * 10);
    const auto beside_steep = [](const Tensor& t) {
      return cat({t.slice(0, 0, 2) * 1e12, with_gradient_times(t.slice(0, 2, t.numel()), 2)}, 0);
    };
    CHECK_FALSE(gradcheck(beside_steep, x));
  }
}

DEVICE_TEST("gradcheck: the step suits the function") {
  for (const Shape& shape : {Shape{2, 8}, Shape{32, 64}}) {
    const Tensor x = randn(shape, {DType::f64, device});
    const auto plain_norm = [](const Tensor& t) { return planted(t, Bug::none); };
    CHECK(gradcheck(nn::LayerNorm(shape[1]), x + 1e4));
    check_tells_apart("large mean", plain_norm, x + 1e4);
    check_tells_apart(
        "large mean inside", [&](const Tensor& t) { return plain_norm(t + 1e6); }, x);
    check_tells_apart(
        "large inputs", [](const Tensor& t) { return t - 1e12; }, x + 1e12);
    check_tells_apart(
        "sharp curve", [](const Tensor& t) { return sin(t * 2e4); }, x);
    check_tells_apart(
        "edge of the domain", [](const Tensor& t) { return log(t); }, abs(x) * 1e-5 + 5e-7);
    // Long steps see none of the ripple, and would agree with this gradient.
    CHECK(verdict_of([](const Tensor& t) { return t + sin(t.detach() * 1e5) * 1e-7; }, x) == "wrong");

    const auto guarded = [&](const Tensor& t) {
      if (max(abs(t - x)).item<double>() > 0.01) throw std::domain_error("too far");
      return sin(t) + 1e5;
    };
    check_tells_apart("throws at long steps", guarded, x);
  }
}

DEVICE_TEST("gradcheck: when it cannot tell, it says so and fails") {
  for (const int size : {6, 600}) {
    INFO(size);
    const Tensor x = randn(size, {DType::f64, device});
    for (const double offset : {1e14, 1e20, 1e300}) {
      INFO(offset);
      CHECK(verdict_of([&](const Tensor& t) { return sin(t) + t + offset; }, x) == "cannot tell");
      CHECK(verdict_of([&](const Tensor& t) { return sin(t) + offset; }, x) == "cannot tell");
      CHECK_FALSE(gradcheck([&](const Tensor& t) { return t.detach() + offset; }, x));
    }
    CHECK(verdict_of(relu, x * 0) == "cannot tell");
    CHECK(verdict_of(norma::log, x) == "cannot tell");
    CHECK(verdict_of(norma::log, relu(x)) == "cannot tell");
    CHECK(verdict_of(norma::sqrt, x * 0) == "cannot tell");
    CHECK(verdict_of([](const Tensor& t) { return t + kInf; }, x) == "cannot tell");
  }
}

// A GPU takes long for so many small calls, and the seeds test the check and not the device.
DEVICE_TEST("gradcheck: it can tell that the manual's layers are right, whatever the seed") {
  for (int seed = 0; seed < (device.is_cuda() ? 2 : 200); ++seed) {
    manual_seed(seed);
    const auto check = [&](auto layer, const Shape& shape) {
      INFO("seed ", seed, ", x of shape ", shape);
      CHECK(gradcheck(layer, randn(shape, {.device = device})));
    };
    using namespace nn;
    check(Sequential(Linear(16, 32), LayerNorm(32), GELU(), Linear(32, 8), RMSNorm(8), SiLU(), L2Norm()), {8, 16});
    check(Sequential(Conv2d(3, 8, 3), BatchNorm(8), ReLU(), MaxPool2d(2), Flatten(), Dropout(0.5)), {2, 3, 10, 10});
    check(Sequential(WeightNorm(ConvTranspose1d(8, 4, 3)), GroupNorm(2, 4), AvgPool1d(2), InstanceNorm(4)), {3, 8, 12});
    check(MultiheadAttention(8, 2, {.causal = true, .dropout = 0.1}), {2, 3, 8});
  }
}
