// The rules for the ring of a persistent kernel.
#pragma once

#include <array>

#include "core/backend/scalar.hpp"
#include "cuda/primitives/ring_layout.hpp"
#include "cuda/runtime/device_properties.hpp"

namespace norma::gpu {

struct RingPolicy {
  /// The loads on their way to each SM that hide the memory's latency, from some compute capability on.
  struct InFlight {
    int compute_capability, bytes;
  };
  /// sm_90's comes from an experiment on an H100. The others scale it by the bandwidth for each SM of a T4, an A100, a
  /// B200 and an RTX 5090.
  std::array<InFlight, 5> in_flight = {
      {{0, 24 << 10}, {80, 48 << 10}, {90, 64 << 10}, {100, 128 << 10}, {120, 32 << 10}}};
  /// Shorter stretches of memory come sooner with cp.async.
  int min_bulk_bytes = 512;
};

inline constexpr RingPolicy kRingPolicy;

inline int bytes_in_flight(const DeviceProperties& device) {
  int bytes = 0;
  for (const RingPolicy::InFlight& entry : kRingPolicy.in_flight) {
    if (entry.compute_capability <= device.compute_capability) bytes = entry.bytes;
  }
  return bytes;
}

/// The fastest copies that the running code has for contiguous stretches of so many bytes.
inline Copies copies_for(const DeviceProperties& device, int64_t stretch_bytes) {
  if (device.code_version < 80) return Copies::plain;
  return device.code_version >= 90 && stretch_bytes >= kRingPolicy.min_bulk_bytes ? Copies::bulk : Copies::async;
}

/// A ring that starts at an offset of the block's shared memory.
inline RingLayout ring_at(int offset, Copies copies, int producers, int stages, int stage_bytes) {
  const int barriers = backend::round_up(offset, kBarrierBytes);
  return {copies,   producers,
          stages,   backend::round_up(stage_bytes, kLineBytes),
          barriers, backend::round_up(barriers + stages * kBarrierBytes, kLineBytes)};
}

}  // namespace norma::gpu
