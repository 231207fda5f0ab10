#pragma once

namespace norma::gpu {

// What all supported GPUs have in common.
inline constexpr int kWarpSize = 32;
/// The widest load or store of one thread.
inline constexpr int kPackBytes = 16;
/// The caches move sectors, and keep them in lines.
inline constexpr int kSectorBytes = 32, kLineBytes = 128;
/// A block's shared memory is rounded up to a multiple of this, or of half of it.
inline constexpr int kSharedAllocationUnit = 256;

/// A ThreadGroup's scratch in shared memory: two sets of two doubles for each of up to 32 warps. Reductions alternate
/// between the sets, so one barrier is enough.
inline constexpr int kThreadGroupSharedBytes = 2 * 32 * 16;

/// What a launch may depend on. The defaults are an H100's.
struct DeviceProperties {
  int sm_count = 132;
  int blocks_per_sm = 32;
  int shared_per_sm = 228 << 10;
  int shared_per_block = 227 << 10;
  int shared_reserved = 1 << 10;  // by the driver, for each block
  bool cooperative = true;
  /// The architecture that the running code was compiled for, which may be older than the GPU.
  int code_version = 90;
  int compute_capability = 90;  // of the GPU itself
  double bandwidth = 3.35e12;   // of its memory, in bytes a second
  int l2_bytes = 50 << 20;
};

}  // namespace norma::gpu
