// The norms made of differentiable operations, for a recorded backward pass.
#pragma once

#include "core/tensor/tensor_impl.hpp"

namespace norma::detail {

/// The parameters of a norm, each of which may be undefined. The weight and the bias have x's dtype.
struct NormParameters {
  Tensor weight, bias, padding_mask;
  Tensor scale = {}, shift = {};  // for each sample and channel
};

/// What the kernels compute, for an x that is f32 or f64 and not empty. It reads no pointer of `norm`.
/// `dy` is the gradient that the result will get. Where it is zero, padding changes no gradient, whatever it holds.
[[nodiscard]] Tensor composed_norm(const backend::Norm& norm, const Tensor& x, const NormParameters& parameters,
                                   const Tensor& dy);

/// An input for which plain rows have the result y and these statistics. Its rows have no mean, if they were centred.
[[nodiscard]] Tensor rebuilt_norm_input(const backend::Norm& norm, const Tensor& y, const Tensor& stats,
                                        const NormParameters& parameters);

}  // namespace norma::detail
