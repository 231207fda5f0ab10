// Gradient checks: CHECK(gradcheck(layer, x)) prints the report when it fails.
#pragma once

#include <functional>
#include <iosfwd>
#include <norma/export.hpp>
#include <norma/tensor.hpp>
#include <string>
#include <vector>

namespace norma {

struct GradcheckOptions {
  double step = 1e-6, atol = 1e-8, rtol = 1e-5;
};

struct GradcheckReport {
  explicit operator bool() const { return worst <= 1; }
  double worst = 0;     // the largest error, as a share of its tolerance
  std::string message;  // which input and element, the analytic and the numeric value
};
NORMA_API std::ostream& operator<<(std::ostream& out, const GradcheckReport& report);

namespace detail {
using TensorFunction = std::function<Tensor(const std::vector<Tensor>&)>;
/// `parameters` are contiguous f64 leaves that `function` reads by itself. They are checked after the inputs.
NORMA_API GradcheckReport check_gradients(const TensorFunction& function, const std::vector<Tensor>& inputs,
                                          const StateDict& parameters, const GradcheckOptions& options);
}  // namespace detail

/// Checks, in f64 on the inputs' device, every floating-point input. Leaves the inputs as they were.
template <class Function>  // from const std::vector<Tensor>& to Tensor
GradcheckReport gradcheck(Function&& function, const std::vector<Tensor>& inputs,
                          const GradcheckOptions& options = {}) {
  return detail::check_gradients([&](const std::vector<Tensor>& values) -> Tensor { return function(values); }, inputs,
                                 {}, options);
}

}  // namespace norma
