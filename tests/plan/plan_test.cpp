// The launch plans need no GPU to check.
#include "cuda/norm/plan/plan.hpp"

#include <numeric>
#include <random>

#include "tests/support/test.hpp"

using namespace norma::gpu;

namespace {

const std::array kDevices = {DeviceProperties{},                                             // H100
                             DeviceProperties{40, 16, 64 << 10, 64 << 10, 0, true, 75},      // T4
                             DeviceProperties{82, 16, 100 << 10, 99 << 10, 1024, true, 86},  // RTX 3090
                             DeviceProperties{2, 16, 64 << 10, 64 << 10, 0, false, 75}};

bool can_launch(const Plan& plan, const DeviceProperties& properties) {
  return plan.threads % 32 == 0 && plan.threads >= 32 && plan.threads <= 1024 && plan.packs >= 1 && plan.blocks >= 1 &&
         plan.shared_bytes <= properties.shared_per_block && (plan.slices == 1) == (plan.strategy == Strategy::whole);
}

bool is_resident(const Plan& plan, const DeviceProperties& properties) {
  const int64_t each = ceil_div(plan.blocks, properties.sm_count);
  return properties.cooperative && plan.blocks % plan.slices == 0 && each <= properties.blocks_per_sm &&
         each * plan.threads <= 1024 &&
         each * (plan.shared_bytes + properties.shared_reserved) <= properties.shared_per_sm;
}

bool covers(const RowPlan& plan, const Norm& norm) {
  const int pack = 16 / size_of(norm.x_dtype);
  const int64_t head = pack - std::gcd<int64_t>(plan.segment, pack);
  const bool whole_warps = plan.team % 32 == 0 && (plan.warp_steps == 1 || (plan.team == 32 && plan.slices == 1));
  return plan.pieces * plan.piece >= plan.segment + head && plan.crew * plan.packs * pack >= plan.piece &&
         plan.slices * plan.team >= plan.segments * plan.pieces * plan.crew && (plan.pieces == 1 || plan.crew == 32) &&
         plan.bundles * plan.teams * plan.warp_steps >= plan.sweep && plan.sweep * plan.steps >= norm.rows() &&
         (plan.slices == 1 ? whole_warps || 32 % plan.team == 0 : whole_warps && plan.teams == 1);
}

bool can_loop(const RowPlan& plan, const Norm& norm, const Pass& pass, const DeviceProperties& properties) {
  const int element = size_of(norm.x_dtype);
  const bool repeats = plan.sweep * norm.width() * element % 16 == 0 && plan.sweep % norm.groups == 0;
  return plan.packs <= packs_in_registers(element, norm.centred, norm.has_mask_or_silu(), pass.from_output) &&
         plan.threads <= kMaxThreads && (plan.sweep == norm.rows() || repeats) && plan.stages > plan.lag &&
         plan.stages <= 8 && (plan.strategy != Strategy::exchange || is_resident(plan, properties));
}

bool covers(const ColumnPlan& plan, const Norm& norm) {
  return plan.bands * plan.height * plan.packs >= norm.positions && plan.packs <= 32 &&
         plan.pieces * plan.lanes * plan.width >= plan.tile_groups * norm.channels &&
         plan.tile_groups * norm.channels % plan.width == 0 && (plan.pieces == 1 || plan.tile_groups == 1) &&
         plan.lanes * plan.height <= plan.threads && plan.tile_groups * plan.group_team <= plan.threads;
}

}  // namespace

CPU_TEST("plans: any problem, device and tuning gives a launch that fits and covers the tensor") {
  std::mt19937 random(7);
  const auto below = [&](int count) { return static_cast<int>(random() % count); };
  const auto size = [&](int bits) { return below(2) == 0 ? 1 << below(bits) : 1 + below(1 << below(bits)); };
  for (int trial = 0; trial < 100000; ++trial) {
    Norm norm{size(16), size(10), size(18), size(18), below(2) == 0, below(2) == 0};
    norm.silu = norm.centred && below(2) == 0;
    norm.x_dtype = kFloats[below(4)];
    norm.y_dtype = norm.x_dtype;
    const bool backward = below(2) == 0;
    const Pass pass{backward, backward && !norm.silu && below(4) == 0, below(4) != 0, 1 + int(backward) + below(2)};
    const DeviceProperties& properties = kDevices[below(4)];
    Tuning tuned;
    if (below(2) == 0)
      tuned = {below(20), 32 * below(40), below(40), below(10), below(10), 16 * below(40), below(4) == 0};
    INFO("trial ", trial);
    if (norm.channels_last) {
      const ColumnPlan plan = plan_columns(norm, pass, properties, tuned);
      REQUIRE(can_launch(plan, properties));
      REQUIRE(covers(plan, norm));
    } else {
      const RowPlan plan = plan_rows(norm, pass, properties, tuned);
      REQUIRE(can_launch(plan, properties));
      REQUIRE(covers(plan, norm));
      if (plan.loops) REQUIRE(can_loop(plan, norm, pass, properties));
    }
  }
}

CPU_TEST("plans: on an H100, the scratch of a row norm is under 32 MiB or a twentieth of x") {
  std::mt19937 random(11);
  const auto size = [&](int bits) { return 1 + static_cast<int64_t>(random() % (2U << random() % bits)); };
  for (int trial = 0; trial < 20000; ++trial) {
    Norm norm{.samples = size(24), .channels = 1 + size(24), .centred = trial % 2 == 0};
    norm.x_dtype = norm.y_dtype = kFloats[trial / 2 % 4];
    const int64_t element = size_of(norm.x_dtype);
    const int64_t bytes = norm.rows() * norm.width() * element;
    if (bytes > int64_t{1} << 34) continue;
    const int64_t wide = std::max<int64_t>(4, element);
    const int64_t parameters = norm.centred ? 2 : 1;
    for (const bool backward : {false, true}) {
      const RowPlan plan = plan_rows(norm, {backward, false, true, backward ? 2 : 1}, {}, {});
      const bool has_partials = backward && !plan.column_sums && plan.sums.rows > 1;
      const int64_t parts = plan.slices > 1 ? norm.rows() * plan.slices * (backward ? 2 : 5) * wide : 0;
      const int64_t partials = has_partials ? plan.sums.rows * plan.sums.count * wide : 0;
      const int64_t scratch = parts + parameters * (partials + plan.shifted_pitch * 16 / element * wide);
      INFO("trial ", trial, ": ", norm.samples, " by ", norm.channels, backward ? ", backward" : ", forward");
      REQUIRE(scratch <= std::max<int64_t>(32 << 20, bytes / 20));
    }
  }
}

CPU_TEST("plans: on an H100, rows up to 262144 wide are read once") {
  for (int64_t power = 8; power <= 262144; power *= 2) {
    for (const int64_t width : {power - 1, power, power + 1, 3 * power / 4, 5 * power / 8}) {
      const Norm norm{
          .samples = (int64_t{128} << 20) / width, .channels = width, .centred = true, .x_dtype = DType::bf16};
      const RowPlan plan = plan_rows(norm, {true, false, true, 2}, {}, {});
      INFO("width ", width);
      CHECK(plan_rows(norm, {false, false, true, 1}, {}, {}).strategy != Strategy::two_pass);
      CHECK(plan.strategy != Strategy::two_pass);
    }
  }
}
