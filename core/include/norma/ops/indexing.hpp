// Views that add, drop and split axes, and operations that pick and place elements.
//
// They take tensors of any dtype, and are differentiable for floating-point ones. Indices in a tensor are i64, i32 or
// u8, and each is at least 0 and below the size of its axis. A GPU reports one that is not when the thread next waits.
#pragma once

#include <cstdint>
#include <norma/export.hpp>
#include <norma/tensor.hpp>
#include <optional>
#include <vector>

namespace norma::ops {

/// A view with a new axis of size 1, which is the result's `axis`.
[[nodiscard]] NORMA_API Tensor unsqueeze(const Tensor& x, int axis);

/// A view without the axes of size 1, or without those of `axes` that have size 1.
[[nodiscard]] NORMA_API Tensor squeeze(const Tensor& x);
[[nodiscard]] NORMA_API Tensor squeeze(const Tensor& x, const Axes& axes);

/// A view of the slice at `index` along `axis`, which the result does not have. A negative index counts from the end.
[[nodiscard]] NORMA_API Tensor select(const Tensor& x, int axis, std::int64_t index);

/// Views of the consecutive parts of x along `axis`. Each has `size` indices, except that the last may have fewer, or
/// they have the given `sizes`, which must add up to the size of the axis.
[[nodiscard]] NORMA_API std::vector<Tensor> split(const Tensor& x, std::int64_t size, int axis = 0);
[[nodiscard]] NORMA_API std::vector<Tensor> split(const Tensor& x, const std::vector<std::int64_t>& sizes,
                                                  int axis = 0);

/// Joins one or more tensors of one shape along a new axis, which is the result's `axis`.
[[nodiscard]] NORMA_API Tensor stack(const std::vector<Tensor>& parts, int axis = 0);

/// A copy of x in which `source`, converted to x's dtype, takes the place of `x.slice(axis, begin, end, step)`. It must
/// have that slice's shape. An absent bound is that end of the axis.
[[nodiscard]] NORMA_API Tensor slice_scatter(const Tensor& x, const Tensor& source, int axis = 0,
                                             std::optional<std::int64_t> begin = {},
                                             std::optional<std::int64_t> end = {}, std::int64_t step = 1);

/// Picks one element of x for each index: along axis 1, result[i, j, k] = x[i, indices[i, j, k], k]. `indices` has x's
/// rank, and is no larger than x on the other axes.
[[nodiscard]] NORMA_API Tensor gather(const Tensor& x, int axis, const Tensor& indices);

/// A copy of x to which one element of `source` is added for each index: along axis 1,
/// result[i, indices[i, j, k], k] += source[i, j, k]. `indices` is as in `gather`, and `source` has x's dtype and is no
/// smaller than `indices` on any axis. The order of the additions is the same in each run.
[[nodiscard]] NORMA_API Tensor scatter_add(const Tensor& x, int axis, const Tensor& indices, const Tensor& source);

/// An i64 tensor with a new last axis of size `classes`, which is 1 at each of `indices` and 0 elsewhere.
[[nodiscard]] NORMA_API Tensor one_hot(const Tensor& indices, std::int64_t classes);

/// A copy of x with the order of its elements reversed along each of `axes`.
[[nodiscard]] NORMA_API Tensor flip(const Tensor& x, const Axes& axes);

/// A copy of the matrices x [..., rows, columns] with zeros where column − row is above `diagonal`.
[[nodiscard]] NORMA_API Tensor tril(const Tensor& x, std::int64_t diagonal = 0);

}  // namespace norma::ops
