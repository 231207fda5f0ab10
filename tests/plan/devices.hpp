// The GPUs that the plans are checked and explained for. The library has no such table: it asks the device.
#pragma once

#include <array>
#include <string_view>

#include "cuda/norm/plan/plan.hpp"

namespace norma::gpu {

struct Card {
  std::string_view name;
  DeviceProperties properties;
};

inline constexpr std::array kCards = {
    Card{"h100", {}},
    Card{"h200", {.bandwidth = 4.8e12, .l2_bytes = 60 << 20}},
    Card{"t4", {40, 16, 64 << 10, 64 << 10, 0, true, 75, 75, 0.32e12, 4 << 20}},
    Card{"a100", {108, 32, 164 << 10, 163 << 10, 1024, true, 80, 80, 2.04e12, 40 << 20}},
    Card{"l4", {58, 24, 100 << 10, 99 << 10, 1024, true, 89, 89, 0.3e12, 48 << 20}},
    Card{"b200", {148, 32, 228 << 10, 227 << 10, 1024, true, 100, 100, 7.7e12, 126 << 20}},
    Card{"rtx5090", {170, 24, 100 << 10, 99 << 10, 1024, true, 120, 120, 1.79e12, 96 << 20}}};

/// The cards, and a small part of one, which has no cooperative launch.
inline constexpr auto kDevices = [] {
  std::array<DeviceProperties, kCards.size() + 1> devices;
  for (std::size_t i = 0; i < kCards.size(); ++i) devices[i] = kCards[i].properties;
  devices.back() = {2, 16, 64 << 10, 64 << 10, 0, false, 75, 75, 0.32e12, 4 << 20};
  return devices;
}();

inline bool can_launch(const Plan& plan, const DeviceProperties& properties) {
  return plan.threads % 32 == 0 && plan.threads >= 32 && plan.threads <= 1024 && plan.packs_per_thread >= 1 &&
         plan.blocks >= 1 && plan.shared_bytes <= properties.shared_per_block &&
         (plan.slices == 1) == (plan.strategy == Strategy::single_block);
}

}  // namespace norma::gpu
