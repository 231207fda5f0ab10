// Each path of the norm kernels, forced on small input. These are also the tests to run under compute-sanitizer.
#include "cuda/norm/plan/plan.hpp"
#include "cuda/runtime/context.hpp"
#include "tests/gpu/tuning.hpp"
#include "tests/norms/table.hpp"
#include "tests/support/guards.hpp"

namespace {

void check_with(const gpu::Tuning& tuning, std::initializer_list<int64_t> widths, int64_t samples) {
  GuardBytes guards(Device::cuda());
  const TuningGuard scope(tuning);
  std::size_t turn = 0;
  for (const int64_t width : widths) {
    for (NormCase c : layouts(kFloats[++turn % 4], width, samples)) {
      c.mean = turn % 2 == 0 ? 100 : 0.5;  // the first guess of the mean is wrong, or good enough
      CHECK_MESSAGE(verify(c, draw_inputs(c, Device::cuda())), c.text());
    }
  }
}

}  // namespace

GPU_TEST("strategies: the usual choices") { check_with({}, {5, 96, 1027, 6000, 20000}, 5); }
GPU_TEST("strategies: a small backward pass in one launch") {
  check_with({}, {8, 1152, 40, 3080, 16384, 8192, 64, 768}, 3);
  check_with({}, {24, 512, 1032, 8}, 333);
}
GPU_TEST("strategies: rows of one block with unequal steps") { check_with({.steps = 3}, {777, 1031, 1501, 999}, 7); }
GPU_TEST("strategies: several rows for each thread") {
  check_with({.packs = 8, .stages = 3, .steps = 4}, {24, 13, 777, 200}, 70);
}
GPU_TEST("strategies: one lane for each chunk") {
  check_with({.packs = 4, .lanes_per_chunk = 1, .steps = 2}, {32, 3, 21, 16}, 300);
}
GPU_TEST("strategies: several rows of several warps") {
  check_with({.packs = 2, .threads = 384}, {1100, 384, 768}, 11);
}
GPU_TEST("strategies: a long ring, with pacing") {
  check_with({.steps = 13, .pace = 1}, {8, 131, 1024, 2560, 9, 96}, 41);
}
GPU_TEST("strategies: without clusters") {
  check_with({.steps = 5, .before_hopper = true}, {1000, 33001, 129, 20480}, 11);
  check_with({.packs = 1, .threads = 64, .before_hopper = true}, {1201, 1024, 1999, 600}, 5);
}
GPU_TEST("strategies: each count of packs in registers") {
  for (const int packs : {2, 3, 4, 8})
    check_with({.packs = packs, .steps = 3}, {1152, 8, 4104, 40, 768, 192, 2880, 64}, 9);
}
GPU_TEST("strategies: the partial gradients of a whole wave") { check_with({.steps = 2}, {1000, 72, 2056, 520}, 1100); }
GPU_TEST("strategies: one thread for each row") { check_with({.packs = 8, .steps = 3}, {9, 3, 23, 14, 65}, 700); }
GPU_TEST("strategies: one stage") { check_with({.stages = 1, .steps = 3}, {777, 64, 9}, 26); }
GPU_TEST("strategies: exchange between resident blocks") {
  check_with({.packs = 1, .threads = 64, .steps = 6}, {1201, 1024, 1999, 600}, 23);
}
GPU_TEST("strategies: exchange in several waves") {
  check_with({.packs = 1, .threads = 128, .stages = 2, .steps = 2}, {5000, 4097}, 151);
}
GPU_TEST("strategies: exchange with blocks that come late") {
  check_with({.packs = 1, .threads = 64, .force_timeout = true}, {2000, 1024, 777, 1501}, 9);
}
GPU_TEST("strategies: two passes") {
  check_with({.packs = 2, .threads = 64, .steps = 3, .two_pass = true}, {1201, 4096, 2999, 600}, 19);
}
GPU_TEST("strategies: without cp.async") { check_with({.plain_copies = true}, {7, 1000, 33001, 129}, 3); }

GPU_TEST("strategies: a few huge unaligned rows keep no partial gradients") {
  const NormCase c{Kind::layer, {9, 600001}, 1, DType::bf16};
  const backend::Norm norm{.samples = 9, .channels = 600001, .centred = true, .x_dtype = DType::bf16};
  const gpu::Pass pass{.backward = true, .has_parameters = true, .input_count = 2};
  CHECK(gpu::plan_rows({norm, pass, gpu::Context::of(0).properties()}).parameters.sums_by_column);
  CHECK(verify(c, draw_inputs(c, Device::cuda())));
}

GPU_TEST("plans: both sides of each width at which a row plan changes its kind") {
  const gpu::DeviceProperties properties = gpu::Context::of(0).properties();
  int boundaries = 0;
  for (const DType dtype : {DType::bf16, DType::f32}) {
    for (const Kind kind : {Kind::layer, Kind::l2}) {
      const auto kind_at = [&](int64_t width) {
        backend::Norm norm{.samples = 3, .centred = kind == Kind::layer, .x_dtype = dtype};
        (kind == Kind::layer ? norm.channels : norm.positions) = width;
        const gpu::RowPlan forward = gpu::plan_rows({norm, {.has_parameters = norm.centred}, properties});
        const gpu::RowPlan backward =
            gpu::plan_rows({norm, {.backward = true, .has_parameters = norm.centred, .input_count = 2}, properties});
        return std::tuple(forward.strategy, backward.strategy, std::min(forward.tiling.threads_per_row, 64),
                          std::min(backward.tiling.threads_per_row, 64));
      };
      int found = 0;
      for (int64_t width = 8; width < 1 << 23 && found < 12; width += std::max<int64_t>(8, width / 4096 / 8 * 8)) {
        const int64_t next = width + std::max<int64_t>(8, width / 4096 / 8 * 8);
        if (kind_at(width) == kind_at(next)) continue;
        ++boundaries;
        ++found;
        for (const int64_t side : {width, next}) {
          const NormCase c{kind, {3, side}, 1, dtype};
          CHECK_MESSAGE(verify(c, draw_inputs(c, Device::cuda())), c.text());
        }
      }
    }
  }
  CHECK(boundaries >= 24);
}
