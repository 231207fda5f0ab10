#include <algorithm>
#include <norma/autograd.hpp>
#include <norma/create.hpp>
#include <norma/optim.hpp>
#include <set>

#include "core/base/trace.hpp"
#include "core/tensor/by_products.hpp"
#include "core/tensor/capture_record.hpp"

namespace norma::optim {

using namespace detail;

namespace {

/// Slot 0 counts steps. Moments are f32 for a 16-bit parameter, whose own dtype would lose their small changes.
TensorOptions slot_options(std::size_t slot, const Tensor& parameter) {
  return {slot == 0 ? DType::i64 : backend::wide_dtype(parameter.dtype()), parameter.device()};
}

/// State that was created inside a capture would be created anew by each replay.
void refuse_in_capture(std::string_view op, std::string_view what, Device device) {
  if (!backend::backend_of(device).is_capturing()) return;
  fail("{}: {} has no state on {} yet, but a graph capture needs it; take one step before", op, what, device);
}

/// In place where that is possible, so that a Graph goes on with the new values.
void replace_state(std::vector<Tensor>& state, std::vector<Tensor> loaded) {
  const auto is_like = [](const Tensor& a, const Tensor& b) {
    return a.device() == b.device() && a.dtype() == b.dtype();
  };
  if (std::equal(state.begin(), state.end(), loaded.begin(), loaded.end(), is_like)) {
    for (std::size_t slot = 0; slot < state.size(); ++slot) state[slot].copy_from(loaded[slot]);
    return;
  }
  for (const Tensor& old : state) abandon_buffer(old);
  state = std::move(loaded);
}

}  // namespace

Optimizer::Optimizer(const char* name, std::vector<ParamGroup> groups, double lr, double weight_decay,
                     std::vector<std::string> moments,
                     std::function<Shape(std::string_view, const Tensor&)> moment_shape)
    : name_(name),
      slots_(std::move(moments)),
      lr_(checked_non_negative(name, "lr", lr)),
      moment_shape_(std::move(moment_shape)) {
  slots_.insert(slots_.begin(), "step");
  slots_.emplace_back("master");
  std::map<const TensorImpl*, const ParamGroup*> owners;
  std::set<std::string> names;
  for (ParamGroup& group : groups) {
    for (auto& [key, parameter] : group.parameters) {
      require_floating(name, "parameter " + key, parameter);
      const auto [owner, is_new] = owners.emplace(&parameter.impl(), &group);
      if (owner->second != &group) fail("{}: parameter {} is in two groups, but needs to be in one", name, key);
      if (!is_new) continue;  // a tied weight
      std::string unique = key;
      while (!names.insert(unique).second) unique = fmt::format("{}.{}", &group - groups.data(), unique);
      entries_.push_back({unique,
                          std::move(parameter),
                          checked_non_negative(name, "lr_scale", group.lr_scale),
                          checked_non_negative(name, "weight_decay", group.weight_decay.value_or(weight_decay)),
                          {}});
    }
  }
}

void Optimizer::zero_grad() {
  for (Entry& entry : entries_) entry.parameter.zero_grad();
}

void Optimizer::set_lr(double lr) {
  lr_ = checked_non_negative("set_lr", "lr", lr);
  for (Tensor& stored : device_lrs_) stored.fill(lr);
}

const Tensor& Optimizer::lr_on(Device device) {
  const auto found = std::ranges::find(device_lrs_, device, &Tensor::device);
  if (found != device_lrs_.end()) return *found;
  refuse_in_capture(name_, "the learning rate", device);
  return device_lrs_.emplace_back(full({}, lr_, {DType::f64, device}));
}

Shape Optimizer::slot_shape(std::size_t slot, const Tensor& parameter) const {
  if (slot == 0) return {};
  return moment_shape_ && slot + 1 < slots_.size() ? moment_shape_(slots_[slot], parameter) : parameter.shape();
}

/// The last slot has the values of a 16-bit parameter in f32, so that steps too small for 16 bits add up.
bool Optimizer::needs_master(const Tensor& parameter) const { return trains_ && size_of(parameter.dtype()) == 2; }

/// Creates the state at the first step, and lets it follow a parameter that has moved.
void Optimizer::place_state(Entry& entry) const {
  const std::size_t master = slots_.size() - 1, count = master + (needs_master(entry.parameter) ? 1 : 0);
  for (; entry.state.size() > count; entry.state.pop_back()) abandon_buffer(entry.state.back());
  for (std::size_t slot = 0; slot < count; ++slot) {
    const TensorOptions options = slot_options(slot, entry.parameter);
    const bool exists = slot < entry.state.size();
    if (exists && entry.state[slot].device() == options.device && entry.state[slot].dtype() == options.dtype) continue;
    refuse_in_capture(name_, "parameter " + entry.name, options.device);
    if (!exists) {
      entry.state.push_back(slot == master ? copy_of(entry.parameter, options)
                                           : zeros(slot_shape(slot, entry.parameter), options));
    }
    entry.state[slot] = entry.state[slot].to(options.device).to(options.dtype);
  }
}

/// Refuses a parameter that no backward pass can reach. One that is frozen, or only unused in this step, is fine.
void Optimizer::check_parameters() const {
  const auto is_unmarked = [](const Entry& entry) {
    return !entry.parameter.impl().is_leaf && !entry.parameter.impl().is_frozen;
  };
  const auto has_set_grad = [&](const Entry& entry) { return is_unmarked(entry) && entry.parameter.impl().got_grad; };
  const bool uses_set_grad = std::ranges::any_of(entries_, has_set_grad);
  for (const Entry& entry : entries_) {
    const Tensor& parameter = entry.parameter;
    if (is_unmarked(entry) && !uses_set_grad && parameter.numel() > 0) {
      fail(
          "{}::step: parameter {} does not require a gradient, so it never trains; call set_requires_grad() on it, "
          "after any to(), or set_requires_grad(false) to freeze it",
          name_, entry.name);
    } else if (parameter.impl().is_leaf && parameter.is_sole_owner() && !parameter.grad().defined()) {
      fail(
          "{}::step: only the optimizer still has parameter {}, so a tensor that has replaced it never trains; write "
          "new values with copy_from, or make a new optimizer",
          name_, entry.name);
    }
  }
}

void Optimizer::apply(const backend::UpdateRule& rule) {
  const backend::Trace trace(name_);
  if (trains_) check_parameters();
  const NoGrad paused;
  std::vector<backend::UpdateTarget> targets;
  std::vector<Tensor> inputs;                         // keeps contiguous copies alive
  std::vector<std::pair<Tensor, Tensor>> strided;     // parameters that are updated through a contiguous copy
  std::vector<std::pair<Storage*, ByProducts>> left;  // which hold once the jobs are queued
  Device device;
  const auto flush = [&] {
    if (!targets.empty()) backend::backend_of(device).update(rule, array_of(lr_on(device)).as<double>(), targets);
    targets.clear();
  };
  for (Entry& entry : entries_) {
    const Tensor& parameter = entry.parameter;
    const Tensor given = trains_ ? grad_before_factor(parameter) : Tensor();
    if ((trains_ && !given.defined()) || parameter.numel() == 0) continue;
    if (parameter.device() != device) flush();
    device = parameter.device();
    place_state(entry);
    const Tensor values = packed(parameter), grad = packed(given);
    const Tensor factor = trains_ ? given.impl().factor : Tensor(),
                 rounded = trains_ ? next_rounded_copy(parameter) : Tensor();
    inputs.insert(inputs.end(), {values, grad});
    if (trains_ && !parameter.is_contiguous()) strided.emplace_back(parameter, values);
    const auto moment = [&](std::size_t slot) {
      return slot + 1 < slots_.size() ? entry.state[slot].data_ptr() : nullptr;
    };
    float* master = needs_master(parameter) ? array_of(entry.state.back()).as<float>() : nullptr;
    targets.push_back({array_of(values), array_of(grad).data, moment(1), moment(2),
                       array_of(entry.state[0]).as<int64_t>(), parameter.numel(), entry.lr_scale, entry.weight_decay,
                       master, array_of(factor).as<double>(), array_of(rounded)});
    Storage& written = *(trains_ ? parameter : entry.state[1]).impl().storage;
    ++written.version;
    if (rounded.defined()) left.emplace_back(&written, ByProducts{rounded, {}, written.version});
  }
  flush();
  for (auto& [storage, by_products] : left) storage->by_products = std::move(by_products);
  for (auto& [parameter, values] : strided) parameter.copy_from(values);
}

StateDict Optimizer::state_dict() const {
  StateDict state = {{"lr", full({}, lr_, {DType::f64})}};
  for (const Entry& entry : entries_) {
    for (std::size_t i = 0; i < entry.state.size(); ++i) state[entry.name + "." + slots_[i]] = entry.state[i];
  }
  return state;
}

void Optimizer::load_state_dict(const StateDict& state) {
  std::vector<std::string> problems;
  StateDict unused = state;
  const auto take = [&](const std::string& key, const Shape& shape, const TensorOptions& options) {
    const auto found = unused.extract(key);
    if (found.empty() || !found.mapped().defined()) {
      problems.push_back(fmt::format("{:?} is missing", key));
    } else if (found.mapped().shape() != shape) {
      problems.push_back(fmt::format("{:?} has shape {}, but needs {}", key, found.mapped().shape(), shape));
    } else {
      return copy_of(found.mapped(), options);
    }
    return Tensor();
  };

  const Tensor lr = take("lr", {}, {DType::f64});
  std::vector<std::vector<Tensor>> loaded(entries_.size());
  for (std::size_t i = 0; i < entries_.size(); ++i) {
    const Entry& entry = entries_[i];
    const auto key = [&](const std::string& slot) { return entry.name + "." + slot; };
    // A parameter has no keys before its first step.
    const auto is_given = [&](const std::string& slot) { return state.contains(key(slot)); };
    if (entry.state.empty() && std::ranges::none_of(slots_, is_given)) continue;
    for (std::size_t slot = 0; slot < slots_.size(); ++slot) {
      const TensorOptions options = slot_options(slot, entry.parameter);
      if (slot + 1 < slots_.size() || is_given(slots_[slot])) {
        loaded[i].push_back(take(key(slots_[slot]), slot_shape(slot, entry.parameter), options));
      } else if (needs_master(entry.parameter)) {
        loaded[i].push_back(copy_of(entry.parameter, options));  // a state need not have a master
      }
    }
    const auto step = loaded[i][0].defined() ? loaded[i][0].item<int64_t>() : 0;
    if (step < 0 || step >= int64_t{1} << (backend::kStepBits - 1)) {
      problems.push_back(
          fmt::format("{:?} is {}, but needs to be in [0, 2^{})", key(slots_[0]), step, backend::kStepBits - 1));
    }
  }
  for (const auto& [key, value] : unused) problems.push_back(fmt::format("{:?} is unexpected", key));
  if (!problems.empty()) fail("{}::load_state_dict: {}", name_, fmt::join(problems, "; "));

  set_lr(lr.item<double>());
  for (std::size_t i = 0; i < entries_.size(); ++i) replace_state(entries_[i].state, std::move(loaded[i]));
}

}  // namespace norma::optim
