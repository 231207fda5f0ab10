// Bounds, logic, more activations and losses, and rotary embeddings.
//
// These are made of the operations of `<norma/ops.hpp>`, whose rules for dtypes and broadcasting they follow.
#pragma once

#include <norma/export.hpp>
#include <norma/tensor.hpp>
#include <optional>

namespace norma::ops {

/// Raises the elements below `low` to it, and then lowers those above `high` to it. One bound may be absent, as in
/// `clamp(x, {}, 1)`. NaN stays NaN, and gets no gradient. Integers keep their dtype if the bounds are whole numbers.
[[nodiscard]] NORMA_API Tensor clamp(const Tensor& x, std::optional<double> low, std::optional<double> high = {});

/// The smaller of each pair of elements, or NaN if either is NaN. Equal elements share the gradient evenly.
[[nodiscard]] NORMA_API Tensor minimum(const Tensor& a, const Tensor& b);

/// The larger of each pair of elements, or NaN if either is NaN. Equal elements share the gradient evenly.
[[nodiscard]] NORMA_API Tensor maximum(const Tensor& a, const Tensor& b);

/// A boolean tensor that is true where neither a nor b is zero. They may have any dtypes.
[[nodiscard]] NORMA_API Tensor logical_and(const Tensor& a, const Tensor& b);

/// A boolean tensor that is true where a or b is not zero. They may have any dtypes.
[[nodiscard]] NORMA_API Tensor logical_or(const Tensor& a, const Tensor& b);

/// A boolean tensor that is true where x, of any dtype, is zero.
[[nodiscard]] NORMA_API Tensor logical_not(const Tensor& x);

/// Takes `value`, converted to x's dtype, where the boolean `mask` is true, and x elsewhere. The two broadcast.
[[nodiscard]] NORMA_API Tensor masked_fill(const Tensor& x, const Tensor& mask, double value);

/// x where it is positive, and x · slope elsewhere, for a floating-point x.
[[nodiscard]] NORMA_API Tensor leaky_relu(const Tensor& x, double slope = 0.01);

/// log(1 + exp(x)) for each element of a floating-point x, and x itself above 20.
[[nodiscard]] NORMA_API Tensor softplus(const Tensor& x);

/// silu(a)·b, where a and b are the first and the second half of x's last axis, whose size is even.
[[nodiscard]] NORMA_API Tensor swiglu(const Tensor& x);

/// The mean of −t · log(sigmoid(z)) − (1 − t) · log(1 − sigmoid(z)) over the floating-point logits z and the targets t,
/// which have the same shape and any dtype. Large logits do not overflow.
[[nodiscard]] NORMA_API Tensor binary_cross_entropy_with_logits(const Tensor& logits, const Tensor& targets);

/// The mean of |prediction − target| over all elements. The two broadcast, and `prediction` is floating-point. It
/// throws Error if both have to be repeated, as [3, 1] and [3] do.
[[nodiscard]] NORMA_API Tensor l1_loss(const Tensor& prediction, const Tensor& target);

/// Rotates each pair (a, b) of the elements i and i + width/2 of the last axis to (a·cos − b·sin, b·cos + a·sin).
/// `cos` and `sin` broadcast to [..., width/2]. All three are floating-point, and the result is rounded once, to x's
/// dtype.
[[nodiscard]] NORMA_API Tensor rotary(const Tensor& x, const Tensor& cos, const Tensor& sin);

}  // namespace norma::ops
