// Gradient checks of layers, and of functions of one tensor.
#pragma once

#include <concepts>
#include <norma/export.hpp>
#include <norma/gradcheck.hpp>
#include <norma/nn/module.hpp>
#include <type_traits>

namespace norma {

/// Checks the inputs and the parameters of a layer that takes several arguments. `call` applies the layer to the
/// inputs, as in `gradcheck(layer, {x, mask}, call)`. The check runs in f64, at the layer's parameters and at perturbed
/// ones, and leaves the layer as it was. It fails if the result depends on a leaf that `visit` does not list.
NORMA_API GradcheckReport gradcheck(nn::Module& layer, const std::vector<Tensor>& inputs,
                                    const std::function<Tensor(const std::vector<Tensor>&)>& call,
                                    const GradcheckOptions& options = {});

/// Checks the gradient of `subject(x)` in f64. `subject` is a function or a layer. A layer's parameters are checked
/// too, and it is left as it was.
template <class Subject, std::same_as<Tensor> X>
requires std::invocable<Subject, const X&> GradcheckReport gradcheck(Subject&& subject, const X& x,
                                                                     const GradcheckOptions& options = {}) {
  const auto call = [&](const std::vector<Tensor>& inputs) -> Tensor { return subject(inputs[0]); };
  if constexpr (std::derived_from<std::remove_cvref_t<Subject>, nn::Module>) {
    return gradcheck(const_cast<std::remove_cvref_t<Subject>&>(subject), {x}, call, options);
  } else {
    return detail::check_gradients(call, {x}, nullptr, options);
  }
}

}  // namespace norma
