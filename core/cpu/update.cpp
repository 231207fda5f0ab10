// Optimizer steps, compiled once for each of Highway's targets.
#include <hwy/highway.h>

#include "core/cpu/kernels.hpp"

HWY_BEFORE_NAMESPACE();
namespace norma::cpu::HWY_NAMESPACE {
namespace {

template <class T, class A>
void update_range(const Updater<A> updater, const UpdateTarget& target, int64_t begin, int64_t end) {
  T* values = target.parameter.as<T>();
  const auto* grads = static_cast<const T*>(target.grad);
  auto* first = static_cast<A*>(target.first_moment);
  auto* second = static_cast<A*>(target.second_moment);
  float* master = target.master;
  const A factor = target.grad_factor != nullptr ? static_cast<A>(*target.grad_factor) : 1;
  const auto each = [&](auto rule) HWY_ATTR {
#pragma omp simd
    for (int64_t i = begin; i < end; ++i) {
      if constexpr (std::is_same_v<T, A>) {
        values[i] = rule(values[i], scaled_grad(grads[i], factor), i);
      } else {
        master[i] = rule(unrounded(values[i], master[i]), scaled_grad(grads[i], factor), i);
        values[i] = convert<T>(master[i]);
      }
    }
  };
  if (grads == nullptr) {
#pragma omp simd
    for (int64_t i = begin; i < end; ++i) first[i] = updater.average(convert<A>(values[i]), first[i]);
  } else if (second != nullptr) {
    each([=](A value, A grad, int64_t i) HWY_ATTR { return updater.adamw(value, grad, first[i], second[i]); });
  } else if (first != nullptr) {
    each([=](A value, A grad, int64_t i) HWY_ATTR { return updater.sgd(value, grad, first[i]); });
  } else {
    each([=](A value, A grad, int64_t /*i*/) HWY_ATTR {
      A none = 0;
      return updater.sgd(value, grad, none);
    });
  }
}

}  // namespace

void update(const UpdateRule& rule, double lr, const UpdateTarget& target) {
  with_float_type(target.parameter.dtype, [&]<class T>(T /*type*/) {
    const Updater<Wide<T>> updater(rule, target, lr, *target.step);
    parallel_for(target.count, target.count * 16,
                 [&](int64_t first, int64_t last) { update_range<T>(updater, target, first, last); });
  });
}

}  // namespace norma::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
