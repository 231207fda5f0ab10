// Checks of a function's gradients against finite differences.
//
// In a doctest test, `CHECK(gradcheck(layer, x))` prints the report when it fails.
#pragma once

#include <functional>
#include <iosfwd>
#include <norma/export.hpp>
#include <norma/tensor.hpp>
#include <string>
#include <vector>

namespace norma {

/// A derivative passes if it differs from the numeric one by at most atol + rtol·|numeric|, plus the numeric one's
/// uncertainty. If that uncertainty is too large to tell right from wrong, the check says so and fails.
struct GradcheckOptions {
  double step = 1e-6;  ///< The step of the central differences. Others are tried where it leaves doubt.
  double atol = 1e-8;  ///< The absolute tolerance.
  double rtol = 1e-5;  ///< The relative tolerance.
  int order = 1;       ///< With 2, it also checks the gradients of the gradients, with respect to dy too.
  /// A layer is checked a second time, with each parameter moved by up to this share of its size. With 0, it is not.
  double perturbation = 0.5;
};

/// The outcome of a gradient check.
struct GradcheckReport {
  /// Whether the check passed.
  explicit operator bool() const { return worst <= 1; }
  double worst = 0;     ///< The largest error, as a share of its tolerance.
  std::string message;  ///< Where that error is, with the analytic and the numeric value, or why the check cannot tell.
};

/// Prints whether the check passed, and its largest error.
NORMA_API std::ostream& operator<<(std::ostream& out, const GradcheckReport& report);

namespace detail {
using TensorFunction = std::function<Tensor(const std::vector<Tensor>&)>;
/// The tensors that a layer reads by itself, by name.
struct CheckedLayer {
  StateDict parameters;                // contiguous f64 leaves, which the check may change
  std::function<StateDict()> buffers;  // as they are now
};
/// `layer` is null for a plain function.
NORMA_API GradcheckReport check_gradients(const TensorFunction& function, const std::vector<Tensor>& inputs,
                                          const CheckedLayer* layer, const GradcheckOptions& options);
}  // namespace detail

/// Checks the gradient of every floating-point input of `function`, which maps a `const std::vector<Tensor>&` to a
/// Tensor. It works on f64 copies on the inputs' device, and leaves the inputs as they were. Up to 256 input and output
/// elements it compares the whole Jacobian, and beyond that random directions. Every call of `function` draws the same
/// random numbers. Throws Error if the result is not f64.
template <class Function>
GradcheckReport gradcheck(Function&& function, const std::vector<Tensor>& inputs,
                          const GradcheckOptions& options = {}) {
  return detail::check_gradients([&](const std::vector<Tensor>& values) -> Tensor { return function(values); }, inputs,
                                 nullptr, options);
}

}  // namespace norma
