// SGD and AdamW, with PyTorch's formulas and state names.
#include <cmath>
#include <norma/optim.hpp>

#include "core/backend/update.hpp"
#include "core/base/fail.hpp"

namespace norma::optim {

using backend::UpdateRule;

namespace {

std::vector<std::string> sgd_moments(const SGDConfig& config) {
  if (!(config.momentum >= 0) || std::isinf(config.momentum) || (config.nesterov && config.momentum == 0)) {
    fail("SGD: momentum is {}, but needs to be finite and 0 or more, and above 0 with nesterov", config.momentum);
  }
  if (config.momentum == 0) return {};
  return {"momentum_buffer"};
}

}  // namespace

SGD::SGD(const std::vector<Tensor>& parameters, const SGDConfig& config)
    : SGD(std::vector{ParamGroup{parameters}}, config) {}

SGD::SGD(std::vector<ParamGroup> groups, const SGDConfig& config)
    : Optimizer("SGD", std::move(groups), config.lr, config.weight_decay, sgd_moments(config)), config_(config) {}

void SGD::step() { apply({.kind = UpdateRule::Kind::sgd, .beta1 = config_.momentum, .nesterov = config_.nesterov}); }

AdamW::AdamW(const std::vector<Tensor>& parameters, const AdamWConfig& config)
    : AdamW(std::vector{ParamGroup{parameters}}, config) {}

AdamW::AdamW(std::vector<ParamGroup> groups, const AdamWConfig& config)
    : Optimizer("AdamW", std::move(groups), config.lr, config.weight_decay, {"exp_avg", "exp_avg_sq"}),
      config_(config) {
  if (!(config.beta1 >= 0 && config.beta1 < 1 && config.beta2 >= 0 && config.beta2 < 1 && config.eps >= 0)) {
    fail("AdamW: got betas {} and {} and eps {}, but needs betas in [0, 1) and an eps of 0 or more", config.beta1,
         config.beta2, config.eps);
  }
}

void AdamW::step() { apply({UpdateRule::Kind::adamw, config_.beta1, config_.beta2, config_.eps}); }

}  // namespace norma::optim
