// The average is an optimizer's state under a rule that leaves the parameters alone, with 1 − decay as its rate.
#include <norma/optim.hpp>

#include "core/tensor/tensor_impl.hpp"

namespace norma::optim {
namespace {

std::vector<ParamGroup> averaged_group(StateDict tensors) {
  for (const auto& [name, tensor] : tensors) detail::require_defined("WeightAverage", "tensor " + name, tensor);
  std::erase_if(tensors, [](const auto& entry) { return !is_floating(entry.second.dtype()); });
  return {ParamGroup{std::move(tensors)}};
}

}  // namespace

WeightAverage::WeightAverage(StateDict tensors, double decay)
    : Optimizer("WeightAverage", averaged_group(tensors), 0, 0, {"average"}), tensors_(std::move(tensors)) {
  trains_ = false;
  set_decay(decay);
}

void WeightAverage::set_decay(double decay) {
  if (!(decay >= 0 && decay <= 1)) fail("WeightAverage: the decay is {}, but needs to be in [0, 1]", decay);
  set_lr(1 - decay);
}

void WeightAverage::step() { apply({backend::UpdateRule::Kind::average}); }

StateDict WeightAverage::weights() const {
  std::map<const detail::TensorImpl*, Tensor> averages;
  for (const Entry& entry : entries_) {
    if (!entry.state.empty()) averages[&entry.parameter.impl()] = entry.state[1];
  }
  StateDict result = tensors_;
  for (auto& [name, tensor] : result) {
    if (const auto found = averages.find(&tensor.impl()); found != averages.end()) tensor = found->second;
  }
  return result;
}

}  // namespace norma::optim
