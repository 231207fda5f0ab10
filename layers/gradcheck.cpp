#include <algorithm>
#include <norma/nn/gradcheck.hpp>

#include "core/tensor/tensor_impl.hpp"
#include "layers/flat_module.hpp"

namespace norma {
namespace {

/// Puts back what each handle pointed to, even when the check throws.
class Restorer {
 public:
  Restorer() = default;
  Restorer(const Restorer&) = delete;
  Restorer& operator=(const Restorer&) = delete;
  ~Restorer() {
    for (auto& [impl, original] : originals_) *impl = std::move(original);
  }
  void keep(const Tensor& tensor) { originals_.emplace_back(&tensor.impl(), tensor.impl()); }

 private:
  std::vector<std::pair<detail::TensorImpl*, detail::TensorImpl>> originals_;
};

}  // namespace

GradcheckReport gradcheck(nn::Module& layer, const std::vector<Tensor>& inputs, const detail::TensorFunction& call,
                          const GradcheckOptions& options) {
  const auto first = std::find_if(inputs.begin(), inputs.end(), [](const Tensor& input) { return input.defined(); });
  detail::FlatModule flat(layer);
  Restorer restorer;
  StateDict parameters;
  for (auto& [name, tensor, role, repeats] : flat.entries) {
    if (repeats) continue;
    restorer.keep(tensor);
    const bool floating = is_floating(tensor.dtype());
    const Device device = (first != inputs.end() ? *first : tensor).device();
    tensor.impl() = detail::copy_of(tensor, {floating ? DType::f64 : tensor.dtype(), device}).impl();
    if (floating && role == detail::FlatModule::Role::parameter) parameters[name] = tensor.set_requires_grad();
  }
  return detail::check_gradients(call, inputs, parameters, options);
}

}  // namespace norma
