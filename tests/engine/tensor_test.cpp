#include <hwy/targets.h>

#include <algorithm>

#include "tests/support/test.hpp"

namespace {
constexpr std::array kAllTypes = {DType::f64, DType::f32, DType::f16, DType::bf16,
                                  DType::i64, DType::i32, DType::u8,  DType::boolean};

/// Every 16-bit value survives the trip through f32, and a value half way to the next goes to the even one.
void check_rounding(DType dtype, Device device) {
  std::vector<std::uint16_t> patterns(1 << 16);
  for (std::size_t i = 0; i < patterns.size(); ++i) patterns[i] = static_cast<std::uint16_t>(i);
  const Tensor all = from_blob(patterns.data(), patterns.size(), {dtype}).to(device);
  CHECK(identical(all.to(DType::f32).to(dtype), all));
  const int64_t infinity = dtype == DType::f16 ? 0x7c00 : 0x7f80;
  const Values wide = values(all.to(DType::f32));
  CHECK(wide[infinity] == kInf);
  CHECK(std::isnan(wide[infinity + 1]));
  CHECK(wide[1] == (dtype == DType::f16 ? 0x1p-24 : 0x1p-133));

  Values middles, evens;
  for (int64_t i = 0; i + 1 < infinity; ++i) {
    middles.push_back((wide[i] + wide[i + 1]) / 2);
    evens.push_back(wide[i + i % 2]);
  }
  const Tensor middle = from_vector(middles, middles.size()).to(device);
  CHECK(values(middle.to(DType::f32).to(dtype)) == evens);
  // From f64 too, it is rounded once.
  CHECK(identical((middle * (1 + 0x1p-40)).to(dtype), all.slice(0, 1, infinity)));
}
}  // namespace

DEVICE_TEST("tensor: every dtype converts to every other") {
  for (const DType from : kAllTypes) {
    for (const DType to : kAllTypes) {
      const bool flags = from == DType::boolean || to == DType::boolean;
      const Tensor x = tensor({0, 1, 2, 100, 0, 7, 3, 1}, {from, device}).to(to);
      CHECK(x.dtype() == to);
      CHECK(values(x) == (flags ? Values{0, 1, 1, 1, 0, 1, 1, 1} : Values{0, 1, 2, 100, 0, 7, 3, 1}));
    }
  }
  CHECK(values(tensor({-1.9, 300, kNan, 1e30}, {.device = device}).to(DType::u8)) == Values{0, 255, 0, 255});
  const int64_t large = (int64_t{1} << 60) + 1;
  CHECK((from_vector<int64_t>({large}, 1).to(device) + 1).item<int64_t>() == large + 1);
  CHECK(from_vector<bool>({true, false}, 2).to(device).to_vector<bool>() == std::vector{true, false});
}

DEVICE_TEST("tensor: 16-bit floats round to nearest even, on every vector target") {
  for (int64_t targets = hwy::SupportedTargets(); targets != 0; targets &= device.is_cuda() ? 0 : targets - 1) {
    hwy::SetSupportedTargetsForTest(targets);
    check_rounding(DType::f16, device);
    check_rounding(DType::bf16, device);
  }
  hwy::SetSupportedTargetsForTest(0);
}

DEVICE_TEST("tensor: views share the buffer") {
  const Tensor x = arange(24, {.device = device}).reshape({2, -1, 4});
  CHECK(x.shape() == Shape{2, 3, 4});
  CHECK(x.stride(-2) == 4);
  CHECK(values(x.slice(2, 1, 4, 2).slice(1, -1, 99)) == Values{9, 11, 21, 23});
  CHECK(values(x.permute({2, 0, 1}).slice(0, 1, 2)) == Values{1, 5, 9, 13, 17, 21});
  CHECK(values(x.slice(0, 1, 2).slice(2, 0, 1).expand({-1, 3, 2})) == Values{12, 12, 16, 16, 20, 20});
  CHECK(x.slice(1, 2, 1).numel() == 0);
  CHECK_FALSE(x.transpose(0, 1).is_contiguous());
  CHECK(x.contiguous().data_ptr() == x.data_ptr());
  const Tensor copy = x.clone();
  x.transpose(0, 2).slice(0, 0, 1).fill(-1);
  CHECK(sum(eq(x, -1)).item<int>() == 6);
  CHECK(sum(eq(copy, -1)).item<int>() == 0);
}

DEVICE_TEST("tensor: copy_from converts, broadcasts and allows overlap") {
  Tensor x = zeros({2, 3}, {DType::bf16, device});
  x.copy_from(tensor({1, 2, 3}, {DType::i32}));
  CHECK(values(x) == Values{1, 2, 3, 1, 2, 3});
  const Tensor line = arange(5000, {.device = device});
  line.slice(0, 1, 5000).copy_from(line.slice(0, 0, 4999));
  CHECK(identical(line.slice(0, 1, 5000), arange(4999, {.device = device})));
  CHECK_ERROR(x.copy_from(zeros(2)), "copy_from: got shape [2]");
  CHECK_ERROR(x.slice(0, 0, 1).expand({2, 3}).copy_from(x), "expanded");
}

CPU_TEST("tensor: creation and printing") {
  CHECK(tensor({{1}, {2}}).shape() == Shape{2, 1});
  CHECK(tensor({1, 2}).shape() == Shape{2});
  CHECK(full({}, 3).item<float>() == 3);
  std::vector<float> memory = {1, 2, 3, 4};
  Tensor borrowed = from_blob(memory.data(), {2, 2}, {}, {1, 2});
  CHECK(fmt::format("{}", borrowed) == "f32 [2, 2] on cpu\n[[1, 3],\n [2, 4]]");
  borrowed.fill(5);
  CHECK(memory[3] == 5);
  CHECK(fmt::format("{}", arange(2000, {DType::i32})) == "i32 [2000] on cpu\n[0, 1, 2, ..., 1997, 1998, 1999]");
  CHECK(Device::parse("cuda:1") == Device::cuda(1));
  CHECK(Device::parse("auto") == Device::best());
}

DEVICE_TEST("tensor: misuse throws, and the library goes on working") {
  const TensorOptions on{.device = device};
  const Tensor x = ones({2, 3}, on);
  CHECK_ERROR(empty({2, -3}, on), "sizes of 0 or more");
  CHECK_ERROR(empty({1LL << 32, 1LL << 32}, on), "overflows");
  CHECK_ERROR(empty({0, 1LL << 32, 1LL << 32}, on), "overflows");
  CHECK_ERROR(empty(1LL << 62, on), "overflows");
  CHECK_ERROR(x.slice(1, 0, 1).expand({1LL << 40, 2, 1LL << 40}), "overflows");
  CHECK_THROWS_AS((void)empty(1LL << 50, on), OutOfMemory);
  CHECK_ERROR(empty(1LL << 50, on), "needs 4503599627370496 bytes");
  CHECK_ERROR(Shape(1, 1, 1, 1, 1, 1, 1, 1, 1), "limit is 8");
  CHECK_ERROR(x.reshape({4, -1}), "reshape: got [4, -1]");
  CHECK_ERROR(x.reshape({-1, -1}), "reshape");
  CHECK_ERROR(x.permute({0, 0}), "each of its axes once");
  CHECK_ERROR(x.slice(0, 0, 1, 0), "step 0");
  CHECK_ERROR(x.size(2), "got axis 2");
  CHECK_ERROR(x.item<float>(), "needs one element");
  CHECK_ERROR(Tensor().shape(), "undefined");
  CHECK_ERROR(from_vector<int>({1, 2}, 3), "got 2 values");
  CHECK_ERROR(tensor({{1, 2}, {3}}), "a row of 1");
  CHECK_ERROR(Device::parse("cuda:x"), "needs cpu, cuda");
  CHECK_ERROR(x.to(Device::cuda(99)), "cuda:99");
  CHECK(sum(x).item<int>() == 6);
}

DEVICE_TEST("random: a seed fixes the stream, on every device") {
  const auto draws = [](Device on) {
    manual_seed(42);
    return Tensors{rand(1000, {.device = on}), randperm(1000, on), randn(1000, {.device = on})};
  };
  const Tensors here = draws(device);
  const Tensors on_cpu = draws(Device::cpu());
  CHECK(identical(here[0], on_cpu[0]));
  CHECK(identical(here[1], on_cpu[1]));
  CHECK(distance(here[2], on_cpu[2]) < 1e-7);
  const Tensor state = rng_state(device);
  const Tensor next = rand(10, {.device = device});
  CHECK_FALSE(identical(rand(10, {.device = device}), next));
  set_rng_state(device, state);
  CHECK(identical(rand(10, {.device = device}), next));
  // Philox's published result for a counter and a key of zero begins 6627e8d5 e169c58d.
  manual_seed(0);
  CHECK(rand(1, {DType::f64, device}).item<double>() == double(0xe169c58d6627e8d5U >> 11) * 0x1p-53);
}

CPU_TEST("random: normal numbers in a narrow dtype are the rounded ones of f64") {
  const auto draw = [](int64_t count, DType dtype) {
    set_rng_state(Device::cpu(), from_vector<int64_t>({-0x123456789abcdef, 0x100000003}, 2));
    return randn(count, {dtype});
  };
  for (const int64_t count : {1, 37, 3000001}) {
    const Tensor wide = draw(count, DType::f64);
    for (const DType dtype : {DType::f32, DType::f16, DType::bf16})
      CHECK(identical(draw(count, dtype), wide.to(dtype)));
  }
}

DEVICE_TEST("random: the distributions are right") {
  const Tensor normal = randn(200000, {.device = device});
  CHECK(std::abs(mean(normal).item<double>()) < 0.01);
  CHECK(mean(pow(normal, 2)).item<double>() == doctest::Approx(1).epsilon(0.01));
  CHECK(mean(pow(normal, 4)).item<double>() == doctest::Approx(3).epsilon(0.03));
  CHECK(max(rand(100000, {DType::bf16, device})).item<double>() < 1);
  for (const int64_t count : {0, 1, 2, 17, 4097}) {
    Values order = values(randperm(count, device));
    std::sort(order.begin(), order.end());
    CHECK(order == values(arange(count)));
  }
  std::map<Values, int> seen;
  for (int draw = 0; draw < 2400; ++draw) ++seen[values(randperm(4, device))];
  CHECK(seen.size() == 24);
  for (const auto& [order, count] : seen) CHECK(std::abs(count - 100) < 40);
}

CPU_TEST("memory: a cached block serves a request that is a little smaller") {
  if (std::getenv("NORMA_NO_CACHE") != nullptr) return;
  empty_cache(Device::cpu());
  const void* cached = empty(1000000).data_ptr();
  CHECK(empty(920000).data_ptr() == cached);
  CHECK(empty(400000).data_ptr() != cached);
  const int64_t before = memory_stats({}).in_use;
  const Tensor smaller = empty(600000);
  CHECK(smaller.data_ptr() == cached);
  CHECK(memory_stats({}).in_use - before < 2500000);
}
