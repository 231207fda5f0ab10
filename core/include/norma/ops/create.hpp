// More functions that make tensors, and sampling.
#pragma once

#include <cstdint>
#include <norma/export.hpp>
#include <norma/tensor.hpp>

namespace norma::ops {

/// Zeros with x's shape, dtype and device. They are channels-last if x is.
[[nodiscard]] NORMA_API Tensor zeros_like(const Tensor& x);

/// Standard normal random numbers with the shape, dtype and device of a floating-point x. They are channels-last if x
/// is.
[[nodiscard]] NORMA_API Tensor randn_like(const Tensor& x);

/// `steps` evenly spaced values from `start` to `end`, both included. They are computed in f64 and rounded once.
[[nodiscard]] NORMA_API Tensor linspace(double start, double end, std::int64_t steps,
                                        const TensorOptions& options = {});

/// Uniform random i64 from `low`, or from 0, up to `high`, which is left out. Throws Error unless `low` is below
/// `high`, and both and their difference are within ±2^53.
[[nodiscard]] NORMA_API Tensor randint(std::int64_t low, std::int64_t high, const Shape& shape, Device device = {});
[[nodiscard]] NORMA_API Tensor randint(std::int64_t high, const Shape& shape, Device device = {});

/// Draws `samples` i64 indices from each row of the floating-point `weights`, [classes] or [rows, classes], with
/// probabilities in proportion to them. Without `replacement`, a row gives each index at most once, and those of weight
/// zero last. Throws Error if a weight is negative or not finite, or if a row is all zeros. A GPU reports that when the
/// thread next waits for it, as an index that is out of range.
[[nodiscard]] NORMA_API Tensor multinomial(const Tensor& weights, std::int64_t samples, bool replacement = false);

}  // namespace norma::ops
