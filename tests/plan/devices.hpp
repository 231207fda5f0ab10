// The GPUs that the plans are checked for.
#pragma once

#include <array>

#include "cuda/norm/plan/plan.hpp"

namespace norma::gpu {

inline const std::array kDevices = {DeviceProperties{},                                             // H100
                                    DeviceProperties{40, 16, 64 << 10, 64 << 10, 0, true, 75},      // T4
                                    DeviceProperties{82, 16, 100 << 10, 99 << 10, 1024, true, 86},  // RTX 3090
                                    DeviceProperties{2, 16, 64 << 10, 64 << 10, 0, false, 75}};

inline bool can_launch(const Plan& plan, const DeviceProperties& properties) {
  return plan.threads % 32 == 0 && plan.threads >= 32 && plan.threads <= 1024 && plan.packs_per_thread >= 1 &&
         plan.blocks >= 1 && plan.shared_bytes <= properties.shared_per_block &&
         (plan.slices == 1) == (plan.strategy == Strategy::single_block);
}

}  // namespace norma::gpu
