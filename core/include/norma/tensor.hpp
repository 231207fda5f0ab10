#pragma once

#include <cstdint>
#include <initializer_list>
#include <iosfwd>
#include <map>
#include <memory>
#include <norma/device.hpp>
#include <norma/dtype.hpp>
#include <norma/error.hpp>
#include <norma/export.hpp>
#include <norma/shape.hpp>
#include <string>
#include <type_traits>
#include <vector>

namespace norma {

namespace detail {
struct TensorImpl;

/// The C++ type that is laid out as dtype_of<T>().
template <class T, DType Stored = dtype_of<T>()>
using StoredAs =
    std::conditional_t<is_floating(Stored), std::conditional_t<Stored == DType::f32, float, double>,
                       std::conditional_t<Stored == DType::i64, std::int64_t,
                                          std::conditional_t<Stored == DType::i32, std::int32_t, std::uint8_t>>>;
}  // namespace detail

struct TensorOptions {
  DType dtype = DType::f32;
  Device device = {};
};

/// A shared handle to a strided view of a buffer. Copies are shallow.
class NORMA_API Tensor {
 public:
  Tensor() = default;  // undefined: stands for "no weight", "no gradient yet"
  explicit Tensor(std::shared_ptr<detail::TensorImpl> impl) : impl_(std::move(impl)) {}
  Tensor(const Tensor&) = default;
  Tensor(Tensor&&) noexcept = default;
  // &-qualified, so that `x.grad() = g` does not compile.
  Tensor& operator=(const Tensor&) & = default;
  Tensor& operator=(Tensor&&) & noexcept = default;
  ~Tensor() = default;

  bool defined() const { return impl_ != nullptr; }
  Shape shape() const;
  std::int64_t size(int axis) const;
  std::int64_t stride(int axis) const;  // in elements
  std::int64_t numel() const;
  int rank() const;
  DType dtype() const;
  Device device() const;
  TensorOptions options() const;
  bool is_contiguous() const;

  // Differentiable. Views share the buffer.
  [[nodiscard]] Tensor to(DType dtype) const;
  [[nodiscard]] Tensor to(Device device) const;
  /// One size may be -1. A view if this tensor is contiguous, else a copy.
  [[nodiscard]] Tensor reshape(const Shape& shape) const;
  [[nodiscard]] Tensor transpose(int a, int b) const;
  [[nodiscard]] Tensor permute(const Axes& axes) const;
  /// As in Python: negative bounds count from the end, and both are clamped to the axis.
  [[nodiscard]] Tensor slice(int axis, std::int64_t begin, std::int64_t end, std::int64_t step = 1) const;
  /// A size of -1 keeps that axis as it is.
  [[nodiscard]] Tensor expand(const Shape& shape) const;
  [[nodiscard]] Tensor contiguous() const;
  [[nodiscard]] Tensor clone() const;

  // These wait for the device, and convert from the tensor's dtype. Elements come in row-major order.
  template <class T>
  T item() const {
    require_one_element();
    detail::StoredAs<T> value{};
    read_into(&value, dtype_of<T>());
    return static_cast<T>(value);
  }
  template <class T>
  std::vector<T> to_vector() const {
    std::vector<detail::StoredAs<T>> values(numel());
    read_into(values.data(), dtype_of<T>());
    if constexpr (std::is_same_v<T, detail::StoredAs<T>>) {
      return values;
    } else {
      return std::vector<T>(values.begin(), values.end());
    }
  }

  /// Returns the same handle. It is called for its effect too, so the result may be dropped.
  Tensor set_requires_grad(bool on = true);
  bool requires_grad() const;
  [[nodiscard]] Tensor grad() const;
  void set_grad(const Tensor& grad);
  void zero_grad();  // makes grad() undefined
  [[nodiscard]] Tensor detach() const;

  // In place, never recorded. A backward pass that needs the old values throws.
  void copy_from(const Tensor& source);  // converts dtype and device, and broadcasts
  void fill(double value);
  void* data_ptr() const;

  /// The engine's side of the handle. Throws if the tensor is undefined.
  detail::TensorImpl& impl() const;
  /// Whether no other handle or view refers to this tensor's buffer.
  bool is_sole_owner() const;

 private:
  void require_one_element() const;
  void read_into(void* host, DType dtype) const;

  std::shared_ptr<detail::TensorImpl> impl_;
};

NORMA_API std::ostream& operator<<(std::ostream& out, const Tensor& tensor);

using StateDict = std::map<std::string, Tensor>;

}  // namespace norma
