// Convolutions and pooling, against loops that read like their formulas.
#include <hwy/targets.h>

#include <random>

#include "core/backend/backend.hpp"
#include "core/backend/im2col.hpp"
#include "tests/support/test.hpp"

namespace {

int64_t windows(int64_t input, int64_t kernel, int64_t stride, int64_t padding, int64_t dilation) {
  return (input + 2 * padding - dilation * (kernel - 1) - 1) / stride + 1;
}

/// The element of x that each tap of each window reads, as [tap, window], or `outside` in the padding.
Tensor taps_of(const Tensor& x, Size2 kernel, const Conv2dOptions& o, double outside) {
  const int64_t height = x.size(2), width = x.size(3);
  const int64_t down = windows(height, kernel.height, o.stride.height, o.padding.height, o.dilation.height);
  const int64_t across = windows(width, kernel.width, o.stride.width, o.padding.width, o.dilation.width);
  std::vector<int64_t> places;
  for (int64_t tap = 0; tap < kernel.height * kernel.width; ++tap) {
    for (int64_t window = 0; window < down * across; ++window) {
      const int64_t row = window / across * o.stride.height + tap / kernel.width * o.dilation.height - o.padding.height;
      const int64_t column = window % across * o.stride.width + tap % kernel.width * o.dilation.width - o.padding.width;
      places.push_back(row >= 0 && row < height && column >= 0 && column < width ? row * width + column
                                                                                 : height * width);
    }
  }
  const Tensor planes = cat(
      {x.reshape({x.size(0), x.size(1), height * width}), full({x.size(0), x.size(1), 1}, outside, x.options())}, 2);
  return index_select(planes, 2, from_vector(places, {kernel.height * kernel.width, down, across}).to(x.device()));
}

Tensor plain_conv(const Tensor& x, const Tensor& weight, const Tensor& bias, const Conv2dOptions& o) {
  const Tensor taps = taps_of(x, {weight.size(2), weight.size(3)}, o, 0);
  const Tensor y = matmul(weight.reshape({o.groups, weight.size(0) / o.groups, -1}),
                          taps.reshape({x.size(0), o.groups, -1, taps.size(3) * taps.size(4)}));
  return y.reshape({x.size(0), -1, taps.size(3), taps.size(4)}) + bias.reshape({-1, 1, 1});
}

/// Seeded whole numbers from `least` to `most`.
struct Draws {
  explicit Draws(unsigned seed) : random(seed) {}
  int64_t operator()(int64_t least, int64_t most) { return least + int64_t(random() % (most - least + 1)); }
  std::mt19937 random;
};

struct Case {
  Shape x, weight;
  Conv2dOptions options;
};

Case random_case(Draws& from) {
  const Conv2dOptions o = {{from(1, 3), from(1, 3)}, {from(0, 3), from(0, 3)}, {from(1, 2), from(1, 3)}, from(1, 3)};
  const Shape weight = {o.groups * from(1, 3), from(1, 2), from(1, 3), from(1, 4)};
  const auto side = [&](int64_t kernel, int64_t dilation, int64_t padding) {
    return std::max<int64_t>((kernel - 1) * dilation + 1 - 2 * padding, 1) + from(0, 1) * from(0, 20);
  };
  return {{from(1, 3), o.groups * weight[1], side(weight[2], o.dilation.height, o.padding.height),
           side(weight[3], o.dilation.width, o.padding.width)},
          weight,
          o};
}

void check_conv(const Case& c, const TensorOptions& options, double tolerance) {
  INFO(c.x, " ", c.weight, " ", options.dtype);
  Tensors inputs = {randn(c.x), randn(c.weight) / std::sqrt(c.weight.with(0, 1).numel()), randn(c.weight[0])};
  for (Tensor& input : inputs) input = input.to(options.dtype);
  const Tensors got =
      with_gradients([&](const Tensors& t) { return conv2d(t[0], t[1], t[2], c.options); }, inputs, options);
  const Tensors expected =
      with_gradients([&](const Tensors& t) { return plain_conv(t[0], t[1], t[2], c.options); }, inputs, {DType::f64});
  for (std::size_t i = 0; i < got.size(); ++i) {
    CHECK(got[i].dtype() == options.dtype);
    CHECK(distance(got[i], expected[i]) < tolerance);
  }
}

}  // namespace

DEVICE_TEST("windows: conv2d and its gradients follow the formula, in every dtype and instruction set") {
  Draws from(1);
  for (int64_t targets = hwy::SupportedTargets(); targets != 0; targets &= device.is_cuda() ? 0 : targets - 1) {
    hwy::SetSupportedTargetsForTest(targets);
    for (int i = 0; i < 24; ++i)
      check_conv(random_case(from), {kFloats[i % 4], device}, std::array{1e-12, 1e-5, 1e-3, 8e-3}[i % 4]);
  }
  hwy::SetSupportedTargetsForTest(0);
}

DEVICE_TEST("windows: a convolution in pieces of samples, of rows, of one row and of groups") {
  check_conv({{7, 8, 40, 40}, {4, 4, 3, 3}, {.padding = 1, .groups = 2}}, {DType::f64, device}, 1e-11);
  check_conv({{2, 6, 150, 61}, {2, 6, 3, 3}, {.stride = {1, 1}, .padding = 2, .dilation = 2}}, {DType::f64, device},
             1e-11);
  check_conv({{1, 4, 2, 40001}, {3, 4, 2, 5}, {.stride = {1, 2}, .padding = {0, 3}}}, {DType::f64, device}, 1e-11);
  check_conv({{2, 22, 1, 750}, {264, 2, 1, 700}, {.padding = {0, 2}, .groups = 11}}, {DType::f64, device}, 1e-11);
}

GPU_TEST("windows: a convolution in a GPU's larger pieces gives what the CPU gives") {
  for (const auto& [x, weight] : {std::pair<Shape, Shape>{{5, 1, 100, 100}, {2, 1, 25, 25}},
                                  {{1, 1, 200, 200}, {2, 1, 25, 25}},
                                  {{1, 1, 1, 40000}, {2, 1, 1, 625}}}) {
    const Tensors inputs = {randn(x), randn(weight) / 25};
    const auto call = [](const Tensors& t) { return conv2d(t[0], t[1], {}, {.padding = {0, 3}}); };
    const Tensors got = with_gradients(call, inputs, {DType::f64, Device::cuda()});
    const Tensors expected = with_gradients(call, inputs, {DType::f64});
    CHECK(got[0].numel() / 2 * 625 * 8 > 128 << 20);  // the bytes of the columns
    for (std::size_t i = 0; i < got.size(); ++i) CHECK(distance(got[i], expected[i]) < 1e-11);
  }
}

CPU_TEST("windows: a convolution's scratch is a small part of its columns") {
  const Tensor x = zeros({1, 16, 200000}), weight = zeros({1, 16, 32});
  reset_peak_memory({});
  const int64_t before = memory_stats({}).in_use;
  CHECK(conv1d(x, weight).shape() == Shape(1, 1, 199969));
  CHECK(memory_stats({}).peak - before < 8 << 20);  // the columns are 400 MB
}

DEVICE_TEST("windows: pooling follows the formula") {
  Draws from(2);
  for (int i = 0; i < 40; ++i) {
    const Size2 kernel(from(1, 4), from(1, 4)), stride(from(1, 3), from(1, 3));
    const Size2 padding(from(0, kernel.height / 2), from(0, kernel.width / 2));
    const Shape shape = {2, 3, kernel.height + from(0, 9), kernel.width + from(0, 20)};
    // Distinct values, also in bf16, within each plane's windows.
    const Tensor x =
        (arange(shape.numel()) * 37 - (arange(shape.numel()) * 37 / 251).to(DType::i32) * 251 - 200).reshape(shape) /
        64;
    const TensorOptions options = {kFloats[i % 4], device};
    const auto compare = [&](const auto& op, const auto& formula) {
      const Tensors got = with_gradients(
          [&](const Tensors& t) {
            return op(t[0], kernel, {stride, padding});
          },
          {x}, options);
      const Tensors expected = with_gradients([&](const Tensors& t) { return formula(t[0]); }, {x}, {DType::f64});
      for (const int k : {0, 1}) CHECK(distance(got[k], expected[k]) < std::array{1e-12, 1e-6, 1e-3, 8e-3}[i % 4]);
    };
    compare(max_pool2d, [&](const Tensor& t) { return max(taps_of(t, kernel, {stride, padding}, -kInf), 2); });
    compare(avg_pool2d, [&](const Tensor& t) { return mean(taps_of(t, kernel, {stride, padding}, 0), 2); });
  }
}

DEVICE_TEST("windows: max pooling of ties, NaN and infinity") {
  const Tensor x = tensor({{-kInf, 2, 2, 1, kNan, -kInf, -kInf}});
  const Tensors got =
      with_gradients([](const Tensors& t) { return max_pool1d(t[0], 2, {.padding = 1}); }, {x}, {.device = device});
  CHECK(identical(got[0], tensor({{-kInf, 2, kNan, -kInf}})));
  CHECK(values(ne(got[1], 0)) == Values{1, 1, 0, 0, 1, 1, 0});
}

CPU_TEST("windows: a GPU's workers give the bits of one CPU thread, in any order") {
  using namespace backend;
  Draws from(3);
  for (int i = 0; i < 40; ++i) {
    const auto op = i % 2 == 0 ? WindowOp::im2col : WindowOp::col2im;
    const auto axis = [&] {
      WindowAxis a{from(9, 14), from(1, 4), from(1, 3), 0, from(1, 2)};
      a.padding = from(0, 4);
      const int64_t all = windows(a.input, a.kernel, a.stride, a.padding, a.dilation);
      a.first = from(0, all - 1);
      a.count = from(1, all - a.first);
      return a;
    };
    const Windows shape{op, 2, 3, axis(), axis()};
    const int64_t count = shape.planes() * shape.positions();
    const Tensors start = {randn(shape.planes() * shape.y.input * shape.x.input), randn(count * shape.taps())};
    const auto after = [&](const std::function<void(const Windows&)>& run) {
      Tensors t = {start[0].clone(), start[1].clone()};
      run({op, 2, 3, shape.y, shape.x, {t[0].data_ptr()}, {t[1].data_ptr()}});
      return t;
    };
    const Tensors whole = after([](const Windows& job) {
      for (int64_t plane = 0; plane < job.planes(); ++plane) WindowPlane<float>(job, plane).run();
    });
    CHECK(identical(whole, after([&](const Windows& job) {
                      for (const int64_t worker : randperm(count).to_vector<int64_t>())
                        i / 2 % 2 == 0 ? window_op_as_worker<float>(job, worker)
                                       : window_op_as_worker<float>(job, int(worker));
                    })));
  }
}

GPU_TEST("windows: pooling by a GPU's packs agrees with pooling by a CPU's tiles") {
  using namespace backend;
  Draws from(4);
  for (int i = 0; i < 60; ++i) {
    const auto axis = [&](int64_t most) {
      WindowAxis a{from(most / 2, most), from(1, 4), from(1, 3), 0, 1};
      a.padding = from(0, a.kernel / 2);
      a.count = a.all_windows();
      return a;
    };
    // The first cases have several tiles of rows, and the next ones several tiles in a row.
    Windows job{WindowOp(int(WindowOp::max) + i % 5), 2, from(1, 2) * 4 * from(1, 3) - from(0, 1),
                axis(i < 10 ? 100 : 9), axis(i < 10 ? 100 : (i < 20 ? 1600 : 9))};
    job.channels_last = i % 2 == 1;
    const int64_t count = job.planes() * job.positions();
    const Tensors start = {randn(job.planes() * job.y.input * job.x.input), randn(count),
                           (rand(count) * double(job.taps())).to(DType::i32)};
    const auto pooled_on = [&](Device device) {
      Tensors t;
      for (const Tensor& tensor : start) t.push_back(tensor.to(device).clone());
      job.image = {t[0].data_ptr()};
      job.windows = {t[1].data_ptr()};
      job.chosen = static_cast<std::int32_t*>(t[2].data_ptr());
      backend_of(device).window_op(job);
      return t;
    };
    const Tensors by_tiles = pooled_on(Device::cpu()), by_packs = pooled_on(Device::cuda());
    for (const int k : {0, 1, 2}) CHECK(distance(by_tiles[k], by_packs[k]) < 1e-6);
    CHECK_FALSE(identical(by_tiles, start));
  }
}

DEVICE_TEST("windows: the layers pass gradcheck, with and without a batch axis") {
  const auto x = [&](const Shape& shape) { return randn(shape, {.device = device}); };
  const auto passes = [&](auto layer, const Shape& shape) {
    layer.to(device);
    return gradcheck(layer, x(shape));
  };
  CHECK(passes(nn::Conv1d(4, 6, 3, {.stride = 2, .padding = 2, .dilation = 2, .groups = 2}), {2, 4, 9}));
  CHECK(passes(nn::Conv1d(2, 3, 1, {.bias = false}), {2, 5}));
  CHECK(passes(nn::Conv2d(3, 3, {2, 3}, {.padding = {0, 1}, .groups = 3}), {3, 4, 5}));
  CHECK(passes(nn::WeightNorm(nn::Conv2d(2, 3, 3, {.stride = 2})), {2, 2, 5, 6}));
  CHECK(passes(nn::WeightNorm(nn::Conv1d(2, 4, 3), {.dim = 2}), {2, 2, 5}));
  CHECK(passes(nn::MaxPool1d(3, {.stride = 2, .padding = 1}), {2, 3, 8}));
  CHECK(passes(nn::MaxPool2d(2), {2, 5, 4}));
  CHECK(passes(nn::AvgPool1d(2), {3, 7}));
  CHECK(passes(nn::Sequential(nn::AvgPool2d({3, 2}, {.stride = 1, .padding = 1}), nn::Flatten()), {2, 2, 4, 3}));
  CHECK(gradcheck([&](const Tensors& t) { return conv1d(t[0].transpose(1, 2), t[1]); }, {x({2, 7, 3}), x({2, 3, 2})}));
}

DEVICE_TEST("windows: Autocast, frozen inputs and empty tensors") {
  nn::Conv2d conv(3, 4, 3);
  conv.to(device);
  const Tensor x = randn({2, 3, 6, 6}, {.device = device});
  const Tensor exact = conv(x);
  {
    Tape tape;
    const Autocast autocast(DType::bf16);
    const Tensor y = conv(x);
    CHECK(y.dtype() == DType::bf16);
    CHECK(distance(y, exact) < 2e-2);
    tape.backward(sum(y));
  }
  CHECK(conv.weight.grad().dtype() == DType::f32);
  CHECK(values(conv.bias.grad()) == Values(4, 32));

  const Tensors none = with_gradients([](const Tensors& t) { return max_pool2d(conv2d(t[0], t[1]), 2); },
                                      {zeros({0, 3, 6, 6}), conv.weight}, {.device = device});
  CHECK(none[0].shape() == Shape(0, 4, 2, 2));
  CHECK(max(abs(none[2])).item<double>() == 0);
  CHECK(values(conv1d(zeros({1, 0, 2}, x.options()), zeros({1, 0, 1}, x.options()), ones(1, x.options()))) ==
        Values{1, 1});
}

CPU_TEST("windows: misuse gets a message") {
  const Tensor x = zeros({1, 4, 5, 5});
  CHECK_ERROR(conv2d(x, zeros({2, 3, 3, 3})), "conv2d: x has shape [1, 4, 5, 5] and weight [2, 3, 3, 3]");
  CHECK_ERROR(conv2d(x, zeros({2, 4, 3})), "needs [out, in / groups, kernel height");
  CHECK_ERROR(conv1d(x, zeros({2, 4, 3})), "needs [batch, channels, length]");
  CHECK_ERROR(conv2d(x, zeros({2, 4, 3, 3}), {}, {.dilation = 3}), "needs a size of 7 or more where it has 5");
  CHECK_ERROR(conv2d(x, zeros({2, 4, 3, 3}), {}, {.stride = {1, 0}}), "stride is 0");
  CHECK_ERROR(conv2d(x, zeros({2, 4, 3, 3}), {}, {.padding = INT64_MAX}), "padding is");
  CHECK_ERROR(conv2d(x, zeros({3, 2, 3, 3}), {}, {.groups = 2}), "groups is 2");
  CHECK_ERROR(conv2d(x, zeros({2, 4, 3, 3}), zeros(3)), "bias has shape [3]");
  CHECK_ERROR(conv2d(x.to(DType::u8), zeros({2, 4, 3, 3})), "u8");
  CHECK_ERROR(max_pool2d(x, 2, {.padding = 2}), "at most half");
  CHECK_ERROR(avg_pool2d(x, 6), "avg_pool2d: x has shape");
  CHECK_ERROR(nn::Conv2d(3, 4, 3, {.groups = 2}), "Conv2d: got 3 inputs");
  CHECK_ERROR(nn::Conv1d(3, 4, 0), "Conv1d: the kernel's size is 0");
}
