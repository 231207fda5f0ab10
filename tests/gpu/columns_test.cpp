// Each path of the column kernels, forced on small input. These are also tests to run under compute-sanitizer.
#include "tests/gpu/tuning.hpp"
#include "tests/support/guards.hpp"
#include "tests/support/test.hpp"

namespace {

/// Small slices make even small tiles exchange their sums.
constexpr gpu::Tuning kExchange = {.threads = 64, .tile_bytes = 64, .slice_bytes = 1024};
/// A thread then has more packs than its ring holds.
constexpr gpu::Tuning long_slices(int bytes = 20 << 10) {
  return {.packs = 9, .threads = 64, .tile_bytes = 256, .slice_bytes = bytes};
}

std::vector<NormCase> column_cases(DType dtype) {
  const auto group = [](const Shape& shape, int groups) {
    return NormCase{.kind = Kind::group, .shape = shape, .arg = groups, .channels_last = true};
  };
  std::vector<NormCase> cases = {
      group({3, 350, 80}, 8),          group({9, 67, 96}, 96),        group({11, 61, 30}, 10),
      group({13, 21, 200}, 1),         group({5, 90, 64}, 4),         group({3, 77, 45}, 3),
      {Kind::weight, {100, 520}, 1},   {Kind::weight, {101, 259}, 1}, {Kind::weight, {19, 11, 150}, 1},
      {Kind::weight, {33, 40, 11}, 1}, {Kind::l2, {17, 70, 49}, 1},   {Kind::normalize, {15, 130, 3}, 1}};
  cases[0].silu = cases[2].silu = cases[5].silu = true;
  cases[4].masked = cases[5].masked = cases[5].zero_padding = true;
  cases[1].parameter_dtype = DType::f32;
  cases[3].frozen = 1;
  for (NormCase& c : cases) c.dtype = dtype;
  return cases;
}

using ColumnForm = std::function<Tensor(const Tensors&)>;

/// Against the CPU in f64, whose own tests have the formulas.
void check_form(const char* name, const std::vector<Shape>& shapes, const ColumnForm& form) {
  Tensors inputs;
  for (const Shape& shape : shapes) inputs.push_back((randn(shape) * 16).to(DType::i32) / 16);
  const Tensors expected = with_gradients(form, inputs, {DType::f64});
  for (const DType dtype : kFloats) {
    INFO(fmt::format("{} of {} in {}", name, shapes[0], dtype));
    const Tensors got = with_gradients(form, inputs, {dtype, Device::cuda()});
    const double tolerance = std::array{1e-11, 2e-5, 0x1p-11, 0x1p-8}.at(static_cast<std::size_t>(dtype));
    for (std::size_t i = 0; i < got.size(); ++i) CHECK_MESSAGE(distance(got[i], expected[i]) < tolerance, "result ", i);
    CHECK(identical(got, with_gradients(form, inputs, {dtype, Device::cuda()})));
  }
}

void check_column_forms() {
  for (const Shape& shape : {Shape(6, 24, 8, 6), Shape(5, 21, 7, 7)}) {
    const Shape channels = shape[1], each = {shape[0], shape[1]};
    for (const Activation activation : {Activation::relu, Activation::silu}) {
      for (const bool is_last : {false, true}) {
        check_form("batch_norm", {shape, channels, channels}, [&](const Tensors& t) {
          return ops::batch_norm(is_last ? t[0].channels_last() : t[0], {}, {}, t[1], t[2], {.activation = activation});
        });
      }
    }
    check_form("modulated group_norm", {shape, channels, channels, each, each}, [](const Tensors& t) {
      return group_norm(t[0].channels_last(), 3, t[1], t[2],
                        {.activation = Activation::silu, .scale = t[3], .shift = t[4]});
    });
    check_form("shifted group_norm", {shape, each},
               [](const Tensors& t) { return group_norm(t[0].channels_last(), 1, {}, {}, {.shift = t[1]}); });
    check_form("layer_norm", {shape, channels, channels}, [&](const Tensors& t) {
      return layer_norm(t[0], channels, t[1], t[2], {.weight_offset = 1, .dim = 1});
    });
  }
  check_form("layer_norm", {{2, 90, 300}, 90},
             [](const Tensors& t) { return layer_norm(t[0], 90, t[1], {}, {.dim = 1}); });
}

/// One block of each channel updates them, once, whichever way its statistics reach it.
void check_running_statistics() {
  const Tensor x = randn({40, 24, 8, 6}) + 1;
  for (const Tensor& input : {x, x.channels_last()}) {
    nn::BatchNorm expected(24), layer(24);
    layer.to(Device::cuda());
    (void)expected(input);
    (void)layer(input.to(Device::cuda()));
    CHECK(distance(layer.running_mean, expected.running_mean) < 1e-6);
    CHECK(distance(layer.running_var, expected.running_var) < 1e-6);
    CHECK(layer.num_batches_tracked.item<int64_t>() == 1);
  }
}

void check_columns_with(const gpu::Tuning& tuning) {
  manual_seed(1);
  const GuardBytes guards(Device::cuda());
  const TuningGuard scope(tuning);
  int turn = 0;
  for (const DType dtype : kFloats) {
    for (NormCase c : column_cases(dtype)) {
      c.mean = ++turn % 5 < 2 ? 100 : 0.5;  // the first guess of the mean is wrong, or good enough
      CHECK_MESSAGE(verify(c, draw_inputs(c, Device::cuda())), c.text());
    }
  }
  check_column_forms();
  check_running_statistics();
}

gpu::Tuning exchange_with(const std::function<void(gpu::Tuning&)>& change) {
  gpu::Tuning tuning = kExchange;
  change(tuning);
  return tuning;
}

}  // namespace

GPU_TEST("columns: the usual choices") { check_columns_with({}); }
GPU_TEST("columns: an exchange") { check_columns_with(kExchange); }
GPU_TEST("columns: an exchange between wide slices") {
  check_columns_with({.threads = 128, .tile_bytes = 1024, .slice_bytes = 8192});
}
GPU_TEST("columns: an exchange with blocks that come late") {
  check_columns_with(exchange_with([](gpu::Tuning& tuning) { tuning.force_timeout = true; }));
}
GPU_TEST("columns: an exchange without clusters") {
  check_columns_with(exchange_with([](gpu::Tuning& tuning) { tuning.before_hopper = true; }));
}
GPU_TEST("columns: tiles that are longer than the ring") { check_columns_with(long_slices(1 << 20)); }
GPU_TEST("columns: an exchange between slices that are longer than the ring") { check_columns_with(long_slices()); }
GPU_TEST("columns: two passes") {
  check_columns_with({.threads = 64, .tile_bytes = 96, .two_pass = true, .slice_bytes = 1024});
}
GPU_TEST("columns: two passes over slices that are longer than the ring") {
  gpu::Tuning tuning = long_slices();
  tuning.two_pass = true;
  check_columns_with(tuning);
}

GPU_TEST("columns: hard input in an exchange and in two passes") {
  for (const gpu::Tuning& tuning : {kExchange, long_slices(), gpu::Tuning{.two_pass = true, .slice_bytes = 2048}}) {
    const TuningGuard scope(tuning);
    for (NormCase c : column_cases(DType::f32)) {
      NormInputs inputs = draw_inputs(c, Device::cuda());
      const Tensor unit = rand(c.shape, inputs.x.options()) * 2 - 1;
      const Tensor some = arange(c.shape.numel(), unit.options()).reshape(c.shape) < 1000;
      for (const Tensor& x :
           {unit * 3e38, unit + 10000, where(some, unit * 1e30, unit), where(some, unit * 1e-30, unit)}) {
        inputs.x = x;
        CHECK_MESSAGE(verify(c, inputs), c.text());
      }
      inputs.x = unit.clone();
      inputs.x.reshape(-1).slice(0, 0, 1).fill(kNan);
      if (c.masked) inputs.mask.fill(0);
      CHECK_MESSAGE(verify(c, inputs), c.text());
    }
  }
}

GPU_TEST("columns: LayerNorm over the channels keeps hard input in its pixel") {
  const Tensor x = tensor({{1e30, 40000, 7, kNan}, {-1e30, 40002, 7, 1}}, {.device = Device::cuda()});
  const Tensor y = layer_norm(x, 2, ones(2, x.options()), ones(2, x.options()), {.eps = 0, .dim = 0});
  CHECK(distance(y.slice(1, 0, 3), Values{2, 0, 1, 0, 2, 1}) < 1e-6);
  CHECK(std::isnan(values(y)[7]));
  const Tensors inputs = {randn({2, 3, 5}, x.options()), randn(3, x.options()), randn(3, x.options())};
  CHECK(gradcheck([](const Tensors& t) { return layer_norm(t[0], 3, t[1], t[2], {.dim = 1}); }, inputs, {.order = 2}));
}
