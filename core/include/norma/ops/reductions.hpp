// More reductions, cumulative sums and sorting.
//
// As in PyTorch, these take 0 and -1 as the axis of a scalar.
#pragma once

#include <cstdint>
#include <norma/export.hpp>
#include <norma/tensor.hpp>

namespace norma::ops {

/// The smallest of all elements, or the smallest over `axes`, which stay with size 1 if `keepdim` is set. A NaN counts
/// as the smallest value, and equal values share the gradient evenly. Throws Error if a reduced axis is empty.
[[nodiscard]] NORMA_API Tensor min(const Tensor& x);
[[nodiscard]] NORMA_API Tensor min(const Tensor& x, const Axes& axes, bool keepdim = false);

/// The variance of all elements of a floating-point x, or that over `axes`, which stay with size 1 if `keepdim` is set.
/// For n elements, it divides the sum of the squared deviations by n − correction, or by 0 if that is negative.
[[nodiscard]] NORMA_API Tensor var(const Tensor& x);
[[nodiscard]] NORMA_API Tensor var(const Tensor& x, const Axes& axes, double correction = 1, bool keepdim = false);

/// sqrt(Σx²) of all elements of a floating-point x, or that over `axes`, which stay with size 1 if `keepdim` is set.
/// Its gradient at zero is 0, and the squares neither overflow nor underflow.
[[nodiscard]] NORMA_API Tensor vector_norm(const Tensor& x);
[[nodiscard]] NORMA_API Tensor vector_norm(const Tensor& x, const Axes& axes, bool keepdim = false);

/// log(Σexp(x)) over `axes`, which stay with size 1 if `keepdim` is set. Large values do not overflow, an empty axis
/// gives −∞, and integers give f32.
[[nodiscard]] NORMA_API Tensor logsumexp(const Tensor& x, const Axes& axes, bool keepdim = false);

/// The sum of each element and those before it along `axis`. Floating-point values are added in f64 and keep their
/// dtype. Integers and booleans give i64.
[[nodiscard]] NORMA_API Tensor cumsum(const Tensor& x, int axis);

/// The result of `sort` and `topk`.
struct Sorted {
  Tensor values;   ///< The elements in their new order. They are differentiable.
  Tensor indices;  ///< The i64 index that each had along the axis.
};

/// Sorts x, of any dtype, along `axis`. Equal values keep their order, and a NaN counts as the largest value.
[[nodiscard]] NORMA_API Sorted sort(const Tensor& x, int axis = -1, bool descending = false);

/// The first k elements along `axis` of the descending `sort`, or of the ascending one if `largest` is false. Throws
/// Error unless k is from 0 to the size of the axis.
[[nodiscard]] NORMA_API Sorted topk(const Tensor& x, std::int64_t k, int axis = -1, bool largest = true);

}  // namespace norma::ops
