#include <map>
#include <norma/nn/module.hpp>
#include <norma/ops.hpp>
#include <set>

#include "core/capture/modes.hpp"
#include "core/tensor/tensor_impl.hpp"
#include "layers/flat_module.hpp"

namespace norma {

using detail::FlatModule;

namespace nn {
namespace {

/// A tensor of the module, and the entry of a state dict that it takes its values from.
struct Assignment {
  Tensor target;
  std::string key;
  Tensor source;
};

/// Whether two sources would give their target different values. NaN equals NaN here.
bool contradict(const Assignment& first, const Assignment& second) {
  if (&first.source.impl() == &second.source.impl()) return false;
  const auto converted = [&](const Tensor& source) {
    return source.detach().to(first.target.dtype()).to(first.target.device());
  };
  const Tensor a = converted(first.source), b = converted(second.source);
  return sum(where(eq(a, a), ne(a, b), eq(b, b))).item<std::int64_t>() != 0;
}

void refuse_broken_ties(const std::vector<Assignment>& assignments) {
  std::map<const detail::TensorImpl*, const Assignment*> latest;
  for (const Assignment& assignment : assignments) {
    const Assignment* earlier = std::exchange(latest[&assignment.target.impl()], &assignment);
    if (earlier == nullptr || !contradict(*earlier, assignment)) continue;
    fail(
        "load_state_dict: {:?} and {:?} are one tied tensor, but the state has different values for them; untie them "
        "in the model, or erase one of the keys",
        earlier->key, assignment.key);
  }
}

std::string first_key(const StateDict& state) {
  return state.empty() ? "nothing" : fmt::format("{:?}", state.begin()->first);
}

}  // namespace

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
  StateDict unused = state;
  std::vector<Assignment> matches;  // one for each entry, with no source if the state lacks it
  std::set<const detail::TensorImpl*> given;
  for (const auto& entry : flat.entries) {
    if (entry.role == FlatModule::Role::unsaved_buffer) continue;
    auto found = unused.extract(entry.name);
    if (found.empty() && flat.other_names.contains(entry.name)) found = unused.extract(flat.other_names[entry.name]);
    if (found.empty() || !found.mapped().defined()) {
      matches.push_back({entry.tensor, entry.name, {}});
    } else {
      matches.push_back({entry.tensor, found.key(), found.mapped()});
      given.insert(&entry.tensor.impl());
    }
  }

  std::vector<std::string> problems;
  for (const auto& [target, key, source] : matches) {
    if (options.strict && !given.contains(&target.impl())) problems.push_back(fmt::format("{:?} is missing", key));
    if (source.defined() && source.shape() != target.shape()) {
      problems.push_back(fmt::format("{:?} has shape {}, but needs {}", key, source.shape(), target.shape()));
    }
  }
  for (const auto& [key, tensor] : unused) {
    if (options.strict) problems.push_back(fmt::format("{:?} is unexpected", key));
  }
  if (!problems.empty()) fail("load_state_dict: {}", fmt::join(problems, "; "));
  if (given.empty() && !(state.empty() && matches.empty())) {
    fail(
        "load_state_dict: no key matches; the state starts with {} and the module with {}, so rename the keys, or load "
        "them into the child that they belong to",
        first_key(state), first_key(state_dict()));
  }
  std::erase_if(matches, [](const Assignment& match) { return !match.source.defined(); });
  refuse_broken_ties(matches);

  // One of this module's own tensors may be overwritten before it is read.
  std::set<const detail::Storage*> overwritten;
  for (const Assignment& match : matches) overwritten.insert(match.target.impl().storage.get());
  for (auto& [target, key, source] : matches) {
    if (overwritten.contains(source.impl().storage.get())) source = detail::copy_of(source, source.options());
  }
  std::set<const detail::Storage*> shared;  // each by one tensor only, or loading would tie weights
  for (auto& [target, key, source] : matches) {
    const bool fits = source.dtype() == target.dtype() && source.device() == target.device() && source.is_contiguous();
    if (options.share && fits && shared.insert(source.impl().storage.get()).second) {
      detail::rebind(target, source);
    } else {
      target.copy_from(source);
    }
  }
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
    const DType wanted = entry.role == FlatModule::Role::statistic ? backend::wide_dtype(dtype) : dtype;
    if (entry.tensor.dtype() == wanted || !is_floating(entry.tensor.dtype())) continue;
    detail::rebind(entry.tensor, detail::copy_of(entry.tensor, {wanted, entry.tensor.device()}));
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
  detail::note_mode(training_);
  return *training_;
}

void Module::zero_grad() {
  for (Tensor& parameter : parameters()) parameter.zero_grad();
}

}  // namespace nn

}  // namespace norma
