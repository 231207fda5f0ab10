#include "tests/support/gpu_memory.hpp"
#include "tests/support/test.hpp"

namespace {

void check_many_groups(int64_t elements) {
  const auto samples = [&](int64_t each) { return elements / each + 3; };
  for (NormCase c : std::vector<NormCase>{
           {Kind::layer, {samples(4096), 4096}},
           {Kind::rms, {samples(131), 131}},
           {Kind::l2, {samples(1 << 20), 1 << 20}, -1},
           {Kind::l2, {samples(1 << 16), 1024, 64}, 1},
           {.kind = Kind::group, .shape = {samples(int64_t{64} * 3199), 64, 3199}, .arg = 64, .masked = true},
           {.kind = Kind::group,
           .shape = {samples(1 << 20), 32, 1 << 15},
           .arg = 4,
           .masked = true,
           .zero_padding = true},
           {.kind = Kind::group,
           .shape = {samples(1 << 20), 1 << 14, 64},
           .arg = 8,
           .channels_last = true,
           .masked = true}}) {
    c.dtype = DType::bf16;
    NormInputs inputs = draw_inputs(c, Device::cuda());
    if (c.masked) inputs.mask.slice(0, -1, INT64_MAX).slice(1, 0, 1000).fill(0);
    CHECK_MESSAGE(verify_samples(c, std::move(inputs), 5), c.text());
    empty_cache(Device::cuda());
  }
}

/// x and dy repeat a short run, so the results must repeat those of the run, up to a known factor.
void check_few_groups(int64_t elements) {
  const int64_t repeats = int64_t{1} << 16;
  const int64_t length = elements / repeats + 8;
  for (NormCase c : std::vector<NormCase>{{.kind = Kind::layer, .shape = {1, length}, .weight = false, .bias = false},
                                          {Kind::weight, {1, length}, 0},
                                          {Kind::weight, {length / 8, 8}, 1}}) {
    c.dtype = DType::bf16;
    const NormInputs inputs = draw_inputs(c, Device::cuda());
    const int axis = c.shape[0] == 1 ? 1 : 0;
    NormCase whole = c;
    whole.shape = c.shape.with(axis, c.shape[axis] * repeats);
    NormInputs repeated = inputs;
    for (Tensor* tensor : {&repeated.x, &repeated.dy})
      *tensor = tensor->reshape(-1).expand({repeats, -1}).reshape(whole.shape);
    NormOutputs out = run(whole, repeated);
    const double factor = c.kind == Kind::weight ? std::sqrt(repeats) : 1;
    for (Tensor* tensor : {&out.y, &out.dx}) *tensor = tensor->slice(axis, -c.shape[axis], INT64_MAX) * factor;
    if (out.dweight.defined()) out.dweight = out.dweight / factor;
    CHECK_MESSAGE(compare(c, inputs, out), whole.text());
    empty_cache(Device::cuda());
  }
}

}  // namespace

DEVICE_TEST_IN("-batches", "norms: batches of 21 sequences in f16 and bf16") {
  for (const DType dtype : {DType::f16, DType::bf16}) {
    for (const int64_t length : {349, 2048, 3341}) {
      for (const int64_t width : {512, 1024, 2048}) {
        // Drawing every row would take longer than the test. These pools make each pair of x and dy rows distinct.
        const auto rows_from_pool = [&](int64_t pool) {
          std::vector<int64_t> rows(21 * length);
          for (int64_t row = 0; row < std::ssize(rows); ++row) rows[row] = row % pool;
          return embedding(randn({pool, width}, {dtype, device}), from_vector(rows, {21, length}).to(device));
        };
        for (const Kind kind : {Kind::layer, Kind::rms}) {
          NormInputs inputs = draw_inputs({kind, {1, width}, 1, dtype}, device);
          inputs.x = rows_from_pool(1009);
          inputs.dy = rows_from_pool(997);
          const NormCase c{kind, inputs.x.shape(), 1, dtype};
          CHECK_MESSAGE(verify(c, inputs), c.text());
        }
      }
    }
  }
  empty_cache(device);
}

// On the CPU, such results bypass the cache, and such groups are shared between the threads.
DEVICE_TEST_IN("-batches", "norms: tensors of odd sizes that pass the caches") {
  for (const NormCase& c : std::vector<NormCase>{
           {Kind::layer, {43003, 101}},
           {Kind::layer, {2101, 4099}, 1, DType::bf16},
           {Kind::rms, {1401, 1501}, 1, DType::f64},
           {Kind::layer, {5, 1000003}},
           {.kind = Kind::layer, .shape = {4201, 1031}, .residual = DType::f32, .memory_efficient = true},
           {Kind::l2, {3, 3000017}, -1, DType::f16},
           {Kind::group, {70, 1290, 7, 7}, 5},
           {.kind = Kind::group, .shape = {2, 701, 3003}, .arg = 1, .channels_last = true, .masked = true},
           {Kind::weight, {1001, 4203}, 1}}) {
    CHECK_MESSAGE(verify(c, draw_inputs(c, device)), c.text());
  }
  empty_cache(device);
}

TEST_CASE("norms: past 2^31 elements" * doctest::test_suite("gpu-huge") * doctest::skip(!gpu_has_memory(30))) {
  check_many_groups(int64_t{1} << 31);
  check_few_groups(int64_t{1} << 31);
}

TEST_CASE("norms: past 2^32 elements" * doctest::test_suite("gpu-huge") * doctest::skip(!gpu_has_memory(60))) {
  check_many_groups(int64_t{1} << 32);
  check_few_groups(int64_t{1} << 32);
}
