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

template <class = void>  // so that tensor({{1}, {2}}) is a column
[[nodiscard]] Tensor tensor(std::initializer_list<double> values, const TensorOptions& options = {}) {
  return detail::from_host(values.begin(), values.size(), DType::f64, values.size())
      .to(options.dtype)
      .to(options.device);
}
[[nodiscard]] NORMA_API Tensor tensor(std::initializer_list<std::initializer_list<double>> rows,
                                      const TensorOptions& options = {});

/// A copy on the CPU, in the dtype of T.
template <class T>
[[nodiscard]] Tensor from_vector(const std::vector<T>& values, const Shape& shape) {
  if constexpr (std::is_same_v<T, detail::StoredAs<T>>) {
    return detail::from_host(values.data(), values.size(), dtype_of<T>(), shape);
  } else {
    const std::vector<detail::StoredAs<T>> stored(values.begin(), values.end());
    return detail::from_host(stored.data(), stored.size(), dtype_of<T>(), shape);
  }
}

/// Borrows memory that the caller owns, on the CPU or on a GPU. No strides means contiguous.
[[nodiscard]] NORMA_API Tensor from_blob(const void* data, const Shape& shape, const TensorOptions& options = {},
                                         const std::vector<std::int64_t>& strides = {});

[[nodiscard]] NORMA_API Tensor empty(const Shape& shape, const TensorOptions& options = {});
[[nodiscard]] NORMA_API Tensor zeros(const Shape& shape, const TensorOptions& options = {});
[[nodiscard]] NORMA_API Tensor ones(const Shape& shape, const TensorOptions& options = {});
[[nodiscard]] NORMA_API Tensor full(const Shape& shape, double value, const TensorOptions& options = {});
[[nodiscard]] NORMA_API Tensor arange(std::int64_t count, const TensorOptions& options = {});

/// One seed gives the same stream on the CPU and on a GPU.
NORMA_API void manual_seed(std::uint64_t seed);
[[nodiscard]] NORMA_API Tensor rand(const Shape& shape, const TensorOptions& options = {});  // in [0, 1)
[[nodiscard]] NORMA_API Tensor randn(const Shape& shape, const TensorOptions& options = {});
[[nodiscard]] NORMA_API Tensor randperm(std::int64_t count, Device device = {});  // i64
/// Two i64 on the CPU: the seed, and the number of draws since.
[[nodiscard]] NORMA_API Tensor rng_state(Device device);
NORMA_API void set_rng_state(Device device, const Tensor& state);

}  // namespace norma
