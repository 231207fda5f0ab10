// A step by a subclass's own rule, which is made of operations.
#include <algorithm>
#include <norma/autograd.hpp>
#include <norma/create.hpp>
#include <norma/ops.hpp>
#include <norma/optim.hpp>
#include <set>

#include "core/autograd/pass.hpp"
#include "core/base/trace.hpp"
#include "core/tensor/map.hpp"

namespace norma::optim {

using namespace detail;

namespace {

/// Gives each place its new values. One may get another's old values, as when a rule keeps the last step's.
void store_results(std::vector<Tensor> places, std::vector<Tensor> results) {
  const auto is_stored = [&](std::size_t i) { return &results[i].impl() == &places[i].impl(); };
  for (std::size_t i = 0; i < places.size(); ++i) {
    const auto holds_result = [&](const Tensor& place) { return place.impl().storage == results[i].impl().storage; };
    if (!is_stored(i) && std::any_of(places.begin(), places.end(), holds_result)) results[i] = results[i].clone();
  }
  for (std::size_t i = 0; i < places.size(); ++i) {
    if (!is_stored(i)) places[i].copy_from(results[i]);
  }
}

}  // namespace

StateDict Optimizer::optimized_parameters() const {
  StateDict found;
  for (const Entry& entry : entries_) found[entry.name] = entry.parameter;
  return found;
}

void Optimizer::update_each_parameter(const std::function<void(ParamUpdate&)>& rule) {
  const backend::Trace trace(name_);
  if (!rule) fail("{}::step: got an empty function, but needs a rule", name_);
  if (std::set(slots_.begin(), slots_.end()).size() != slots_.size()) {
    fail(R"({}: got the moments {}, but needs names that differ from each other, "step" and "master")", name_,
         std::vector(slots_.begin() + 1, slots_.end() - 1));
  }
  check_parameters();
  const NoGrad paused;
  const ScopeGuard full_precision({.ends_autocast = true});
  const std::size_t master = slots_.size() - 1;
  for (Entry& entry : entries_) {
    Tensor& parameter = entry.parameter;
    if (!parameter.grad().defined() || parameter.numel() == 0) continue;
    place_state(entry);
    const TensorOptions wide = {backend::wide_dtype(parameter.dtype()), parameter.device()};
    const Tensor step = empty({}, wide), lr = empty({}, wide);
    map_into(step.impl(), MapOp::add, DType::i64, {entry.state[0], 1.0});
    map_into(lr.impl(), MapOp::multiply, DType::f64, {lr_on(wide.device), entry.lr_scale});

    // The places that take the results, in the order of the slots, with the value in the master's.
    std::vector<Tensor> places(entry.state.begin() + 1, entry.state.end());
    const bool has_master = needs_master(parameter);
    if (!has_master) places.push_back(parameter.detach());
    ParamUpdate update = {entry.name,
                          has_master ? unrounded_values(parameter, places.back()) : places.back(),
                          parameter.grad().to(wide.dtype),
                          {places.begin(), places.end() - 1},
                          step,
                          lr,
                          entry.weight_decay};
    rule(update);

    std::vector<Tensor> results = std::move(update.moments);
    results.push_back(update.value);
    if (results.size() != places.size()) {
      fail("{}::step: the rule left {} moments for {}, but needs {}", name_, results.size() - 1, entry.name,
           master - 1);
    }
    for (std::size_t i = 0; i < results.size(); ++i) {
      if (results[i].defined() && results[i].shape() == places[i].shape()) continue;
      fail("{}::step: the rule left the {} of {} {}, but it needs shape {}", name_,
           i + 1 == master ? "value" : slots_[i + 1], entry.name,
           results[i].defined() ? fmt::format("with shape {}", results[i].shape()) : "undefined", places[i].shape());
    }
    store_results(places, std::move(results));
    if (has_master) parameter.copy_from(places.back());
    map_into(entry.state[0].impl(), MapOp::add, DType::i64, {entry.state[0], 1.0});
  }
}

}  // namespace norma::optim
