#include "cuda/norm/plan/column_plan.hpp"

#include <random>

#include "tests/plan/devices.hpp"
#include "tests/support/test.hpp"

using namespace norma::gpu;

namespace {

bool covers(const ColumnPlan& plan, const Norm& norm) {
  const ColumnTiling& tiling = plan.tiling;
  const int64_t columns = tiling.groups_per_tile * norm.channels;
  return tiling.bands * tiling.threads_y * plan.packs_per_thread >= norm.positions && plan.packs_per_thread <= 32 &&
         tiling.chunks * tiling.threads_x * tiling.pack_size >= columns && columns % tiling.pack_size == 0 &&
         (tiling.chunks == 1 || tiling.groups_per_tile == 1) && tiling.threads_x * tiling.threads_y <= plan.threads &&
         tiling.groups_per_tile * tiling.lanes_per_group <= plan.threads;
}

}  // namespace

CPU_TEST("column plans: any problem, device and tuning gives a launch that fits and covers the tensor") {
  std::mt19937 random(7);
  const auto below = [&](int count) { return static_cast<int>(random() % count); };
  const auto size = [&](int bits) { return below(2) == 0 ? 1 << below(bits) : 1 + below(1 << below(bits)); };
  for (int trial = 0; trial < 50000; ++trial) {
    Norm norm{size(16), size(10), size(18), size(18), true, below(2) == 0};
    norm.x_dtype = norm.y_dtype = kFloats[below(4)];
    const bool backward = below(2) == 0;
    const Pass pass{backward, Saves::input, below(4) != 0, 1 + int(backward)};
    const DeviceProperties& properties = kDevices[below(4)];
    Tuning tuned;
    if (below(2) == 0) {
      tuned = {.packs = below(20), .threads = 32 * below(40), .tile_bytes = 16 * below(40), .two_pass = below(4) == 0};
    }
    INFO("trial ", trial);
    const ColumnPlan plan = plan_columns({norm, pass, properties, tuned});
    REQUIRE(can_launch(plan, properties));
    REQUIRE(covers(plan, norm));
  }
}
