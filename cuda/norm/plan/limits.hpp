// What the norm kernels are compiled for. The kernels and the planners both read these, and no plan may pass them.
#pragma once

#include <algorithm>

#include "core/backend/norm.hpp"
#include "cuda/runtime/device_properties.hpp"

namespace norma::gpu {

/// The threads of a block, in the kernels that need 128 registers.
inline constexpr int kMaxThreads = 512;
/// The rows that a persistent block may have on their way to shared memory.
inline constexpr int kMaxStages = 8;
/// The packs of a thread in the column kernels, which keep a bit of padding for each in one word.
inline constexpr int kMaxColumnPacks = 32;
/// The values that a group of columns has in shared memory: its statistics and weight, or its DxTerms.
inline constexpr int kValuesPerColumnGroup = 8;
/// The packs of a thread in the persistent kernel, and the registers that it has for their columns.
inline constexpr int kMaxPersistentPacks = 4, kColumnRegisters = 80;

/// What a kernel may apply beyond the plain formulas.
enum class Extras { none, mask_or_silu };
/// The tensor that the backward pass reads beside dy.
enum class Saves { input, output };

/// The most packs that a thread of the persistent kernel holds. For each element it keeps in registers the weight, the
/// gradients of weight and bias, and what it takes to undo those two or to redo the activation.
constexpr int packs_in_registers(int element_bytes, backend::Centre centre, Extras extras, Saves saves) {
  const int parameters = centre == backend::Centre::mean ? 2 : 1;
  const int arrays = 1 + parameters + (saves == Saves::output ? parameters : (extras == Extras::none ? 0 : 1));
  const int registers_per_pack = kPackBytes / std::min(element_bytes, 4);
  return std::min(kColumnRegisters / (arrays * registers_per_pack), int{kMaxPersistentPacks});
}

/// The threads on an SM of a row kernel with short-lived blocks, which sets its limit of registers.
constexpr int resident_row_threads(int element_bytes, bool has_unaligned_parameters) {
  if (element_bytes == 8) return 512;
  return has_unaligned_parameters ? 768 : 1024;
}

}  // namespace norma::gpu
