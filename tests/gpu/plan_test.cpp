// The launch plans need no GPU to check.
#include "cuda/norm/plan.hpp"

#include <numeric>
#include <random>

#include "tests/support/test.hpp"

using namespace norma::gpu;

namespace {

const std::array kDevices = {DeviceFacts{},                                             // H100
                             DeviceFacts{40, 16, 64 << 10, 64 << 10, 0, true, 75},      // T4
                             DeviceFacts{82, 16, 100 << 10, 99 << 10, 1024, true, 86},  // RTX 3090
                             DeviceFacts{2, 16, 64 << 10, 64 << 10, 0, false, 75}};

bool can_launch(const Plan& plan, const DeviceFacts& facts, int resident_threads) {
  const bool valid = plan.threads % 32 == 0 && plan.threads >= 32 && plan.threads <= kMaxThreads && plan.packs >= 1 &&
                     plan.blocks >= 1 && plan.shared_bytes <= facts.shared_per_block &&
                     (plan.slices == 1) == (plan.strategy == Strategy::whole);
  if (!valid || plan.strategy != Strategy::exchange) return valid;
  const int64_t each = ceil_div(plan.blocks, facts.processors);
  return facts.cooperative && plan.blocks % plan.slices == 0 && each <= facts.blocks_per_processor &&
         each * plan.threads <= resident_threads &&
         each * (plan.shared_bytes + facts.shared_reserved) <= facts.shared_per_processor;
}

bool covers(const RowPlan& plan, const Norm& norm, const Pass& pass) {
  const int element = size_of(norm.x_dtype);
  const int width = 16 / element;
  const int in_registers =
      packs_in_registers(register_arrays(pass.backward, norm.centred, norm.gated(), pass.from_output), element);
  const bool repeats = plan.teams * norm.width() % width == 0 && (!plan.per_element || plan.teams % norm.groups == 0);
  return plan.pieces * plan.team * plan.packs * width >=
             plan.segment + width - std::gcd<int64_t>(plan.segment, width) &&
         (!plan.per_element || plan.packs <= in_registers) && (!norm.gated() || plan.packs * width <= 64) &&
         (plan.teams == norm.rows() || repeats) && plan.stages > plan.lag && plan.stages <= 8 &&
         (plan.team == plan.threads || (plan.slices == 1 && plan.team <= 32 && 32 % plan.team == 0));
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
    const bool backward = below(2) == 0;
    const Pass pass{backward, backward && !norm.silu && below(4) == 0, backward && below(2) == 0,
                    1 + int(backward) + below(2)};
    const DeviceFacts& facts = kDevices[below(4)];
    Tuning tuned;
    if (below(2) == 0)
      tuned = {below(20), 32 * below(20), below(10), below(10), below(10) - 1, 16 * below(40), below(4) == 0};
    INFO("trial ", trial);
    if (norm.channels_last) {
      const ColumnPlan plan = plan_columns(norm, pass, facts, tuned);
      REQUIRE(can_launch(plan, facts, kMaxThreads));
      REQUIRE(covers(plan, norm));
    } else {
      const RowPlan plan = plan_rows(norm, pass, facts, tuned);
      REQUIRE(
          can_launch(plan, facts, resident_row_threads(plan.per_element, norm.gated() || norm.x_dtype == DType::f64)));
      REQUIRE(covers(plan, norm, pass));
    }
  }
}

CPU_TEST("plans: on an H100, rows up to 262144 wide are read once, with little scratch") {
  for (int64_t power = 8; power <= 262144; power *= 2) {
    for (const int64_t width : {power - 1, power, power + 1, 3 * power / 4, 5 * power / 8}) {
      const Norm norm{
          .samples = (int64_t{128} << 20) / width, .channels = width, .centred = true, .x_dtype = DType::bf16};
      const RowPlan plan = plan_rows(norm, {true, false, true, 2}, {}, {});
      INFO("width ", width);
      CHECK(plan_rows(norm, {}, {}, {}).strategy != Strategy::two_pass);
      CHECK(plan.strategy != Strategy::two_pass);
      CHECK(plan.partial_rows * width * 8 <= 32 << 20);
    }
  }
}
