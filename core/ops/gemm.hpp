// Matrix products of tensors, for the operations that are made of them. Only matmul_in is recorded.
#pragma once

#include "core/autograd/tape.hpp"

namespace norma::detail {

/// The last two axes, swapped.
[[nodiscard]] Tensor transposed(const Tensor& x);

/// [..., k] as [rows, k]. It is recorded.
[[nodiscard]] Tensor as_rows(const Tensor& x);

backend::GemmSizes sizes_of(const Tensor& a, const Tensor& b);

/// Checks two operands, and returns the dtype that their product runs in.
DType common_dtype(std::string_view op, std::string_view name, const Tensor& other, const Tensor& first);

/// matmul of checked operands, which are rounded to `dtype`. If that has 16 bits, the result may be f32. It is
/// recorded.
[[nodiscard]] Tensor matmul_in(DType dtype, const Tensor& a, const Tensor& b, DType result);

/// Checks the arguments of `linear`, and returns the dtype that its product runs in.
DType check_linear(std::string_view op, const Tensor& x, const Tensor& weight, const Tensor& bias);

/// Saves an operand's `copy` in the product's dtype. Of a narrower constant, such as a frozen weight, it saves the
/// original, which backward widens again.
[[nodiscard]] Saved save_operand(const Tensor& original, const Tensor& copy);

/// GEMMs that go to the device together: of [..., k] and a matrix, or of two equal batches of matrices.
class GemmGroup {
 public:
  GemmGroup(DType dtype, Device device) : dtype_(dtype), device_(device) {}

  /// The dtype of a result: `wanted`, if the device can write that.
  DType result_dtype(DType wanted) const { return size_of(dtype_) == 2 && wanted == DType::f32 ? wanted : dtype_; }
  /// a·b + bias, whose values are there after run(). A contiguous `total` of the result's dtype takes the bias's place,
  /// and is added to in place.
  Tensor add(Tensor a, Tensor b, const Tensor& bias, DType wanted, const Tensor& total = {});
  /// The sums of the rows of the last product's `a`, or an undefined tensor if that product cannot give them.
  Tensor add_row_sums(DType dtype);
  /// Runs the products that were added since the last time, and lets go of their operands.
  void run();
  /// Runs the only product, whose result is `out`, and returns that result's `gelu_tanh` from the same kernel. If the
  /// device has no such kernel, it runs nothing and returns an undefined tensor.
  Tensor run_with_gelu(const Tensor& out) const;

 private:
  DType dtype_;
  Device device_;
  std::array<backend::Gemm, 2> jobs_ = {};
  std::array<std::array<Tensor, 3>, 2> operands_;
  std::vector<std::pair<Tensor, Tensor>> additions_;  // the totals that the device cannot add to, and their products
  std::size_t count_ = 0;
  bool last_is_queued_ = false;
};

}  // namespace norma::detail
