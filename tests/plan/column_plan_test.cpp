#include "cuda/norm/plan/column_plan.hpp"

#include "tests/norms/draw.hpp"
#include "tests/plan/devices.hpp"

using namespace norma::gpu;

namespace {

bool covers(const ColumnPlan& plan, const Norm& norm) {
  const ColumnTiling& tiling = plan.tiling;
  const int element = size_of(norm.x_dtype), pack = kPackBytes / element;
  const bool is_aligned = norm.all_channels() % pack == 0 && tiling.columns % pack == 0 &&
                          (tiling.chunks == 1 || norm.channels % pack == 0);
  const bool keeps_alignment = tiling.threads_y >= norm.positions || tiling.threads_y * norm.all_channels() % pack == 0;
  return tiling.tiles * tiling.groups >= norm.groups && tiling.bands * tiling.positions >= norm.positions &&
         tiling.chunks * tiling.columns >= tiling.groups * norm.channels &&
         (tiling.chunks == 1 || tiling.groups == 1) && (is_aligned || tiling.unaligned) && keeps_alignment &&
         tiling.packs * pack >= tiling.columns + (tiling.unaligned ? pack - 1 : 0) &&
         tiling.threads_x * columns_per_thread(element) == tiling.packs * pack && tiling.threads_y >= 1 &&
         tiling.threads_x * tiling.threads_y <= tiling.threads &&
         tiling.groups * tiling.lanes_per_group <= tiling.threads &&
         (!norm.weight_per_position || (kWarpSize % tiling.threads_x == 0 && tiling.threads_x >= 2 * kPositionBatch));
}

bool finds_groups(const ColumnTiling& tiling, const Norm& norm) {
  const int last = tiling.columns - 1, first = std::max<int>(0, tiling.columns - static_cast<int>(norm.channels));
  const auto group_of = [&](int column) { return static_cast<int>(column * tiling.group_factor >> kGroupShift); };
  return group_of(last) == tiling.groups - 1 && group_of(first) == tiling.groups - 1;
}

bool can_run(const ColumnPlan& plan, const DeviceProperties& device) {
  const bool is_resident =
      plan.strategy != Strategy::multi_block || plan.slices <= int64_t{device.sm_count} * device.blocks_per_sm;
  return can_launch(plan, device) && plan.threads <= kMaxSliceThreads && is_resident;
}

}  // namespace

CPU_TEST("column plans: any problem, device and tuning gives a launch that fits and covers the tensor") {
  Draw draw;
  for (int trial = 0; trial < 50000; ++trial) {
    Norm norm{draw.size(16), draw.size(10), draw.size(18), draw.size(18), true, draw.below(2) == 0};
    norm.weight_per_position = norm.centred && draw.below(4) == 0;
    if (norm.weight_per_position) norm.channels = 1;
    norm.x_dtype = norm.y_dtype = draw.dtype();
    const bool backward = draw.below(2) == 0;
    const Pass pass{backward, Saves::input, draw.below(4) != 0, 1 + int(backward)};
    const DeviceProperties& properties = kDevices[draw.below(kDevices.size())];
    Tuning tuned;
    if (draw.below(2) == 0) {
      tuned = {.packs = draw.below(20),
               .threads = 32 * draw.below(40),
               .tile_bytes = 16 * draw.below(200),
               .two_pass = draw.below(4) == 0,
               .slice_bytes = 512 * draw.below(200)};
    }
    INFO("trial ", trial);
    const ColumnPlan plan = plan_columns({norm, pass, properties, tuned});
    REQUIRE(can_run(plan, properties));
    REQUIRE(finds_groups(plan.tiling, norm));
    REQUIRE(covers(plan, norm));
  }
}

CPU_TEST("column plans: on an H100, 32 groups of 128 to 2560 channels at 64 by 64 positions are read once") {
  for (int64_t channels = 4; channels <= 80; ++channels) {
    const Norm norm{32, 32, channels, 4096, true, true};
    for (const int inputs : {1, 2}) {
      INFO(channels, " channels in a group");
      CHECK(plan_columns({norm, {.backward = inputs == 2, .input_count = inputs}}).strategy != Strategy::two_pass);
    }
  }
}
