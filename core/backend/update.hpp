// The optimizers' rules for one element.
#pragma once

#include "core/backend/scalar.hpp"

namespace norma::backend {

struct UpdateRule {
  enum class Kind { sgd, adamw } kind;
  double beta1 = 0;  // SGD's momentum
  double beta2 = 0, eps = 0;
  bool nesterov = false;
};

/// One parameter. Its gradient has its dtype, and its moments the wide one; unused moments are null.
struct UpdateTarget {
  Array parameter;
  const void* grad;
  void *first_moment, *second_moment;
  int64_t* step;  // counted up before the update
  int64_t count;
  double lr_scale, weight_decay;
};

template <class T>
class Updater {
  using A = Wide<T>;

 public:
  NORMA_INLINE Updater(const UpdateRule& rule, const UpdateTarget& target, double base_lr)
      : parameter_(target.parameter.as<T>()),
        grad_(static_cast<const T*>(target.grad)),
        first_(static_cast<A*>(target.first_moment)),
        second_(static_cast<A*>(target.second_moment)),
        beta1_(A(rule.beta1)),
        beta2_(A(rule.beta2)),
        rest1_(A(1 - rule.beta1)),
        rest2_(A(1 - rule.beta2)),
        eps_(A(rule.eps)),
        lr_(A(base_lr * target.lr_scale)),
        decay_(A(target.weight_decay)),
        nesterov_(rule.nesterov) {
    if (rule.kind != UpdateRule::Kind::adamw) return;
    const auto step = static_cast<A>(*target.step);
    // 1 - beta^step, without the cancellation.
    const auto bias = [&](A rest) { return -std::expm1(step * std::log1p(-rest)); };
    step_size_ = lr_ / bias(rest1_);
    second_scale_ = 1 / std::sqrt(bias(rest2_));
  }

  NORMA_INLINE void sgd(int64_t i) const {
    const A value = convert<A>(parameter_[i]);
    A direction = convert<A>(grad_[i]) + decay_ * value;
    if (first_ != nullptr) {
      first_[i] = beta1_ * first_[i] + direction;
      direction = nesterov_ ? direction + beta1_ * first_[i] : first_[i];
    }
    parameter_[i] = convert<T>(value - lr_ * direction);
  }

  NORMA_INLINE void adamw(int64_t i) const {
    const A value = convert<A>(parameter_[i]);
    const A grad = convert<A>(grad_[i]);
    const A first = beta1_ * first_[i] + rest1_ * grad;
    const A second = beta2_ * second_[i] + rest2_ * grad * grad;
    first_[i] = first;
    second_[i] = second;
    const A change = step_size_ * first / (std::sqrt(second) * second_scale_ + eps_);
    parameter_[i] = convert<T>(value - (lr_ * decay_ * value + change));
  }

 private:
  T* parameter_;
  const T* grad_;
  A *first_, *second_;
  A beta1_, beta2_, rest1_, rest2_, eps_, lr_, decay_;
  A step_size_ = 0, second_scale_ = 0;
  bool nesterov_;
};

}  // namespace norma::backend
