#include <norma/nn/module.hpp>
#include <set>

#include "core/tensor/tensor_impl.hpp"
#include "layers/flat_module.hpp"

namespace norma {

using detail::FlatModule;

namespace nn {

std::vector<Tensor> Module::parameters() {
  std::vector<Tensor> found;
  for (const auto& entry : FlatModule(*this).entries) {
    if (entry.role == FlatModule::Role::parameter && !entry.repeats) found.push_back(entry.tensor);
  }
  return found;
}

StateDict Module::named_parameters() {
  StateDict found;
  for (const auto& entry : FlatModule(*this).entries) {
    if (entry.role == FlatModule::Role::parameter && !entry.repeats) found[entry.name] = entry.tensor;
  }
  return found;
}

StateDict Module::state_dict() {
  StateDict found;
  for (const auto& entry : FlatModule(*this).entries) {
    if (entry.role != FlatModule::Role::unsaved_buffer) found[entry.name] = entry.tensor;
  }
  return found;
}

void Module::load_state_dict(const StateDict& state, const LoadOptions& options) {
  FlatModule flat(*this);
  std::set<const detail::Storage*> own_buffers;
  for (const auto& entry : flat.entries) own_buffers.insert(entry.tensor.impl().storage.get());

  StateDict unused = state;
  std::vector<std::string> problems;
  std::vector<std::pair<Tensor, Tensor>> copies;
  for (const auto& entry : flat.entries) {
    if (entry.role == FlatModule::Role::unsaved_buffer) continue;
    auto found = unused.extract(entry.name);
    if (found.empty() && flat.other_names.contains(entry.name)) {
      found = unused.extract(flat.other_names[entry.name]);
    }
    if (found.empty() || !found.mapped().defined()) {
      if (options.strict) problems.push_back(fmt::format("{:?} is missing", entry.name));
      continue;
    }
    const Tensor& source = found.mapped();
    if (source.shape() != entry.tensor.shape()) {
      problems.push_back(
          fmt::format("{:?} has shape {}, but needs {}", found.key(), source.shape(), entry.tensor.shape()));
    }
    // One of this module's own tensors may be overwritten before it is read.
    const bool at_risk = own_buffers.contains(source.impl().storage.get());
    copies.emplace_back(entry.tensor, at_risk ? detail::copy_of(source, source.options()) : source);
  }
  for (const auto& [key, tensor] : unused) {
    if (options.strict) problems.push_back(fmt::format("{:?} is unexpected", key));
  }
  if (!problems.empty()) fail("load_state_dict: {}", fmt::join(problems, "; "));
  for (auto& [target, source] : copies) target.copy_from(source);
}

void Module::to(Device device) {
  for (auto& entry : FlatModule(*this).entries) {
    if (entry.tensor.device() == device) continue;
    detail::rebind(entry.tensor, detail::copy_of(entry.tensor, {entry.tensor.dtype(), device}));
  }
}

void Module::to(DType dtype) {
  if (!is_floating(dtype)) fail("Module::to: got dtype {}, but needs f64, f32, f16 or bf16", dtype);
  for (auto& entry : FlatModule(*this).entries) {
    if (entry.tensor.dtype() == dtype || !is_floating(entry.tensor.dtype())) continue;
    detail::rebind(entry.tensor, detail::copy_of(entry.tensor, {dtype, entry.tensor.device()}));
  }
}

void Module::train(bool on) {
  for (Module* module : FlatModule(*this).modules) module->training_ = on;
}

void Module::zero_grad() {
  for (Tensor& parameter : parameters()) parameter.zero_grad();
}

}  // namespace nn

}  // namespace norma
