// What the norm kernels are compiled for. The kernels and the planners both read these, and no plan may pass them.
#pragma once

#include <algorithm>

#include "core/backend/norm.hpp"
#include "cuda/runtime/device_properties.hpp"

namespace norma::gpu {

/// The threads of any block, and of one whose kernel needs 128 registers.
inline constexpr int kMaxBlockThreads = 1024, kMaxThreads = 512;
/// The stages of a ring of rows.
inline constexpr int kMaxStages = 5;
/// The packs of a thread in a persistent row kernel, and the registers that it has for their columns.
inline constexpr int kMaxPersistentPacks = 4, kColumnRegisters = 80;
/// The packs that a thread of the forward pass holds in registers are a power of two: as a rule, and at most.
inline constexpr int kUsualPacks = 4, kMostPacks = 8;

/// What a kernel may apply beyond the plain formulas.
enum class Extras { none, mask_or_silu };
/// The tensor that the backward pass reads beside dy.
enum class Saves { input, output };

/// What a row kernel may do around the norm; see backend::RowSteps. `scaled_add` and `gelu` are compiled for LayerNorm,
/// `add` for both norms, and the others for RMSNorm, all in the form `plain`. Only a forward pass of a 16-bit type
/// rounds. Only a backward pass of f32 rows has `add`, which writes the gradient of a 16-bit branch too, and only a
/// backward pass has `gelu`.
enum class Step { none, silu, gate, gate_first, rotary, scaled_add, round, add, gelu };

/// A rotation pairs one pack in each half of the row.
constexpr int usual_packs_with(Step step) { return step == Step::rotary ? 2 : kUsualPacks; }

/// What decides the registers of a persistent row kernel.
struct PersistentKind {
  int element_bytes;
  bool centred, silu, from_output;
  Step step;
  bool is_mixed;  // its y is narrower than its x
};

/// The most packs that a thread of a persistent row kernel holds, or 0 if it is not worth compiling. For each element
/// it has in registers the parameters, their gradients, what it takes to undo them or to redo a step, and if it `keeps`
/// them, x̂ and g.
constexpr int packs_in_registers(const PersistentKind& kind, bool keeps) {
  if (kind.step == Step::rotary) return 2;
  const int parameters = kind.centred ? 2 : 1;
  const int arrays = 1 + parameters + (kind.from_output ? parameters : 0) +
                     (kind.silu || kind.step != Step::none ? 1 : 0) +
                     (kind.step == Step::scaled_add ? (kind.is_mixed ? 2 : 1) : 0) + (keeps ? 2 : 0);
  const int registers_per_pack = kPackBytes / std::min(kind.element_bytes, 4);
  const int packs = std::min(kColumnRegisters / (arrays * registers_per_pack), int{kMaxPersistentPacks});
  if (!keeps) return packs;
  const int kept = 16 / registers_per_pack;  // with 16 elements, a row's reduction costs little beside them
  return packs >= kept ? kept : 0;
}

/// The registers in which a thread of the forward pass awaits parameters. With more, the kernels spill.
inline constexpr int kParameterBytesAhead = 64;

/// The threads on an SM of a row kernel that stages its rows, which sets its limit of registers. A kernel is `heavy` if
/// it has a mask, SiLU or parameters for each element, or is for several slices in backward.
constexpr int resident_row_threads(int element_bytes, bool heavy) {
  return element_bytes == 8 ? 512 : (heavy ? 768 : 1024);
}

}  // namespace norma::gpu
