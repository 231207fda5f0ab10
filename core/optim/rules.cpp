// SGD and AdamW, with PyTorch's formulas and state names, and gradient clipping.
#include <cmath>
#include <norma/autograd.hpp>
#include <norma/create.hpp>
#include <norma/ops.hpp>
#include <norma/optim.hpp>
#include <set>

#include "core/base/trace.hpp"
#include "core/tensor/map.hpp"

namespace norma::optim {

using namespace detail;
using backend::UpdateRule;

namespace {

std::vector<ParamGroup> named_by_position(std::vector<Tensor> parameters) {
  ParamGroup group;
  for (std::size_t i = 0; i < parameters.size(); ++i) group.parameters[std::to_string(i)] = std::move(parameters[i]);
  return {group};
}

std::vector<std::string> sgd_moments(const SGDConfig& config) {
  if (!(config.momentum >= 0) || std::isinf(config.momentum) || (config.nesterov && config.momentum == 0)) {
    fail("SGD: momentum is {}, but needs to be finite and 0 or more, and above 0 with nesterov", config.momentum);
  }
  if (config.momentum == 0) return {};
  return {"momentum_buffer"};
}

}  // namespace

SGD::SGD(std::vector<Tensor> parameters, const SGDConfig& config)
    : SGD(named_by_position(std::move(parameters)), config) {}

SGD::SGD(std::vector<ParamGroup> groups, const SGDConfig& config)
    : Optimizer("SGD", std::move(groups), config.lr, config.weight_decay, sgd_moments(config)), config_(config) {}

void SGD::step() { apply({.kind = UpdateRule::Kind::sgd, .beta1 = config_.momentum, .nesterov = config_.nesterov}); }

AdamW::AdamW(std::vector<Tensor> parameters, const AdamWConfig& config)
    : AdamW(named_by_position(std::move(parameters)), config) {}

AdamW::AdamW(std::vector<ParamGroup> groups, const AdamWConfig& config)
    : Optimizer("AdamW", std::move(groups), config.lr, config.weight_decay, {"exp_avg", "exp_avg_sq"}),
      config_(config) {
  if (!(config.beta1 >= 0 && config.beta1 < 1 && config.beta2 >= 0 && config.beta2 < 1 && config.eps >= 0)) {
    fail("AdamW: got betas {} and {} and eps {}, but needs betas in [0, 1) and an eps of 0 or more", config.beta1,
         config.beta2, config.eps);
  }
}

void AdamW::step() { apply({UpdateRule::Kind::adamw, config_.beta1, config_.beta2, config_.eps}); }

Tensor clip_grad_norm(const std::vector<Tensor>& parameters, double max_norm) {
  const backend::Trace trace("clip_grad_norm");
  if (!(max_norm >= 0)) fail("clip_grad_norm: max_norm is {}, but needs to be 0 or more", max_norm);
  const NoGrad paused;
  std::set<const TensorImpl*> seen;
  std::vector<Tensor> clipped;
  std::vector<Tensor> squares;
  DType dtype = DType::f32;
  for (const Tensor& parameter : parameters) {
    if (!parameter.defined() || !parameter.grad().defined() || !seen.insert(&parameter.impl()).second) continue;
    clipped.push_back(parameter);
    require_same_device("clip_grad_norm", "a parameter", parameter, clipped[0]);
    if (parameter.dtype() == DType::f64) dtype = DType::f64;
    // In f64, because gradients that need clipping are the ones whose squares overflow.
    const Tensor square = empty(parameter.shape(), {DType::f64, parameter.device()});
    map_into(square.impl(), MapOp::multiply, DType::f64, {parameter.grad(), parameter.grad()});
    squares.push_back(sum(square).reshape(1));
  }
  if (clipped.empty()) return zeros({});
  const Tensor norm = sqrt(sum(cat(squares, 0)));
  const Tensor factor = where(norm > max_norm, max_norm / (norm + 1e-6), 1);
  for (Tensor& parameter : clipped) {
    parameter.set_grad(map_like(parameter, MapOp::multiply, {parameter.grad(), factor}));
  }
  return norm.to(dtype);
}

}  // namespace norma::optim
