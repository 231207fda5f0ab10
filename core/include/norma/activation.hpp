// The functions that a norm can apply to its result.
#pragma once

namespace norma {

/// The function that a norm applies to its result.
enum class Activation {
  none,  ///< The result stays as it is.
  silu,  ///< y · sigmoid(y).
  relu,  ///< max(y, 0).
};

}  // namespace norma
