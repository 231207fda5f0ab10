#include "core/backend/fault.hpp"

#include <utility>

#include "core/base/fail.hpp"

namespace norma::backend {

void throw_if_noted(Fault& fault) {
  if (fault.kind == Fault::Kind::none) return;
  const auto [kind, value, limit] = std::exchange(fault, {});
  if (kind == Fault::Kind::index) {
    fail("gather, scatter_add, one_hot, index_select or embedding: got index {}, but needs one in [0, {})", value,
         limit);
  }
  if (kind == Fault::Kind::label) {
    fail("cross_entropy: got label {}, but needs one in [0, {}) or ignore_index", value, limit);
  }
  fail(
      "layer_norm or rms_norm: weight + weight_offset is zero at index {}, but the backward pass of "
      "memory_efficient divides by it; turn memory_efficient off",
      value);
}

}  // namespace norma::backend
