// One table of the everyday operations drives the comparison with PyTorch, gradcheck, and the replay in a Graph.
// tests/files/write_everyday_ops.py has the same cases.
#include <cstdlib>

#include "tests/support/test.hpp"

namespace {

using namespace norma::ops;
using In = const Tensor&;

Tensor scattered_indices(In x, int axis, const Shape& shape) {
  const Tensor count = arange(shape.numel(), {DType::i64, x.device()});
  const auto length = static_cast<double>(std::max<int64_t>(x.size(axis), 1));
  const Tensor third = ((count * count).to(DType::f64) / 3).to(DType::i64);
  return (third - (third.to(DType::f64) / length).to(DType::i64) * length).reshape(shape);
}

/// The first of `all`: `each` of them for each axis after the channels.
std::vector<int64_t> for_spatial_axes(In x, std::vector<int64_t> all, std::size_t each = 1) {
  all.resize(each * (x.rank() - 2));
  return all;
}

constexpr auto kLinear = InterpolateMode::linear, kCubic = InterpolateMode::cubic;

// clang-format off
const std::map<std::string, Tensor (*)(In, In)> kEveryday = {
    {"clamp", [](In a, In) { return clamp(a, 0, 1); }},
    {"clamp low", [](In a, In) { return clamp(a, 0.5); }},
    {"clamp high", [](In a, In) { return clamp(a, {}, 1); }},
    {"clamp crossed", [](In a, In) { return clamp(a, 2, 1); }},
    {"clamp equal", [](In a, In) { return clamp(a, 1, 1); }},
    {"minimum", minimum},
    {"maximum", maximum},
    {"maximum broadcast", [](In a, In b) { return maximum(a.slice(-1, 0, 1), select(b, 0, 0)); }},
    {"logical_and", logical_and},
    {"logical_or", logical_or},
    {"logical_not", [](In a, In) { return logical_not(a); }},
    {"masked_fill", [](In a, In b) { return masked_fill(a, select(b, 0, 0) > 0, 2.5); }},
    {"leaky_relu", [](In a, In) { return leaky_relu(a, 0.2); }},
    {"softplus", [](In a, In) { return softplus(a); }},
    {"binary_cross_entropy", [](In a, In b) { return binary_cross_entropy_with_logits(a, (b > 0).to(b.dtype()) * 0.75); }},
    {"l1_loss", l1_loss},
    {"min", [](In a, In) { return min(a); }},
    {"min axes", [](In a, In) { return min(a, {0, -2}, true); }},
    {"min last", [](In a, In) { return min(a, -1); }},
    {"var", [](In a, In) { return var(a); }},
    {"var axes", [](In a, In) { return var(a, {0, -1}, 0, true); }},
    {"var last", [](In a, In) { return var(a, -1); }},
    {"var overcorrected", [](In a, In) { return var(a.detach(), 0, 9); }},
    {"vector_norm", [](In a, In) { return vector_norm(a); }},
    {"vector_norm axes", [](In a, In) { return vector_norm(a, {0, -1}, true); }},
    {"vector_norm of zeros", [](In a, In b) { return vector_norm(a * (b.slice(-1, 0, 1) > 0), -1); }},
    {"one_hot", [](In a, In) { return one_hot(scattered_indices(a, -1, a.shape()), 7); }},
    {"where number", [](In a, In b) { return where(b > 0, 2.5, a); }},
    {"logsumexp", [](In a, In) { return logsumexp(a, -1); }},
    {"logsumexp axes", [](In a, In) { return logsumexp(a, {0, -2}, true); }},
    {"cumsum", [](In a, In) { return cumsum(a, -1); }},
    {"cumsum inner", [](In a, In) { return cumsum(a, 1); }},
    {"sort", [](In a, In) { return sort(a).values; }},
    {"sort indices", [](In a, In) { return sort(a, -2).indices; }},
    {"sort descending indices", [](In a, In) { return sort(a, -1, true).indices; }},
    {"topk", [](In a, In) { return topk(a, 2).values; }},
    {"topk smallest", [](In a, In) { return topk(a, 1, 1, false).values; }},
    {"unsqueeze", [](In a, In) { return unsqueeze(a, -1); }},
    {"squeeze", [](In a, In) { return squeeze(a.slice(1, 0, 1)); }},
    {"squeeze axes", [](In a, In) { return squeeze(a.slice(1, 0, 1), {1, -1}); }},
    {"select", [](In a, In) { return select(a, -2, -1); }},
    {"split", [](In a, In) { return split(a, 3, -1).back(); }},
    {"split sizes", [](In a, In) {
       const Tensors parts = split(a, {1, 0, a.size(1) - 1}, 1);
       return cat({parts.rbegin(), parts.rend()}, 1);
     }},
    {"stack", [](In a, In b) { return stack({a, b}, -1); }},
    {"slice_scatter", [](In a, In b) { return slice_scatter(a, b.slice(-1, 1, b.size(-1), 2), -1, 1, {}, 2); }},
    {"gather", [](In a, In) { return gather(a, 1, scattered_indices(a, 1, a.shape().with(1, 3))); }},
    {"gather part", [](In a, In) {
       const Shape shape = a.rank() > 1 ? a.shape().with(0, 1).with(-1, 2) : Shape(1, 2);
       return gather(a, -1, scattered_indices(a, -1, shape));
     }},
    {"scatter_add", [](In a, In b) { return scatter_add(a, -1, scattered_indices(a, -1, a.shape()), b); }},
    {"scatter_add part", [](In a, In b) { return scatter_add(a, 1, scattered_indices(a, 1, a.shape().with(-1, 1)), b); }},
    {"flip", [](In a, In) { return flip(a, -1); }},
    {"flip axes", [](In a, In) { return flip(a, {1, 0}); }},
    {"tril", [](In a, In) { return tril(a); }},
    {"tril below", [](In a, In) { return tril(a, -1); }},
    {"pad", [](In a, In) { return pad(a, {1, 0, 0, 1}, PadMode::constant, 1); }},
    {"pad crop", [](In a, In) { return pad(a, {-1, 1, 1, -2}); }},
    {"pad reflect", [](In a, In) {
       return pad(a, a.rank() < 3 ? std::vector<int64_t>{2, 1} : for_spatial_axes(a, {2, 1, 1, -1, 1, -1}, 2), PadMode::reflect);
     }},
    {"nearest", [](In a, In) { return interpolate(a, {.scale_factor = 1.7}); }},
    {"nearest size", [](In a, In) { return interpolate(a, {.size = {2}}); }},
    {"linear", [](In a, In) { return interpolate(a, {.scale_factor = 1.7, .mode = kLinear}); }},
    {"linear size", [](In a, In) { return interpolate(a, {.size = for_spatial_axes(a, {2, 7, 1}), .mode = kLinear}); }},
    {"linear corners", [](In a, In) {
       return interpolate(a, {.size = for_spatial_axes(a, {7, 1, 2}), .mode = kLinear, .align_corners = true});
     }},
    {"cubic", [](In a, In) { return interpolate(a, {.scale_factor = 1.7, .mode = kCubic}); }},
    {"cubic size", [](In a, In) { return interpolate(a, {.size = {2, 7}, .mode = kCubic}); }},
    {"cubic corners", [](In a, In) { return interpolate(a, {.size = {7, 1}, .mode = kCubic, .align_corners = true}); }},
    {"rotary", [](In a, In b) {
       const Tensors tables = split(select(b, 0, 0), b.size(-1) / 2, -1);
       return rotary(a, tables.front(), tables.back());
     }},
    {"linspace", [](In a, In) { return linspace(0.5, 9.25, a.numel(), a.options()); }},
    {"zeros_like", [](In a, In) { return zeros_like(a); }},
};
// clang-format on

/// The same values contiguous, with gaps and in the opposite order of axes, and channels-last.
Tensor in_layout_number(int layout, In x) {
  if (layout == 0 || x.rank() == 0) return x.clone();
  if (layout == 2) return x.clone().channels_last();
  const Tensor swapped = x.transpose(0, -1);
  Tensor view = zeros(swapped.shape().with(-1, 2 * swapped.size(-1) + 1), x.options());
  view = view.slice(-1, 1, view.size(-1), 2).transpose(0, -1);
  view.copy_from(x);
  return view;
}

/// The result, and then the gradient of each input that gets one.
Tensors everyday_outcome(Tensor (*call)(In, In), Tensor a, Tensor b) {
  for (Tensor* input : {&a, &b}) {
    *input = input->detach().set_requires_grad(is_floating(input->dtype()));
    input->zero_grad();  // so that a Graph does not count on the gradient that it found
  }
  Tape tape;
  Tensors results = {call(a, b)};
  const Tensor y = results[0];
  if (y.requires_grad()) {
    const Tensor count = arange(y.numel(), {DType::f64, y.device()}) * 3;
    tape.backward(y, (count - (count / 7).to(DType::i64) * 7 - 2.5).reshape(y.shape()).to(y.dtype()));
  }
  for (const Tensor& input : {a, b}) {
    if (input.grad().defined()) results.push_back(input.grad());
  }
  return results;
}

/// Compares with a vector of the fixture. Each tensor may be off by a few roundings of its largest finite value.
void compare_with_pytorch(std::string_view name, const Tensors& results, const Values& stored, DType input_dtype) {
  const auto dtype = static_cast<DType>(stored[0]);
  CHECK(results[0].dtype() == (dtype == DType::f64 ? input_dtype : dtype));
  auto next = stored.begin() + 2 + static_cast<int>(stored[1]);
  REQUIRE(results[0].shape() == Shape(std::vector<int64_t>(stored.begin() + 2, next)));
  for (std::size_t part = 0; part < results.size(); ++part) {
    REQUIRE(results[part].numel() <= stored.end() - next);
    const Values got = values(results[part]), expected(next, next + results[part].numel());
    next += results[part].numel();
    double largest = 0;
    for (const double value : expected) largest = std::isfinite(value) ? std::max(largest, std::abs(value)) : largest;
    const std::array roundings = {1e-14, 2e-6, 0x1p-10, 0x1p-7, 0.0, 0.0, 0.0, 0.0};
    const double tolerance = roundings[static_cast<int>(results[part].dtype())] * (1 + largest);
    const auto agrees = [&](double own, double theirs) {
      // The gradient of a NaN result differs. min gives it to the NaN elements, as torch.min does and amin does not,
      // and var gives NaN where PyTorch has an infinity.
      if (part > 0 && !std::isfinite(theirs) && (name == "min" || name.starts_with("min "))) return true;
      if (part > 0 && !std::isfinite(theirs) && name.starts_with("var")) return !std::isfinite(own);
      return own == theirs || std::abs(own - theirs) <= tolerance || (std::isnan(own) && std::isnan(theirs));
    };
    std::size_t i = 0;
    while (i < got.size() && agrees(got[i], expected[i])) ++i;
    CHECK_MESSAGE(i == got.size(), "part ", part, " has ", got[i], " at ", i, ", and PyTorch ", expected[i]);
  }
  CHECK((next == stored.end()));
}

}  // namespace

DEVICE_TEST("everyday: results and gradients are PyTorch's, in each dtype and layout") {
  const char* folder = std::getenv("NORMA_PARITY_DIR");
  const StateDict file = load_safetensors(
      std::filesystem::path(folder != nullptr ? folder : NORMA_SOURCE_DIR "/tests/files") / "everyday_ops.safetensors");
  std::map<std::string, int> compared;
  for (const auto& entry : file) {
    const std::string inputs = entry.first.substr(0, entry.first.find('/') + 1);
    const std::string name = entry.first.substr(inputs.size());
    if (name == "a" || name == "b") continue;
    ++compared[name];
    const Tensor a = file.at(inputs + "a").to(device), b = file.at(inputs + "b").to(device);
    for (const DType dtype :
         is_floating(a.dtype()) ? std::vector(kFloats.begin(), kFloats.end()) : std::vector{a.dtype()}) {
      for (int layout = 0; layout < 3; ++layout) {
        INFO(entry.first, " ", dtype, " ", a.shape(), " in layout ", layout);
        const auto prepared = [&](In x) { return in_layout_number(layout, x.to(dtype)); };
        CHECK_NOTHROW(compare_with_pytorch(name, everyday_outcome(kEveryday.at(name), prepared(a), prepared(b)),
                                           values(entry.second), dtype));
      }
    }
  }
  CHECK(compared.size() == kEveryday.size());
}

DEVICE_TEST("everyday: gradcheck, to the second order") {
  const Tensors inputs = {randn({2, 2, 3, 4}, {DType::f64, device}), randn({2, 2, 3, 4}, {DType::f64, device})};
  for (const auto& entry : kEveryday) {
    INFO(entry.first);
    const Tensors outcome = everyday_outcome(entry.second, inputs[0], inputs[1]);
    if (outcome.size() == 1) continue;  // it has no gradient
    // The sine gives a linear operation a second derivative, which passes through its backward function.
    CHECK(gradcheck([&](const Tensors& x) { return sin(entry.second(x[0], x[1])); }, inputs, {.order = 2}));
  }
}

DEVICE_TEST("everyday: a Graph replays each operation and its gradient on new values") {
  Tensor a = zeros({2, 2, 3, 4}, {.device = device}), b = zeros_like(a);
  for (const auto& entry : kEveryday) {
    INFO(entry.first);
    Tensors replayed = everyday_outcome(entry.second, a, b);
    for (Tensor& result : replayed) result = empty(result.shape(), result.options());
    Graph graph([&] {
      const Tensors results = everyday_outcome(entry.second, a, b);
      for (std::size_t i = 0; i < results.size(); ++i) replayed[i].copy_from(results[i]);
    });
    for (int call = 0; call < 3; ++call) {
      a.copy_from(randn_like(a));
      b.copy_from(randn_like(b));
      graph();
    }
    CHECK(identical(replayed, everyday_outcome(entry.second, a, b)));
  }
}
