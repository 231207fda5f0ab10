#pragma once

#include <concepts>
#include <norma/export.hpp>
#include <norma/gradcheck.hpp>
#include <norma/nn/module.hpp>
#include <type_traits>

namespace norma {

/// For a layer of several arguments: gradcheck(group_norm_layer, {x, mask}, call).
NORMA_API GradcheckReport gradcheck(nn::Module& layer, const std::vector<Tensor>& inputs,
                                    const std::function<Tensor(const std::vector<Tensor>&)>& call,
                                    const GradcheckOptions& options = {});

/// `subject` is a function of x, or a layer, whose parameters are checked too. Leaves the layer as it was.
template <class Subject, std::same_as<Tensor> X>
requires std::invocable<Subject, const X&> GradcheckReport gradcheck(Subject&& subject, const X& x,
                                                                     const GradcheckOptions& options = {}) {
  const auto call = [&](const std::vector<Tensor>& inputs) -> Tensor { return subject(inputs[0]); };
  if constexpr (std::derived_from<std::remove_cvref_t<Subject>, nn::Module>) {
    return gradcheck(const_cast<std::remove_cvref_t<Subject>&>(subject), {x}, call, options);
  } else {
    return detail::check_gradients(call, {x}, {}, options);
  }
}

}  // namespace norma
