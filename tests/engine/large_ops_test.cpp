// Element-wise operations, reductions and losses at the sizes and alignments where their kernels change.
#include <hwy/targets.h>

#include "core/tensor/map.hpp"
#include "tests/support/guards.hpp"

namespace {

Tensor exact(const Tensor& x) { return x.to(Device::cpu()).to(DType::f64); }

/// Whole numbers from -3 to 4, from `offset` elements after an aligned address.
Tensor integers(const Shape& shape, const TensorOptions& options, int64_t offset = 0) {
  const Tensor values = (rand(shape.numel() + offset) * 8).to(DType::i32) - 3;
  return values.to(options.dtype).to(options.device).slice(0, offset, offset + shape.numel()).reshape(shape);
}

bool equals(const Tensor& actual, const Tensor& expected) { return identical(actual, expected.to(actual.dtype())); }

}  // namespace

DEVICE_TEST("ops: broadcasts, tails and misaligned operands are exact") {
  const GuardBytes guards(device);
  const std::vector<std::pair<Shape, Shape>> shapes = {{70003, 70003},
                                                       {70003, 1},
                                                       {{37, 512}, 512},
                                                       {{37, 511}, 511},
                                                       {{137, 511}, 511},
                                                       {{8, 5, 7, 7}, {5, 1, 1}},
                                                       {{37, 512}, {37, 1}},
                                                       {{37, 1}, {1, 24}},
                                                       {{3, 5, 4, 8}, {5, 1, 1}},
                                                       {{3, 1, 7, 1, 16}, {4, 1, 5, 16}}};
  for (const DType dtype : {DType::f32, DType::bf16, DType::f16, DType::i32}) {
    for (const auto& [a_shape, b_shape] : shapes) {
      for (const int64_t offset : {0, 1}) {
        const Tensor a = integers(a_shape, {dtype, device}, offset), b = integers(b_shape, {dtype, device});
        INFO(dtype, " ", a.shape(), " and ", b.shape(), ", offset ", offset);
        CHECK(equals(a * b, exact(a) * exact(b)));
        CHECK(equals(a - b.to(DType::f32), exact(a) - exact(b)));
        CHECK(equals(b - a.transpose(0, -1).contiguous().transpose(0, -1), exact(b) - exact(a)));
        CHECK(equals(a + 1, exact(a) + 1));
        CHECK(equals(2 - relu(a), 2 - relu(exact(a))));
        CHECK(equals(where(a < b, a, b), where(exact(a) < exact(b), exact(a), exact(b))));
        CHECK(equals(a.to(DType::bf16).to(DType::f16).to(DType::f32), exact(a)));
      }
    }
  }
}

static void check_reductions(Device device) {
  const GuardBytes guards(device);
  for (const DType dtype : {DType::f64, DType::f32, DType::bf16, DType::i32, DType::u8, DType::boolean}) {
    for (const Shape& shape :
         std::vector<Shape>{{1, 300007, 1}, {9000, 21, 1}, {3, 4099, 1}, {1, 5000, 24}, {2, 700, 37}, {50, 3, 264}}) {
      for (const int64_t offset : {0, 1}) {
        INFO(dtype, " ", shape, ", offset ", offset);
        const Tensor x = integers(shape, {dtype, device}, offset);
        const Values all = values(x);
        Values sums(shape[0] * shape[2]), maxima(sums.size(), -kInf), places(sums.size());
        for (int64_t i = 0, inner = shape[2], length = shape[1]; i < std::ssize(all); ++i) {
          const int64_t at = i / inner / length * inner + i % inner, place = i / inner % length;
          sums[at] += all[i];
          if (all[i] > maxima[at]) maxima[at] = all[i], places[at] = static_cast<double>(place);
        }
        CHECK(equals(sum(x, 1), from_vector(sums, {shape[0], shape[2]})));
        CHECK(values(max(x, 1)) == maxima);
        CHECK(values(argmax(x, 1)) == places);
      }
    }
  }
}

DEVICE_TEST("ops: sums and maxima over each axis are exact") {
  for (int64_t targets = hwy::SupportedTargets(); targets != 0; targets &= device.is_cuda() ? 0 : targets - 1) {
    hwy::SetSupportedTargetsForTest(targets & -targets);
    check_reductions(device);
  }
  hwy::SetSupportedTargetsForTest(0);

  const Tensor x = integers({3, 4, 1, 5, 6, 7}, {DType::bf16, device});
  CHECK(equals(sum(x, {0, 3, 5}), sum(sum(sum(exact(x), 5), 3), 0)));
  CHECK(equals(max(x, {1, 2, 5}), max(max(max(exact(x), 5), 2), 1)));
  CHECK(values(sum(zeros({0, 2, 0}, x.options()), {0, 2})) == Values{0, 0});
  const Tensor lowest = full({2, 5000}, -kInf, {.device = device});
  CHECK(values(argmax(lowest, 1)) == Values{0, 0});
  lowest.slice(1, 4321, 4322).fill(-1e30);
  CHECK(values(argmax(lowest, 1)) == Values{4321, 4321});
}

DEVICE_TEST("ops: cross_entropy is the mean of the picked log-probabilities, at each size") {
  const GuardBytes guards(device);
  for (const Shape& shape :
       std::vector<Shape>{{1, 1}, {256, 10}, {3, 2000}, {3000, 2}, {70001, 3}, {300, 50}, {9, 5000}}) {
    INFO(shape);
    const Tensor logits = randn(shape, {.device = device}).set_requires_grad();
    const Tensor row = arange(shape[0], {DType::i64, device});
    const Tensor labels =
        where(ne(row, 2), (rand(shape[0], {.device = device}) * double(shape[1])).to(DType::i64), -100);
    const Tensor wide = exact(logits).set_requires_grad();
    const Tensor picked = eq(exact(labels).reshape({-1, 1}), arange(shape[1]));
    Tape tape;
    const Tensor loss = cross_entropy(logits, labels);
    const Tensor expected = -sum((wide - log(sum(exp(wide), 1, true))) * picked) / sum(picked);
    tape.backward((exact(loss) + expected) * double(shape[0]));
    CHECK(distance(loss, expected) < 1e-6);
    CHECK(distance(logits.grad(), wide.grad()) < 1e-6);
  }
  CHECK(std::isnan(cross_entropy(zeros({0, 3}, {.device = device}), zeros(0, {DType::i64, device})).item<double>()));
}

DEVICE_TEST("ops: a sum of a 16-bit and an f32 tensor is exact") {
  const GuardBytes guards(device);
  for (const DType half : {DType::bf16, DType::f16}) {
    for (const auto& [a_shape, b_shape] : std::vector<std::pair<Shape, Shape>>{
             {70003, 70003}, {{37, 512}, 512}, {{3, 5, 4, 8}, {5, 1, 1}}, {{37, 511}, 511}}) {
      const Tensor a = integers(a_shape, {half, device}), b = integers(b_shape, {DType::f32, device}) / 8;
      INFO(half, " ", a.shape(), " and ", b.shape());
      CHECK(equals(a + b, exact(a) + exact(b)));
      CHECK(equals(b + a, exact(a) + exact(b)));
      const Tensor rounded = empty(a.shape(), a.options());
      detail::map_into(rounded.impl(), detail::MapOp::add, DType::f32, {a, b});
      CHECK(equals(rounded, exact(a) + exact(b)));
    }
  }
}

DEVICE_TEST("ops: transposing copies move each element, between any dtypes and at any alignment") {
  const GuardBytes guards(device);
  const std::vector<std::pair<DType, DType>> dtypes = {{DType::f32, DType::f32},
                                                       {DType::bf16, DType::bf16},
                                                       {DType::f32, DType::f16},
                                                       {DType::f16, DType::f32},
                                                       {DType::f64, DType::bf16}};
  for (const Shape& shape : std::vector<Shape>{{1, 328, 200},
                                               {1, 259, 301},
                                               {3, 3, 7400},
                                               {24, 320, 9},
                                               {3, 136, 196},
                                               {70, 32, 32},
                                               {1, 2, 33000},
                                               {1, 129, 513}}) {
    for (const auto& [from, to] : dtypes) {
      const int64_t offset = from == to && shape[0] == 3 ? 1 : 0, rows = shape[1], columns = shape[2];
      const std::string label = fmt::format("{} to {} {}, offset {}", from, to, shape, offset);
      INFO(label);
      // Whole numbers below 256 are exact in each dtype.
      const Tensor all = (rand(shape.numel() + offset, {.device = device}) * 256).to(DType::i32).to(from);
      const Tensor x = all.slice(0, offset, all.numel()).reshape(shape);
      const std::vector<float> given = x.to_vector<float>();
      std::vector<float> expected(given.size());
      for (int64_t i = 0; i < shape.numel(); ++i) {
        expected[(i / columns / rows * columns + i % columns) * rows + i / columns % rows] = given[i];
      }
      Tensor read = empty({shape[0], columns, rows}, {to, device}), written = empty(read.shape(), read.options());
      read.copy_from(x.transpose(1, 2));
      written.transpose(1, 2).copy_from(x);
      CHECK(read.to_vector<float>() == expected);
      CHECK(written.to_vector<float>() == expected);
      CHECK(read.transpose(1, 2).contiguous().to_vector<float>() == given);
    }
  }
  // Views with gaps and several batch axes, against the copy of integers, which has no tiles.
  const Tensor numbers = arange(Shape(3, 72, 5, 88).numel(), {DType::i32, device}).reshape({3, 72, 5, 88});
  const auto view = [](const Tensor& x) { return x.slice(3, 0, 80).permute({2, 3, 0, 1}); };
  CHECK(equals(view(numbers.to(DType::f32)).contiguous(), view(numbers).contiguous()));
}

DEVICE_TEST("ops: index_select and its gradient are exact, however the indices repeat") {
  const GuardBytes guards(device);
  // The table around the axis, and the count of indices.
  for (const Shape& sizes : std::vector<Shape>{{1, 9, 8, 1},
                                               {1, 5, 3, 32},
                                               {2, 7, 4, 33},
                                               {3, 64, 1, 1100},
                                               {1, 300, 6, 4096},
                                               {1, 256, 8, 4097},
                                               {1, 70000, 1, 40001},
                                               {1, 11, 4104, 35}}) {
    const int64_t length = sizes[1], inner = sizes[2], count = sizes[3];
    for (const auto& [dtype, power] : {std::pair(DType::f32, 1), {DType::bf16, 12}, {DType::f64, 0}, {DType::f16, 1}}) {
      const std::string label = fmt::format("{} {}, skew {}", dtype, sizes, power);
      INFO(label);
      const int64_t offset = dtype == DType::f16 ? 1 : 0;
      const Tensor table = integers({sizes[0], length, inner}, {dtype, device}, offset).detach().set_requires_grad();
      const Tensor dy = integers({sizes[0], count, inner}, {dtype, device}, offset);
      const Tensor indices = (pow(rand(count, {DType::f64, device}), power) * (double(length) - 0.5))
                                 .to(power == 1 ? DType::i64 : DType::i32);
      const Values at = values(indices), rows = values(table), added = values(dy);
      Values picked(added.size()), sums(rows.size());
      for (int64_t i = 0; i < dy.numel(); ++i) {
        const int64_t place = (i / inner / count * length + int64_t(at[i / inner % count])) * inner + i % inner;
        picked[i] = rows[place];
        sums[place] += added[i];
      }
      Tape tape;
      const Tensor y = index_select(table, 1, indices);
      tape.backward(y, dy);
      CHECK(values(y) == picked);
      CHECK(equals(table.grad(), from_vector(sums, table.shape())));
    }
  }
}

DEVICE_TEST("ops: the gradient of an embedding has the same bits in each run") {
  const Tensor table = randn({50, 12}, {.device = device});
  const Tensor tokens = (pow(rand(9000, {.device = device}), 6) * 49).to(DType::i64),
               weights = randn({9000, 12}, table.options());
  const auto run = [&] {
    return with_gradients([&](const Tensors& in) { return embedding(in[0], tokens) * weights; }, {table},
                          table.options());
  };
  CHECK(identical(run(), run()));
}

DEVICE_TEST("ops: index_select and embedding have second derivatives") {
  const Tensor x = randn({4, 3}, {DType::f64, device}), indices = tensor({{2, 0}, {2, 1}}, {DType::i64, device});
  CHECK(gradcheck([&](const Tensor& t) { return pow(index_select(t, 1, indices), 3); }, x, {.order = 2}));
  CHECK(gradcheck([&](const Tensor& t) { return pow(embedding(t, indices), 3); }, x, {.order = 2}));
}
