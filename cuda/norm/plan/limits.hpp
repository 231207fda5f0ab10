// What the norm kernels are compiled for. The kernels and the planners both read these, and no plan may pass them.
#pragma once

#include <algorithm>

#include "core/backend/norm.hpp"
#include "cuda/runtime/device_properties.hpp"

namespace norma::gpu {

/// The threads of a block, in the kernels that need 128 registers.
inline constexpr int kMaxThreads = 512;
/// The stages of a ring of rows.
inline constexpr int kMaxStages = 16;
/// The packs of a thread in a persistent row kernel, and the registers that it has for their columns.
inline constexpr int kMaxPersistentPacks = 4, kColumnRegisters = 80;

/// What a kernel may apply beyond the plain formulas.
enum class Extras { none, mask_or_silu };
/// The tensor that the backward pass reads beside dy.
enum class Saves { input, output };

/// What a row kernel may do around the norm; see backend::RowSteps. The last is compiled for LayerNorm, and
/// the others for RMSNorm, all in the form `plain`.
enum class Step { none, silu, gate, gate_first, rotary, scaled_add };

/// What decides the registers of a persistent row kernel.
struct PersistentKind {
  int element_bytes;
  bool centred, silu, from_output;
  Step step;
};

/// The most packs that a thread of a persistent row kernel holds. For each element it keeps in registers the
/// parameters, their gradients, what it takes to undo them or to redo the activation, and what a step needs.
constexpr int packs_in_registers(const PersistentKind& kind) {
  if (kind.step == Step::rotary) return 2;  // one in each half of the row
  const int parameters = kind.centred ? 2 : 1;
  const int arrays = 1 + parameters + (kind.from_output ? parameters : 0) +
                     (kind.silu || kind.step != Step::none ? 1 : 0) + (kind.step == Step::scaled_add ? 1 : 0);
  const int registers_per_pack = kPackBytes / std::min(kind.element_bytes, 4);
  return std::min(kColumnRegisters / (arrays * registers_per_pack), int{kMaxPersistentPacks});
}

/// The registers in which a thread of the forward pass awaits parameters. With more, the kernels spill.
inline constexpr int kParameterBytesAhead = 64;

/// The threads on an SM of a row kernel with short-lived blocks, which sets its limit of registers.
constexpr int resident_row_threads(int element_bytes) { return element_bytes == 8 ? 512 : 1024; }

}  // namespace norma::gpu
