// The optimizers' rules for one element.
#pragma once

#include "core/backend/math.hpp"

namespace norma::backend {

struct UpdateRule {
  /// An average changes only the first moment, and has no gradient. `scale` writes the gradient times its factor in the
  /// parameter's place, and has no state.
  enum class Kind { sgd, adamw, average, scale } kind;
  double beta1 = 0;  // SGD's momentum
  double beta2 = 0, eps = 0;
  bool nesterov = false;
};

/// One parameter. Its gradient has its dtype, and its moments the wide one; unused moments are null.
struct UpdateTarget {
  Array parameter;
  const void* grad;
  void *first_moment = nullptr, *second_moment = nullptr;
  int64_t* step = nullptr;  // the steps so far; the update counts one more
  int64_t count;
  double lr_scale = 0, weight_decay = 0;
  float* master = nullptr;    // a 16-bit parameter's values before they were rounded, and else null
  const double* grad_factor;  // of a clip, or null
  Array rounded = {};         // on a GPU, an f32 parameter's new values may be written in 16 bits too
};

/// A gradient times its factor, with the bits that it would have in memory.
template <class T, class A>
NORMA_INLINE A scaled_grad(T grad, A factor) {
  return convert<A>(convert<T>(math::rounded_product(convert<A>(grad), factor)));
}

/// The value that a step of a 16-bit parameter starts from. If the master does not round to the stored value, the user
/// has overwritten that. A test of the values sees every kind of write, and works in the replay of a graph.
template <class T>
NORMA_INLINE float unrounded(T stored, float master) {
  return convert<T>(master).bits == stored.bits ? master : convert<float>(stored);
}

/// A step count is below 2^kStepBits. A GPU uses the bits above while it updates.
inline constexpr int kStepBits = 36;

/// The rule at one step of one parameter, in the wide type A.
template <class A>
class Updater {
 public:
  NORMA_INLINE Updater(const UpdateRule& rule, const UpdateTarget& target, double base_lr, int64_t step)
      : beta1_(A(rule.beta1)),
        beta2_(A(rule.beta2)),
        rest1_(A(1 - rule.beta1)),
        rest2_(A(1 - rule.beta2)),
        eps_(A(rule.eps)),
        lr_(A(base_lr * target.lr_scale)),
        decay_(A(target.weight_decay)),
        nesterov_(rule.nesterov) {
    if (rule.kind == UpdateRule::Kind::average && step == 1) lr_ = 1;
    if (rule.kind != UpdateRule::Kind::adamw) return;
    // 1 - beta^step, without the cancellation.
    const auto bias = [&](A rest) { return -std::expm1(static_cast<A>(step) * std::log1p(-rest)); };
    step_size_ = lr_ / bias(rest1_);
    second_scale_ = 1 / std::sqrt(bias(rest2_));
  }

  // Each moves the moments on, and returns the new value. Without momentum, `first` is a zero that nobody keeps.
  NORMA_INLINE A sgd(A value, A grad, A& first) const {
    const A direction = grad + decay_ * value;
    first = beta1_ * first + direction;
    return value - lr_ * (nesterov_ ? direction + beta1_ * first : first);
  }

  NORMA_INLINE A adamw(A value, A grad, A& first, A& second) const {
    first = beta1_ * first + rest1_ * grad;
    second = beta2_ * second + rest2_ * grad * grad;
    const A change = step_size_ * first / (std::sqrt(second) * second_scale_ + eps_);
    return value - (lr_ * decay_ * value + change);
  }

  /// The new average. A constant stays as it is, even an infinite one.
  NORMA_INLINE A average(A value, A old) const { return value == old ? old : old + lr_ * (value - old); }

 private:
  A beta1_, beta2_, rest1_, rest2_, eps_, lr_, decay_;
  A step_size_ = 0, second_scale_ = 0;
  bool nesterov_;
};

}  // namespace norma::backend
