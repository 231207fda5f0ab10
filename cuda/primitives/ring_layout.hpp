// What the host decides about a Ring.
#pragma once

namespace norma::gpu {

/// How inputs get from global to shared memory.
enum class Copies {
  plain,  // through registers
  async,  // with cp.async, 16 bytes for each thread, from sm_80 on
  bulk,   // with cp.async.bulk, any multiple of 16 bytes for one thread, from sm_90 on
};

/// The size of a Barrier.
inline constexpr int kBarrierBytes = 8;

/// Where a ring is in the block's shared memory.
struct RingLayout {
  Copies copies = Copies::plain;
  int producers = 1;  // the warps that fill a stage
  int stages = 1, stage_bytes = 0;
  int barriers_offset = 0;  // of one for each stage
  int stages_offset = 0;

  constexpr int end() const { return stages_offset + stages * stage_bytes; }
};

}  // namespace norma::gpu
