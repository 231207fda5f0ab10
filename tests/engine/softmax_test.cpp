// Softmax, log_softmax and cross_entropy against plain loops in f64, at the widths where their launches change.
#include <algorithm>

#include "tests/support/guards.hpp"

namespace {

/// x on the device, `offset` elements after an aligned address.
Tensor placed(const Tensor& x, Device device, int64_t offset) {
  Tensor room = zeros(x.numel() + offset, {x.dtype(), device}).slice(0, offset, offset + x.numel()).reshape(x.shape());
  room.copy_from(x);
  return room;
}

/// The error of one rounding, and of the arithmetic before it.
double tolerance_of(DType dtype) {
  if (size_of(dtype) == 2) return (dtype == DType::f16 ? 0x1p-11 : 0x1p-8) + 1e-5;
  return dtype == DType::f32 ? 4e-6 : 1e-12;
}

/// Values, and for each the size of the terms that it is the sum of.
struct Expected {
  Values values, sizes;

  void add(double value, double size) { values.push_back(value), sizes.push_back(size); }

  /// The largest error as a share of the tolerance. Rounding is relative to a value, and arithmetic to its terms.
  double worst(const Tensor& tensor) const {
    const Values actual = checks::values(tensor);
    const DType dtype = tensor.dtype();
    const double arithmetic = tolerance_of(dtype == DType::f64 ? dtype : DType::f32), rounding = tolerance_of(dtype);
    const double least = dtype == DType::f16 ? 0x1p-24 : 1e-37;
    double most = actual.size() == values.size() ? 0 : kInf;
    for (std::size_t i = 0; i < actual.size() && i < values.size(); ++i) {
      if (actual[i] == values[i] || (std::isnan(actual[i]) && std::isnan(values[i]))) continue;
      const double error =
          std::abs(actual[i] - values[i]) / (rounding * std::abs(values[i]) + arithmetic * sizes[i] + least);
      if (std::isnan(error)) return kInf;
      most = std::max(most, error);
    }
    return most;
  }
};

struct Reference {
  Expected softmax, softmax_grad, log_softmax, log_softmax_grad, loss, loss_grad;

  Reference(const Values& xs, const Values& dys, const Values& labels, double smoothing, double loss_dy) {
    const int64_t width = std::ssize(xs) / std::ssize(labels);
    const auto counted = static_cast<double>(std::ssize(labels) - std::ranges::count(labels, -100));
    long double total_loss = 0;  // of many equal terms, whose rounding errors add up
    Values p(width);
    for (int64_t row = 0; row < std::ssize(labels); ++row) {
      const double *x = &xs[row * width], *dy = &dys[row * width];
      const double top = *std::max_element(x, x + width);
      double total = 0, dy_sum = 0, dy_size = 0, weighted = 0, weighted_size = 0;
      for (int64_t i = 0; i < width; ++i) total += p[i] = std::exp(x[i] - top);
      for (int64_t i = 0; i < width; ++i) {
        p[i] /= total;
        dy_sum += dy[i], dy_size += std::abs(dy[i]), weighted += dy[i] * p[i], weighted_size += std::abs(dy[i] * p[i]);
      }
      const double log_total = std::log(total), scale = loss_dy / counted;
      for (int64_t i = 0; i < width; ++i) {
        const double log_p = x[i] - top - log_total;
        softmax.add(p[i], 0);
        softmax_grad.add(p[i] * (dy[i] - weighted), p[i] * (std::abs(dy[i]) + weighted_size));
        log_softmax.add(log_p, 1);
        log_softmax_grad.add(dy[i] - p[i] * dy_sum, std::abs(dy[i]) + p[i] * dy_size);
        const double target = (double(i) == labels[row] ? 1 - smoothing : 0) + smoothing / double(width);
        labels[row] == -100 ? loss_grad.add(0, 0) : loss_grad.add((p[i] - target) * scale, (p[i] + target) * scale);
        if (labels[row] != -100 && target > 0) total_loss -= target * log_p;
      }
    }
    loss.add(static_cast<double>(total_loss / counted), 1);
  }
};

void check_rows(const Tensor& rows, const Tensor& labels, double smoothing, Device device, int64_t offset = 0) {
  INFO(rows.dtype(), " ", rows.shape(), ", offset ", offset, ", smoothing ", smoothing);
  const Tensor x = placed(rows, device, offset);
  const Tensor dy = placed(randn(rows.shape(), {rows.dtype(), device}), device, 0);
  constexpr double kLossDy = 64;
  const Reference expected(values(x), values(dy), values(labels), smoothing, kLossDy);
  const auto check = [&](const auto& op, const Tensor& grad, const Expected& result, const Expected& dx) {
    const Tensor leaf = x.detach().set_requires_grad();
    Tape tape;
    const Tensor y = op(leaf);
    tape.backward(y, grad);
    CHECK(result.worst(y) <= 1);
    CHECK(dx.worst(leaf.grad()) <= 1);
    CHECK(identical(op(x), y));
  };
  check([](const Tensor& t) { return softmax(t); }, dy, expected.softmax, expected.softmax_grad);
  check([](const Tensor& t) { return log_softmax(t); }, dy, expected.log_softmax, expected.log_softmax_grad);
  const auto loss = [&](const Tensor& t) {
    return cross_entropy(t, labels.to(device), {.label_smoothing = smoothing});
  };
  check(loss, full({}, kLossDy, x.options()), expected.loss, expected.loss_grad);
  // Nobody else has this copy, so the gradient is written over it.
  check([&](const Tensor& t) { return loss(t * 1); }, full({}, kLossDy, x.options()), expected.loss,
        expected.loss_grad);
}

/// The first and the last class, which may lie outside the packs, and an ignored row.
Tensor labels_for(const Shape& shape) {
  Values labels = values((rand(shape[0], {DType::f64}) * double(shape[1])).to(DType::i64));
  const Values first = {double(shape[1] - 1), 0, -100};
  std::copy_n(first.begin(), std::min(first.size(), labels.size()), labels.begin());
  return from_vector(labels, shape[0]).to(DType::i64);
}

void check_shapes(const std::vector<Shape>& shapes, std::span<const DType> dtypes, Device device) {
  const GuardBytes guards(device);
  int turn = 0;
  for (const Shape& shape : shapes) {
    for (const DType dtype : dtypes) {
      check_rows(randn(shape, {.device = device}).to(dtype) * 3, labels_for(shape), ++turn % 2 * 0.125, device);
    }
    turn += 1 + static_cast<int>(dtypes.size());
  }
}

}  // namespace

DEVICE_TEST("softmax: rows of one block equal f64, in each dtype") {
  check_shapes({{1, 1}, {128, 10}, {5, 33}, {1, 8000}, {100, 40}, {70, 128}, {45, 197}, {9, 1000}, {5, 3001}}, kFloats,
               device);
  for (const DType dtype : kFloats) {
    for (const Shape& shape : {Shape(7, 64), Shape(3, 4099)}) {
      check_rows(randn(shape, {dtype}), labels_for(shape), 1, device, 1);
    }
  }
  check_shapes({{2, 50257}}, std::array{DType::bf16}, device);
}

// The widths reach each size of cluster, the rounds of a row that no cluster holds, and threads with several packs.
GPU_TEST("softmax: wide rows and many rows equal f64") {
  check_shapes({{3, 20000}, {3, 50257}, {2, 262144}, {1, 1000003}}, kFloats, Device::cuda());
  check_shapes({{17001, 128}, {5001, 197}, {1101, 2048}, {530, 3001}, {530, 12500}, {1, 2500000}},
               std::array{DType::f32, DType::bf16}, Device::cuda());
}

DEVICE_TEST("softmax: infinities, NaN and large offsets stay in their rows") {
  const GuardBytes guards(device);
  for (const DType dtype : kFloats) {
    for (const int64_t width : {6, 131, device.is_cuda() ? 70001 : 1001}) {
      const Tensor x = randn({7, width}, {dtype});
      const auto part = [&](int64_t row, int64_t first, int64_t last) {
        return x.slice(0, row, row + 1).slice(1, first, last);
      };
      part(0, 0, width - 1).fill(-kInf);
      part(1, width / 2, width).fill(-kInf);
      part(2, 0, width).copy_from(part(2, 0, width) + 30000);
      part(3, 0, width).fill(dtype == DType::f16 ? -65504 : -0x1p127);
      part(4, 0, width).fill(-kInf);
      part(5, width / 2, width / 2 + 1).fill(kNan);
      part(6, width / 2, width / 2 + 1).fill(kInf);
      const auto labels = [&](double first, double last) {
        return tensor({first, first < 0 ? first : 0, 1, 2, -100, -100, last}, {DType::i64});
      };
      check_rows(x, labels(double(width - 1), -100), 0, device);
      check_rows(x, labels(double(width - 1), 0), 0, device);
      check_rows(x, labels(-100, -100), 0.25, device);
      check_rows(x, labels(0, -100), 0.25, device);
    }
  }
  // A probability that is subnormal in bf16.
  CHECK(values(softmax(tensor({0, -88}, {DType::bf16, device})))[1] ==
        doctest::Approx(std::exp(-88)).scale(0).epsilon(0.02));
}

DEVICE_TEST("cross_entropy: label smoothing has PyTorch's results") {
  // F.cross_entropy(x, torch.tensor([2, -100, 0]), label_smoothing=0.2), in f64.
  const Tensor x = tensor({{1, 2, 4}, {0, 0, 9}, {-1, 3, 0}}, {DType::f64, device}).set_requires_grad();
  const Tensor labels = tensor({2, -100, 0}, {DType::i32, device});
  Tape tape;
  const Tensor loss = cross_entropy(x, labels, {.label_smoothing = 0.2});
  tape.backward(loss);
  CHECK(distance(loss, Values{2.117864961657}) < 1e-11);
  CHECK(distance(x.grad(), Values{-0.012328300266, 0.023764266359, -0.011435966093, 0, 0, 0, -0.424759420561,
                                  0.434786442605, -0.010027022044}) < 1e-11);
  for (const double bad : {-0.1, 1.5, kNan}) {
    CHECK_ERROR(cross_entropy(x, labels, {.label_smoothing = bad}), "but needs to be in [0, 1]");
  }
  CHECK_ERROR(cross_entropy(x, labels + 3, {.label_smoothing = 0.2}), "but needs one in [0, 3)");
}

DEVICE_TEST("cross_entropy: the gradient takes the place of logits that nobody else can read") {
  const Tensor x = randn({6, 100}, {.device = device}).set_requires_grad();
  const Tensor labels = arange(6, {DType::i64, device});
  Tensor expected;
  for (const auto& [is_held, retain] : {std::pair(true, false), {false, true}, {false, false}}) {
    Tape tape;
    Tensor logits = x + 0;
    const void* address = logits.data_ptr();
    const Tensor loss = cross_entropy(logits, labels);
    if (!is_held) logits = {};
    if (retain) CHECK(identical(tape.gradients(loss, {x}, {.retain = true})[0], expected));
    const Tensor dx = tape.gradients(loss, {x}, {.retain = retain})[0];
    CHECK((dx.data_ptr() == address) == (!is_held && !retain));
    if (is_held) {
      CHECK(identical(logits, x));
      expected = dx;
    }
    CHECK(identical(dx, expected));
  }
}

DEVICE_TEST("softmax: it, log_softmax and cross_entropy have second derivatives") {
  const Tensor x = randn({4, 2, 5}, {DType::f64, device});
  const Tensor labels = tensor({{4, 1}, {0, 0}, {1, 3}, {2, 2}}, {DType::i32, device});
  for (const int axis : {0, -1}) {
    CHECK(gradcheck([&](const Tensor& t) { return softmax(t, axis); }, x, {.order = 2}));
    CHECK(gradcheck([&](const Tensor& t) { return log_softmax(t, axis); }, x, {.order = 2}));
  }
  for (const double smoothing : {0.0, 0.3}) {
    const auto loss = [&](const Tensor& t) {
      return cross_entropy(t, labels, {.ignore_index = 1, .label_smoothing = smoothing});
    };
    CHECK(gradcheck(loss, x, {.order = 2}));
    CHECK(gradcheck([&](const Tensor& t) { return loss(t.transpose(0, 1)); }, x.transpose(0, 1).contiguous(),
                    {.order = 2}));
  }
}

DEVICE_TEST("softmax: a recorded pass gives the kernels' gradients, with masks and NaN in an ignored row") {
  const Tensor labels = tensor({2, -100, 0}, {DType::i64, device});
  for (const DType dtype : kFloats) {
    const Tensor x = tensor({{1, -kInf, 2}, {kNan, 0, 0}, {0.5, 3, -1}}, {dtype, device}).set_requires_grad();
    const Tensor weights = tensor({1, 0, -2}, x.options());
    const auto check = [&](const auto& loss_of) {
      Tape tape;
      const Tensor loss = loss_of();
      const Tensor recorded = tape.gradients(loss, {x}, {.record = true})[0], plain = tape.gradients(loss, {x})[0];
      CHECK(recorded.dtype() == dtype);
      CHECK(distance(recorded, plain) <= tolerance_of(dtype));
    };
    check([&] { return cross_entropy(x, labels); });
    check([&] { return cross_entropy(x, labels * 0 - 100); });
    check([&] { return sum(softmax(x.slice(0, 0, 1)) * weights); });
    check([&] { return sum(log_softmax(x.slice(0, 0, 1)) * weights); });
  }
}
