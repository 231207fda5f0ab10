#pragma once

#include <norma/dtype.hpp>
#include <norma/export.hpp>

namespace norma {

/// While it lives, this thread's matrix products run in `dtype`, and its losses are f32 or wider. Parameters and
/// their gradients keep their own dtype, and f64 stays f64. The innermost one counts.
class NORMA_API Autocast {
 public:
  [[nodiscard]] explicit Autocast(DType dtype);
  ~Autocast();
  Autocast(const Autocast&) = delete;
  Autocast& operator=(const Autocast&) = delete;
};

}  // namespace norma
