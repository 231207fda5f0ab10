// A scale s and a shift t for each sample and channel. (x̂·γ + β)·(1 + s) + t is the plain formula with a weight and a
// bias for each sample, so the kernels' loops know nothing of them.
#pragma once

#include "core/backend/norm.hpp"
#include "core/backend/sums.hpp"

namespace norma::backend {

template <class A>
NORMA_INLINE A modulated_weight(A weight, A scale) {
  return weight * (1 + scale);
}
template <class A>
NORMA_INLINE A modulated_bias(A bias, A scale, A shift) {
  return bias * (1 + scale) + shift;
}

/// Takes the gradients of one sample's bias and weight. Writes those of s and t, and returns the sample's terms of dβ
/// and dγ.
template <class A>
NORMA_INLINE GradSums<double> split_modulated_grads(const NormBackward& job, int64_t sample, int64_t channel,
                                                    GradSums<A> grads) {
  const int64_t index = sample * job.all_channels() + channel;
  const double weight = job.weight ? job.weight.load_float<A>(channel) : 1;
  const double bias = job.bias ? job.bias.load_float<A>(channel) : 0;
  const double factor = 1.0 + (job.sample_scale ? job.sample_scale.load_float<A>(index) : 0);
  if (job.dsample_scale) job.dsample_scale.store_float(index, A(grads.g_x_hat * weight + grads.g * bias));
  if (job.dsample_shift) job.dsample_shift.store_float(index, grads.g);
  return {grads.g * factor, grads.g_x_hat * factor};
}

}  // namespace norma::backend
