#include <norma/nn/module.hpp>

#include "core/autograd/tape.hpp"
#include "core/tensor/capture_record.hpp"
#include "core/tensor/unloaded.hpp"
#include "layers/loading.hpp"

namespace norma {

using detail::FlatModule;

namespace nn {
namespace {

StateDict chosen_parameters(std::string_view op, Module& module, const Names& patterns) {
  FlatModule flat(module);
  std::erase_if(flat.entries, [](const auto& entry) { return entry.role != FlatModule::Role::parameter; });
  std::map<const detail::TensorImpl*, Names> names_of;
  Names all;
  for (const auto& entry : flat.entries) names_of[&entry.tensor.impl()].push_back(all.emplace_back(entry.name));
  for (const std::string& pattern : patterns) {
    if (pattern == "*" || detail::is_chosen({pattern.substr(pattern.starts_with('!') ? 1 : 0)}, all)) continue;
    fail("{}: got {:?}, but needs a pattern that fits a parameter; the first is {:?}", op, pattern,
         all.empty() ? "" : all[0]);
  }
  StateDict found;
  for (const auto& [name, tensor, role, repeats] : flat.entries) {
    if (!repeats && detail::is_chosen(patterns, names_of[&tensor.impl()])) found[name] = tensor;
  }
  return found;
}

/// A tensor that is yet to be loaded stays so.
void move_in_place(Tensor& tensor, const TensorOptions& options) {
  const detail::Setting allowed(detail::unloaded_reads(), {.are_allowed = true});
  const Tensor copy = detail::copy_of(tensor, options);
  copy.impl().storage->unloaded = tensor.impl().storage->unloaded;
  detail::rebind(tensor, copy);
}

}  // namespace

std::vector<Tensor> Module::parameters() {
  std::vector<Tensor> found;
  for (const auto& entry : FlatModule(*this).entries) {
    if (entry.role == FlatModule::Role::parameter && !entry.repeats) found.push_back(entry.tensor);
  }
  return found;
}

StateDict Module::named_parameters(const Names& names) { return chosen_parameters("named_parameters", *this, names); }

void Module::freeze(const Names& names) {
  for (auto& [name, tensor] : chosen_parameters("freeze", *this, names)) tensor.set_requires_grad(false).zero_grad();
}

void Module::unfreeze(const Names& names) {
  for (auto& [name, tensor] : chosen_parameters("unfreeze", *this, names)) tensor.set_requires_grad();
}

std::vector<Tensor> Module::unlisted_leaves(const Tensor& loss) {
  const detail::TapeImpl* tape = detail::scope_state().innermost_tape;
  if (tape == nullptr || !tape->needs_grad(loss)) {
    fail("unlisted_leaves: got a loss with no history, but needs a result of the live tape, before its backward");
  }
  return tape->other_leaves_of(loss, parameters());
}

StateDict Module::state_dict() {
  StateDict found;
  for (const auto& entry : FlatModule(*this).entries) {
    if (entry.role != FlatModule::Role::unsaved_buffer) found[entry.name] = entry.tensor;
  }
  return found;
}

LoadResult Module::load_state_dict(const StateDict& state, const LoadOptions& options) {
  return detail::load_module("load_state_dict", *this, state, options);
}

void Module::to(Device device) {
  for (auto& entry : FlatModule(*this).entries) {
    if (entry.tensor.device() != device) move_in_place(entry.tensor, {entry.tensor.dtype(), device});
  }
}

void Module::to(DType dtype) {
  detail::require_floating_dtype("Module::to", dtype);
  for (auto& entry : FlatModule(*this).entries) {
    const DType wanted = entry.role == FlatModule::Role::statistic ? backend::wide_dtype(dtype) : dtype;
    if (entry.tensor.dtype() == wanted || !is_floating(entry.tensor.dtype())) continue;
    move_in_place(entry.tensor, {wanted, entry.tensor.device()});
  }
}

void Module::train(bool on) {
  for (Module* module : FlatModule(*this).modules) {
    if (module->training() == on) continue;
    if (!module->training_) module->training_ = std::make_shared<bool>();
    *module->training_ = on;
  }
}

bool Module::training() const {
  if (!training_) return true;
  if (detail::CaptureRecord* record = detail::CaptureRecord::current()) record->note_mode(training_);
  return *training_;
}

void Module::zero_grad() {
  for (Tensor& parameter : parameters()) parameter.zero_grad();
}

}  // namespace nn

}  // namespace norma
