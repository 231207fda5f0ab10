// Mixed precision for matrix products.
#pragma once

#include <norma/dtype.hpp>
#include <norma/export.hpp>

namespace norma {

/// While an Autocast lives, this thread's matrix products and convolutions run in its dtype, and its losses are f32 or
/// wider. Parameters and their gradients keep their own dtype, and f64 stays f64. If several are alive, the innermost
/// one applies.
class NORMA_API Autocast {
 public:
  /// Throws Error unless `dtype` is a floating-point dtype.
  [[nodiscard]] explicit Autocast(DType dtype);
  ~Autocast();
  Autocast(const Autocast&) = delete;
  Autocast& operator=(const Autocast&) = delete;
};

}  // namespace norma
