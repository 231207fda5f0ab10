#include <algorithm>
#include <map>
#include <norma/nn/gradcheck.hpp>

#include "core/tensor/tensor_impl.hpp"
#include "layers/flat_module.hpp"

namespace norma {
namespace {

/// Puts back each handle of a layer and what it pointed to, even when the check throws. A layer may assign new tensors
/// to its buffers while it runs.
class Restorer final : nn::Visitor {
 public:
  explicit Restorer(nn::Module& layer) : layer_(layer) { module("", layer); }
  Restorer(const Restorer&) = delete;
  Restorer& operator=(const Restorer&) = delete;
  ~Restorer() override {
    is_restoring_ = true;
    module("", layer_);
    for (auto& [handle, original] : originals_) handle.impl() = std::move(original);
  }

 private:
  void parameter(std::string_view name, Tensor& tensor) override {
    const auto [kept, is_new] = handles_.try_emplace({owner_, std::string(name)}, is_restoring_ ? Tensor() : tensor);
    if (is_restoring_) tensor = kept->second;
    if (is_new && tensor.defined()) originals_.emplace_back(tensor, tensor.impl());
  }
  void buffer(std::string_view name, Tensor& tensor, bool /*persistent*/) override { parameter(name, tensor); }
  void module(std::string_view /*name*/, nn::Module& child) override {
    const nn::Module* outer = std::exchange(owner_, &child);
    child.visit(*this);
    owner_ = outer;
  }

  nn::Module& layer_;
  const nn::Module* owner_ = nullptr;
  bool is_restoring_ = false;
  std::map<std::pair<const nn::Module*, std::string>, Tensor> handles_;
  std::vector<std::pair<Tensor, detail::TensorImpl>> originals_;
};

StateDict buffers_of(nn::Module& layer) {
  StateDict buffers;
  for (const auto& entry : detail::FlatModule(layer).entries) {
    if (entry.role != detail::FlatModule::Role::parameter) buffers[entry.name] = entry.tensor;
  }
  return buffers;
}

}  // namespace

GradcheckReport gradcheck(nn::Module& layer, const std::vector<Tensor>& inputs, const detail::TensorFunction& call,
                          const GradcheckOptions& options) {
  const auto first = std::find_if(inputs.begin(), inputs.end(), [](const Tensor& input) { return input.defined(); });
  detail::FlatModule flat(layer);
  const Restorer restorer(layer);
  detail::CheckedLayer checked{.buffers = [&] { return buffers_of(layer); }};
  for (auto& [name, tensor, role, repeats] : flat.entries) {
    if (repeats) continue;
    const bool floating = is_floating(tensor.dtype());
    const Device device = (first != inputs.end() ? *first : tensor).device();
    tensor.impl() = detail::copy_of(tensor, {floating ? DType::f64 : tensor.dtype(), device}).impl();
    if (floating && role == detail::FlatModule::Role::parameter) checked.parameters[name] = tensor.set_requires_grad();
  }
  return detail::check_gradients(call, inputs, &checked, options);
}

}  // namespace norma
