// The tensor, with its views and its gradient.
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
#include <utility>
#include <vector>

namespace norma {

/// `ops::` reaches every operation. The headers under `norma/ops/` declare theirs only here, because those are short
/// words that a program which says `using namespace norma;` may define for itself.
namespace ops {
using namespace norma;
}  // namespace ops

namespace detail {
struct TensorImpl;
class TapeImpl;

/// The C++ type that is laid out as dtype_of<T>().
template <class T, DType Stored = dtype_of<T>()>
using StoredAs =
    std::conditional_t<is_floating(Stored), std::conditional_t<Stored == DType::f32, float, double>,
                       std::conditional_t<Stored == DType::i64, std::int64_t,
                                          std::conditional_t<Stored == DType::i32, std::int32_t, std::uint8_t>>>;
}  // namespace detail

/// The dtype and device of a new tensor, as in `zeros({2, 3}, {.device = Device::cuda()})`.
struct TensorOptions {
  DType dtype = DType::f32;  ///< The type of the elements.
  Device device = {};        ///< Where the elements are, by default on the CPU.
};

/// A shared handle to a strided view of a buffer. A copy of the handle refers to the same elements and the same
/// gradient. The views, `to`, `contiguous` and `clone` are differentiable. Most methods throw Error on an undefined
/// tensor.
class NORMA_API Tensor {
 public:
  /// An undefined tensor, which stands for an absent weight, mask or gradient.
  Tensor() = default;
  /// Wraps the library's own representation. Programs make tensors with the functions of `<norma/create.hpp>`.
  explicit Tensor(std::shared_ptr<detail::TensorImpl> impl) : impl_(std::move(impl)) {}
  Tensor(const Tensor&) = default;
  Tensor(Tensor&&) noexcept = default;
  // &-qualified, so that `x.grad() = g` does not compile.
  Tensor& operator=(const Tensor&) & = default;
  Tensor& operator=(Tensor&&) & noexcept = default;
  ~Tensor() = default;

  /// Whether this handle refers to a tensor.
  bool defined() const { return impl_ != nullptr; }
  /// The sizes of all axes.
  Shape shape() const;
  /// The size of one axis.
  std::int64_t size(int axis) const;
  /// The distance between neighbours along one axis, in elements.
  std::int64_t stride(int axis) const;
  /// The number of elements.
  std::int64_t numel() const;
  /// The number of axes, which is 0 for a scalar.
  int rank() const;
  /// The type of the elements.
  DType dtype() const;
  /// The device that holds the elements.
  Device device() const;
  /// The dtype and the device, to make another tensor like this one.
  TensorOptions options() const;
  /// Whether the elements lie in row-major order with no gaps.
  bool is_contiguous() const;
  /// Whether the elements lie with no gaps and with axis 1 innermost. Below three axes, this is `is_contiguous`.
  bool is_channels_last() const;

  /// A copy in another dtype, or this tensor if it has that dtype. A float that becomes an integer is truncated and
  /// clamped, and NaN gives 0.
  [[nodiscard]] Tensor to(DType dtype) const;
  /// A copy on another device, or this tensor if it is there already.
  [[nodiscard]] Tensor to(Device device) const;
  /// Both of those, as in `x.to(y.options())`.
  [[nodiscard]] Tensor to(const TensorOptions& options) const { return to(options.device).to(options.dtype); }
  /// The same elements in another shape, of which one size may be -1 and is then inferred. The result is a view if this
  /// tensor is contiguous, and otherwise a copy.
  [[nodiscard]] Tensor reshape(const Shape& shape) const;
  /// A view in which the axes a and b are swapped.
  [[nodiscard]] Tensor transpose(int a, int b) const;
  /// A view whose axis i is this tensor's axis `axes[i]`. Each axis must be named once.
  [[nodiscard]] Tensor permute(const Axes& axes) const;
  /// A view of every `step`-th index from `begin` up to `end` along one axis. As in Python, a negative bound counts
  /// from the end, and both are clamped to the axis. `step` is 1 or more.
  [[nodiscard]] Tensor slice(int axis, std::int64_t begin, std::int64_t end, std::int64_t step = 1) const;
  /// A view that broadcasts this tensor to `shape`. A size of -1 keeps that axis as it is.
  [[nodiscard]] Tensor expand(const Shape& shape) const;
  /// This tensor if it is contiguous, and otherwise a contiguous copy.
  [[nodiscard]] Tensor contiguous() const;
  /// The same shape and values with axis 1 innermost in memory, which is a view if this tensor lies so already.
  /// Convolutions, pooling, `group_norm`, `cat`, `to` and element-wise operations keep that layout, in both passes.
  /// They do so only for what descends from this call, and not for a permuted view that happens to have its strides.
  [[nodiscard]] Tensor channels_last() const;
  /// A contiguous copy in a buffer of its own.
  [[nodiscard]] Tensor clone() const;

  /// Waits for the device and returns the only element, converted to T. Throws Error unless there is exactly one.
  template <class T>
  T item() const {
    require_one_element();
    detail::StoredAs<T> value{};
    read_into(&value, dtype_of<T>());
    return static_cast<T>(value);
  }
  /// Waits for the device and returns the elements in row-major order, converted to T.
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

  /// Makes this floating-point tensor a leaf, in whose `grad()` a backward pass adds up its gradient, or with `false` a
  /// constant. It returns the same handle. Throws Error for a result of the live tape, which needs `detach()` first.
  Tensor set_requires_grad(bool on = true);
  /// Whether this is a leaf, or a result that the innermost tape has recorded. It is false for an undefined tensor.
  bool requires_grad() const;
  /// The gradient that backward passes have added up for this leaf. It is undefined until one reaches the leaf.
  [[nodiscard]] Tensor grad() const;
  /// Replaces the gradient with `grad`, without a copy. An undefined tensor clears it. Throws Error unless any other
  /// has this tensor's shape, dtype and device.
  void set_grad(const Tensor& grad);
  /// Makes `grad()` undefined, so that the next backward pass starts afresh.
  void zero_grad();
  /// A view of the same elements that is a constant to every tape.
  [[nodiscard]] Tensor detach() const;

  /// Overwrites the elements with those of `source`, which is broadcast and may have any dtype and device. This is
  /// never recorded, and a backward pass that needs the old values throws Error. The target must not be an expanded
  /// view.
  void copy_from(const Tensor& source);
  /// Overwrites every element with `value`. Like `copy_from`, it is never recorded.
  void fill(double value);
  /// The address of the first element, on the tensor's device. It does not wait for queued work, and a tape does not
  /// notice a write through it.
  void* data_ptr() const;

  /// The library's own representation, which is not public. Throws Error if the tensor is undefined.
  detail::TensorImpl& impl() const;
  /// Whether no other handle or view refers to this tensor's buffer. It is false for borrowed memory.
  bool is_sole_owner() const;

 private:
  friend class detail::TapeImpl;
  void require_one_element() const;
  void read_into(void* host, DType dtype) const;

  std::shared_ptr<detail::TensorImpl> impl_;
};

/// Waits for the device and prints the dtype, shape, device and elements. Above 1000 elements, it shows only the ends
/// of each axis.
NORMA_API std::ostream& operator<<(std::ostream& out, const Tensor& tensor);

/// Tensors by name, such as the parameters of a model or the contents of a file.
using StateDict = std::map<std::string, Tensor>;

}  // namespace norma
