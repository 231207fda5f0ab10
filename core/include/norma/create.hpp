// Functions that make tensors, and the state of the random numbers.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <norma/export.hpp>
#include <norma/tensor.hpp>
#include <type_traits>
#include <vector>

namespace norma {

namespace detail {
[[nodiscard]] NORMA_API Tensor from_host(const void* data, std::size_t count, DType dtype, const Shape& shape);
}  // namespace detail

/// A tensor of one axis with the given values, as in `tensor({1, 2, 3})`.
template <class = void>  // so that tensor({{1}, {2}}) is a column
[[nodiscard]] Tensor tensor(std::initializer_list<double> values, const TensorOptions& options = {}) {
  return detail::from_host(values.begin(), values.size(), DType::f64, values.size())
      .to(options.dtype)
      .to(options.device);
}

/// A matrix with the given rows, as in `tensor({{1, 2}, {3, 4}})`. Throws Error if their lengths differ.
[[nodiscard]] NORMA_API Tensor tensor(std::initializer_list<std::initializer_list<double>> rows,
                                      const TensorOptions& options = {});

/// Copies `values`, in row-major order, to a tensor on the CPU whose dtype is `dtype_of<T>()`. Throws Error unless
/// `shape` has that many elements.
template <class T>
[[nodiscard]] Tensor from_vector(const std::vector<T>& values, const Shape& shape) {
  if constexpr (std::is_same_v<T, detail::StoredAs<T>>) {
    return detail::from_host(values.data(), values.size(), dtype_of<T>(), shape);
  } else {
    const std::vector<detail::StoredAs<T>> stored(values.begin(), values.end());
    return detail::from_host(stored.data(), stored.size(), dtype_of<T>(), shape);
  }
}

/// Wraps memory on the CPU or on a GPU without a copy. The caller owns the memory, and keeps it alive while the tensor
/// or a view of it is in use. `strides` count elements, and none means contiguous. Throws Error if `data` is not
/// aligned to its dtype, or if a stride is negative.
[[nodiscard]] NORMA_API Tensor from_blob(const void* data, const Shape& shape, const TensorOptions& options = {},
                                         const std::vector<std::int64_t>& strides = {});

/// A contiguous tensor whose elements are not initialised.
[[nodiscard]] NORMA_API Tensor empty(const Shape& shape, const TensorOptions& options = {});

/// A tensor filled with 0.
[[nodiscard]] NORMA_API Tensor zeros(const Shape& shape, const TensorOptions& options = {});

/// A tensor filled with 1.
[[nodiscard]] NORMA_API Tensor ones(const Shape& shape, const TensorOptions& options = {});

/// A tensor filled with `value`, converted to the dtype.
[[nodiscard]] NORMA_API Tensor full(const Shape& shape, double value, const TensorOptions& options = {});

/// A scalar, as in `tensor(0.07)`.
[[nodiscard]] inline Tensor tensor(double value, const TensorOptions& options = {}) { return full({}, value, options); }

/// The values 0, 1, ..., count − 1. The default dtype is f32 here too, so ask for i64 to make indices.
[[nodiscard]] NORMA_API Tensor arange(std::int64_t count, const TensorOptions& options = {});

/// Restarts the random numbers of every device. One seed gives the same sequence on the CPU and on a GPU, and a program
/// starts with seed 0. All threads share a device's sequence.
NORMA_API void manual_seed(std::uint64_t seed);

/// Uniform random numbers in [0, 1). The dtype must be floating-point.
[[nodiscard]] NORMA_API Tensor rand(const Shape& shape, const TensorOptions& options = {});

/// Standard normal random numbers. The dtype must be floating-point.
[[nodiscard]] NORMA_API Tensor randn(const Shape& shape, const TensorOptions& options = {});

/// A random permutation of 0, 1, ..., count − 1, as i64.
[[nodiscard]] NORMA_API Tensor randperm(std::int64_t count, Device device = {});

/// A copy of the device's random state, as two i64 on the CPU: the seed, and the number of draws since it was set.
[[nodiscard]] NORMA_API Tensor rng_state(Device device);

/// Restores a state that `rng_state` returned. Throws Error unless `state` is i64 of shape [2].
NORMA_API void set_rng_state(Device device, const Tensor& state);

}  // namespace norma
