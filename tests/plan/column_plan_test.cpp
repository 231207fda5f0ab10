#include "cuda/norm/plan/column_plan.hpp"

#include "tests/norms/draw.hpp"
#include "tests/plan/devices.hpp"

using namespace norma::gpu;

namespace {

Pass column_pass(bool backward, bool has_parameters = true) {
  return {backward, Saves::input, has_parameters, backward ? 2 : 1};
}

/// GroupNorm + SiLU in bf16, with 32 groups.
Norm image_norm(int64_t samples, int64_t channels, int64_t side) {
  return {.samples = samples,
          .groups = 32,
          .channels = channels / 32,
          .positions = side * side,
          .channels_last = true,
          .centred = true,
          .silu = true,
          .x_dtype = DType::bf16,
          .y_dtype = DType::bf16};
}

bool covers(const ColumnPlan& plan, const Norm& norm) {
  const ColumnTiling& tiling = plan.tiling;
  const int pack = kPackBytes / size_of(norm.x_dtype);
  const bool is_aligned = norm.all_channels() % pack == 0 && tiling.columns % pack == 0 &&
                          (tiling.chunks == 1 || norm.channels % pack == 0);
  const bool keeps_alignment = tiling.down >= norm.positions || tiling.down * norm.all_channels() % pack == 0;
  const int64_t width = tiling.chunks == 1 ? norm.channels : tiling.columns;
  return (tiling.tiles - 1) * tiling.groups + tiling.last_groups == norm.groups &&
         (tiling.bands - 1) * tiling.positions + tiling.last_positions == norm.positions &&
         (tiling.chunks - 1) * width + tiling.last_width == norm.channels && tiling.columns == tiling.groups * width &&
         (tiling.chunks == 1 || tiling.groups == 1) && (is_aligned || tiling.unaligned) && keeps_alignment &&
         tiling.across * pack >= tiling.columns + (tiling.unaligned ? pack - 1 : 0) &&
         tiling.down * plan.packs_per_thread >= tiling.positions && tiling.across * tiling.down <= plan.threads &&
         tiling.groups << tiling.log_group_lanes <= plan.threads;
}

bool finds_groups(const ColumnTiling& tiling, const Norm& norm) {
  const int last = tiling.columns - 1, first = std::max<int>(0, tiling.columns - static_cast<int>(norm.channels));
  const auto group_of = [&](int column) { return static_cast<int>(column * tiling.group_factor >> kGroupShift); };
  return group_of(last) == tiling.groups - 1 && group_of(first) == tiling.groups - 1;
}

bool has_ring(const ColumnPlan& plan, bool backward) {
  const ColumnRing& ring = plan.ring;
  const int in_flight = packs_in_flight(backward), used = std::min(ring.slots, plan.packs_per_thread);
  return in_flight <= ring.ahead && ring.ahead <= ring.slots &&
         (plan.strategy != Strategy::two_pass || ring.slots == in_flight) &&
         plan.shared_memory.ring_offset + used * ring.slot_bytes <= plan.shared_bytes;
}

bool can_run(const ColumnPlan& plan, const DeviceProperties& device) {
  const bool is_resident =
      plan.strategy != Strategy::multi_block || plan.slices <= int64_t{device.sm_count} * device.blocks_per_sm;
  const bool has_cluster = plan.strategy == Strategy::multi_block && device.code_version >= 90 && plan.slices <= 8;
  return can_launch(plan, device) && plan.threads <= kMaxSliceThreads && is_resident &&
         (!plan.exchange.in_cluster || has_cluster);
}

Norm draw_columns(Draw& draw) {
  Norm norm{draw.size(16), draw.size(10), draw.size(18), draw.size(18), true, draw.one_in(2)};
  norm.weight_per_position = norm.centred && draw.one_in(4);
  norm.silu = norm.centred && !norm.weight_per_position && draw.one_in(2);
  if (norm.weight_per_position) norm.channels = 1;
  norm.x_dtype = norm.y_dtype = draw.dtype();
  return norm;
}

}  // namespace

CPU_TEST("column plans: any problem, device and tuning gives a launch that fits and covers the tensor") {
  Draw draw;
  for (int trial = 0; trial < 50000; ++trial) {
    const Norm norm = draw_columns(draw);
    const Pass pass = column_pass(draw.one_in(2), !draw.one_in(4));
    const DeviceProperties& properties = kDevices[draw.below(kDevices.size())];
    Tuning tuned;
    if (draw.one_in(2)) {
      tuned = {.packs = draw.below(20),
               .threads = 32 * draw.below(40),
               .tile_bytes = 16 * draw.below(200),
               .two_pass = draw.one_in(4),
               .slice_bytes = 512 * draw.below(200)};
    }
    INFO("trial ", trial);
    const ColumnPlan plan = plan_columns({norm, pass, properties, tuned});
    REQUIRE(can_run(plan, properties));
    REQUIRE(finds_groups(plan.tiling, norm));
    REQUIRE(covers(plan, norm));
    REQUIRE(has_ring(plan, pass.backward));
  }
}

CPU_TEST("column plans: LayerNorm and L2Norm across an axis add up their sums in one order in any batch") {
  Draw draw;
  for (int trial = 0; trial < 5000; ++trial) {
    Norm norm = draw_columns(draw);
    norm.channels = 1;
    norm.weight_per_position = norm.centred;
    norm.silu = false;
    const DeviceProperties& properties = kCards[draw.below(kCards.size())].properties;
    const auto order_with = [&](int64_t samples) {
      norm.samples = samples;
      const ColumnPlan plan = plan_columns({norm, column_pass(false, norm.centred), properties});
      return std::tuple(plan.strategy, plan.tiling.positions, plan.tiling.down, plan.tiling.log_group_lanes,
                        plan.ring.slots);
    };
    INFO("trial ", trial);
    REQUIRE(order_with(1) == order_with(draw.size(16)));
  }
}

CPU_TEST("column plans: on every card, small images have a block for each tile") {
  for (const Card& card : kCards) {
    INFO(card.name);
    for (const bool backward : {false, true}) {
      const ColumnPlan plan = plan_columns({image_norm(4, 2560, 8), column_pass(backward), card.properties});
      CHECK(plan.strategy == Strategy::single_block);
    }
  }
}

CPU_TEST("column plans: on a card with clusters, each pass of a small BatchNorm is one launch") {
  const Norm norm{.groups = 256, .positions = 2048, .channels_last = true, .centred = true, .weight_per_group = true};
  for (const Card& card : kCards) {
    INFO(card.name);
    for (const bool backward : {false, true}) {
      const ColumnPlan plan = plan_columns({norm, column_pass(backward), card.properties});
      CHECK(plan.exchange.in_cluster == (card.properties.code_version >= 90));
    }
  }
}

CPU_TEST("column plans: on every card, a large tensor keeps at least three quarters of the SMs busy") {
  for (const Card& card : kCards) {
    for (const Norm& norm : {image_norm(1, 128, 1024), image_norm(1, 512, 256), image_norm(3, 640, 64),
                             image_norm(8, 960, 72), image_norm(32, 320, 64), image_norm(256, 2048, 7)}) {
      for (const bool backward : {false, true}) {
        INFO(card.name, ", ", norm.samples, " samples of ", norm.all_channels(), " channels, backward: ", backward);
        const int sms = card.properties.sm_count;
        const int64_t blocks = plan_columns({norm, column_pass(backward), card.properties}).blocks;
        CHECK(4 * blocks >= 3 * round_up(blocks, sms));
      }
    }
  }
}
