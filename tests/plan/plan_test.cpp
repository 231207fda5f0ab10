// The launch plans need no GPU to check.
#include "cuda/norm/plan/plan.hpp"

#include <numeric>
#include <random>

#include "tests/norms/draw.hpp"
#include "tests/plan/devices.hpp"

using namespace norma::gpu;

namespace {

bool is_resident(const Plan& plan, const DeviceProperties& properties) {
  const int64_t each = ceil_div(plan.blocks, properties.sm_count);
  return properties.cooperative && plan.blocks % plan.slices == 0 && each <= properties.blocks_per_sm &&
         each * plan.threads <= 1024 &&
         each * (plan.shared_bytes + properties.shared_reserved) <= properties.shared_per_sm;
}

/// For the kernels that have no chunks.
bool threads_cover(const RowPlan& plan, const Norm& norm) {
  const RowTiling& tiling = plan.tiling;
  const int pack = 16 / size_of(norm.x_dtype);
  const int64_t head = pack - std::gcd<int64_t>(norm.width(), pack);
  const bool is_alone = tiling.rows_per_block == 1;
  return plan.slices * tiling.threads_per_row * plan.packs_per_thread * pack >= norm.width() + head &&
         plan.group_batches * tiling.rows_per_block * plan.persistent.steps >= norm.rows() &&
         (32 % tiling.threads_per_row == 0 ||
          (tiling.threads_per_row % 32 == 0 &&
           (is_alone || plan.persistent.enabled || plan.parameters.sums_by_column))) &&
         (plan.slices == 1 || (is_alone && plan.persistent.enabled));
}

bool chunks_cover(const RowPlan& plan, const Norm& norm) {
  const RowTiling& tiling = plan.tiling;
  const int pack = 16 / size_of(norm.x_dtype);
  const int64_t head = tiling.by_element ? 0 : pack - std::gcd<int64_t>(tiling.segment_size, pack);
  const bool whole_warps = tiling.threads_per_row % 32 == 0 &&
                           (tiling.warp_steps == 1 || (tiling.threads_per_row == 32 && plan.slices == 1));
  return tiling.chunks_per_segment * tiling.chunk_size >= tiling.segment_size + head &&
         tiling.lanes_per_chunk * plan.packs_per_thread * pack >= tiling.chunk_size &&
         plan.slices * tiling.threads_per_row >= tiling.segments * tiling.chunks_per_segment * tiling.lanes_per_chunk &&
         (tiling.chunks_per_segment == 1 || tiling.lanes_per_chunk == 32) &&
         plan.group_batches * tiling.rows_per_block * tiling.warp_steps >= norm.rows() &&
         (plan.slices == 1 ? whole_warps || 32 % tiling.threads_per_row == 0
                           : whole_warps && tiling.rows_per_block == 1);
}

bool can_persist(const RowPlan& plan, const Norm& norm, const Pass& pass, const DeviceProperties& properties) {
  const Persistent& persistent = plan.persistent;
  const int in_registers = packs_in_registers(
      {size_of(norm.x_dtype), norm.centred, norm.silu, pass.saves == Saves::output, pass.step}, persistent.keeps);
  const bool exchanges = plan.strategy == Strategy::multi_block;
  return plan.packs_per_thread <= in_registers && plan.threads <= kMaxThreads &&
         persistent.row_stride % norm.groups == 0 &&
         (persistent.steps == 1 || persistent.row_stride * norm.width() * size_of(norm.x_dtype) % 16 == 0) &&
         persistent.row_stride * persistent.steps >= persistent.run_length && persistent.stages > persistent.lag &&
         persistent.stages <= kMaxStages && exchanges == (persistent.lag > 0) &&
         (!exchanges || is_resident(plan, properties));
}

/// A pass of a norm with parameters and no residual.
Pass usual_pass(bool backward) {
  return {.backward = backward, .has_parameters = true, .input_count = backward ? 2 : 1};
}

}  // namespace

CPU_TEST("plans: any problem, device and tuning gives a launch that fits and covers the tensor") {
  Draw draw;
  for (int trial = 0; trial < 100000; ++trial) {
    Norm norm{draw.size(16), draw.size(10), draw.size(18), draw.size(18), false, draw.below(2) == 0};
    norm.silu = norm.centred && draw.below(2) == 0;
    norm.x_dtype = draw.dtype();
    norm.y_dtype = norm.x_dtype;
    const bool backward = draw.below(2) == 0;
    const Pass pass{backward, backward && !norm.silu && draw.below(4) == 0 ? Saves::output : Saves::input,
                    draw.below(4) != 0, 1 + int(backward) + draw.below(2)};
    const DeviceProperties& properties = kDevices[draw.below(kDevices.size())];
    Tuning tuned;
    if (draw.below(2) == 0)
      tuned = {draw.below(20), 32 * draw.below(40), draw.below(40),    draw.below(10),
               draw.below(10), 16 * draw.below(40), draw.below(4) == 0};
    INFO("trial ", trial);
    const RowPlan plan = plan_rows({norm, pass, properties, tuned});
    REQUIRE(can_launch(plan, properties));
    REQUIRE((plan.tiling.pack_stride != 0 ? threads_cover : chunks_cover)(plan, norm));
    if (plan.persistent.enabled) REQUIRE(can_persist(plan, norm, pass, properties));
  }
}

CPU_TEST("plans: on an H100, the scratch of a row norm is under 32 MiB or a twentieth of x") {
  std::mt19937 random(11);
  const auto size = [&](int bits) {
    const unsigned limit = 2U << random() % bits;
    return 1 + static_cast<int64_t>(random() % limit);
  };
  for (int trial = 0; trial < 100000; ++trial) {
    Norm norm{.samples = size(24), .channels = 1 + size(24), .centred = trial % 2 == 0};
    norm.x_dtype = norm.y_dtype = kFloats[trial / 2 % 4];
    const int64_t element = size_of(norm.x_dtype);
    const int64_t bytes = norm.rows() * norm.width() * element;
    if (bytes > int64_t{1} << 34) continue;
    const int64_t wide = std::max<int64_t>(4, element);
    const int64_t parameters = norm.centred ? 2 : 1;
    for (const bool backward : {false, true}) {
      const RowPlan plan = plan_rows({norm, usual_pass(backward)});
      const bool has_partials = backward && !plan.parameters.sums_by_column && plan.parameters.sums.rows > 1;
      const int64_t parts = plan.slices > 1 ? norm.rows() * plan.slices * (backward ? 2 : 5) * wide : 0;
      const int64_t partials = has_partials ? plan.parameters.sums.rows * plan.parameters.sums.count * wide : 0;
      const int64_t scratch = parts + parameters * partials;
      INFO("trial ", trial, ": ", norm.samples, " by ", norm.channels, ", backward: ", backward);
      REQUIRE(scratch <= std::max<int64_t>(32 << 20, bytes / 20));
    }
  }
}

CPU_TEST("plans: on an H100, rows up to 262144 wide are read once") {
  for (int64_t power = 8; power <= 262144; power *= 2) {
    for (const int64_t width : {power - 1, power, power + 1, 3 * power / 4, 5 * power / 8}) {
      const Norm norm{
          .samples = (int64_t{128} << 20) / width, .channels = width, .centred = true, .x_dtype = DType::bf16};
      const RowPlan plan = plan_rows({norm, usual_pass(true)});
      INFO("width ", width);
      CHECK(plan_rows({norm, usual_pass(false)}).strategy != Strategy::two_pass);
      CHECK(plan.strategy != Strategy::two_pass);
    }
  }
}

CPU_TEST("plans: faster memory gets more loads in flight, and a shorter step") {
  const Norm norm{
      .samples = 1 << 16, .channels = 4096, .centred = true, .x_dtype = DType::bf16, .y_dtype = DType::bf16};
  const auto plan_for = [&](std::string_view name) {
    return plan_rows({norm, usual_pass(true), std::ranges::find(kCards, name, &Card::name)->properties}).persistent;
  };
  CHECK(plan_for("b200").stages > plan_for("a100").stages);
  CHECK(plan_for("h200").step_nanoseconds < plan_for("h100").step_nanoseconds);
  CHECK(plan_for("rtx5090").step_nanoseconds > 0);
  CHECK(plan_for("l4").step_nanoseconds == 0);
}

CPU_TEST("plans: on each card, the order of a row's sums does not depend on the batch") {
  for (const Card& card : kCards) {
    for (int64_t width = 8; width <= 32768; width += 8) {
      const auto order_with = [&](int64_t rows) {
        const RowPlan plan = plan_rows({{.samples = rows, .channels = width}, usual_pass(false), card.properties});
        return std::tuple(plan.form, plan.packs_per_thread << plan.in_registers.spread, plan.tiling.pack_stride,
                          plan.tiling.chunk_size, plan.tiling.threads_per_row * plan.packs_per_thread, plan.slices);
      };
      INFO(card.name, ", width ", width);
      REQUIRE(order_with(1) == order_with(1 << 20));
    }
  }
}
