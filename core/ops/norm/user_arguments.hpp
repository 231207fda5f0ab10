// The rules for the tensors of a call to norma::kernels.
#pragma once

#include <norma/kernels.hpp>

#include "core/ops/norm/run.hpp"

namespace norma::kernels {

/// How the tensors of x's shape may lie in memory.
enum class Rows { contiguous, strided };

/// Checks the tensors of one call, each on its own and against those before it. They have to outlive it.
class Arguments {
 public:
  /// For a job, whose tensors are contiguous and aligned. The caller has checked any strided rows that it allows.
  explicit Arguments(const detail::NormCall& call, Rows rows = Rows::contiguous);
  /// For recorded operations, which take any view.
  Arguments(std::string_view op, const Tensor& x);

  /// Each returns the tensor's memory.
  void* like_x(std::string_view name, const Tensor& tensor, DType dtype, bool written);
  backend::Array gradient(std::string_view name, const Tensor& grad, const Tensor& parameter);
  backend::Array floating_result(std::string_view name, const Tensor& tensor, const Shape& shape);
  std::span<std::byte> bytes(std::string_view name, const Tensor& tensor, int64_t needed, bool written);
  /// Any tensor that is defined.
  void* add(std::string_view name, const Tensor& tensor, int alignment = 1, bool written = false);

  /// Marks the results as changed in place.
  void count_changes() const;

 private:
  struct Known {
    std::string_view name;
    const Tensor* tensor;
    bool written;
  };

  void* add_rows(std::string_view name, const Tensor& tensor, bool written);
  void* check_overlap(std::string_view name, const Tensor& tensor, bool written);
  void require_like(std::string_view name, const Tensor& tensor, const Shape& shape, DType dtype) const;

  std::string_view op_;
  const Tensor& x_;
  Rows rows_ = Rows::contiguous;
  bool takes_views_ = false;
  std::array<Known, 20> known_ = {};
  std::size_t count_ = 0;
};

/// Throws Error if `grads` asks for the gradient of a step's tensor that `options` lacks.
void refuse_unused_gradients(std::string_view op, const RowNormGrads& grads, const RowNormOptions& options);

}  // namespace norma::kernels
