// The rules for the tensors of a call to norma::kernels.
#pragma once

#include <forward_list>

#include "core/norm/call.hpp"
#include "core/tensor/tensor_impl.hpp"

namespace norma::kernels {

/// How the tensors of x's shape may lie in memory, in a plain norm. Other calls take any view of any tensor.
enum class Rows { contiguous, strided };

/// Checks the tensors of one call, each on its own and against those before it, so the results come after the inputs.
/// They all have to outlive it.
class Arguments {
 public:
  /// Checks the call's own tensors.
  Arguments(const detail::NormCall& call, Rows rows);

  void input_like_x(std::string_view name, const Tensor& tensor, DType dtype);
  // These return the tensor to write: the given one, or a temporary for a view that may overlap another argument.
  const Tensor& result_like_x(std::string_view name, const Tensor& tensor, DType dtype);
  const Tensor& result(std::string_view name, const Tensor& tensor, const Shape& shape, DType dtype);
  std::span<std::byte> bytes(std::string_view name, const Tensor& tensor, std::int64_t needed, bool written);

  /// Copies the temporaries to their places, and marks the results as changed in place.
  void finish();

 private:
  enum class Kind { parameter, like_x, bytes };
  struct Known {
    const char* name;  // a literal
    detail::Storage* storage;
    detail::AddressRange range;
    bool written, is_contiguous;
  };

  /// False if the tensor is a result that needs a temporary.
  bool add(std::string_view name, const Tensor& tensor, Kind kind, bool written);
  const Tensor& add_result(std::string_view name, const Tensor& tensor, Kind kind);
  void require_like(std::string_view name, const Tensor& tensor, const Shape& shape, DType dtype) const;

  std::string_view op_;
  const Tensor& x_;
  Rows rows_;
  bool is_plain_;
  std::array<Known, std::size_t{2} * detail::Role::kCount> known_;  // the inputs, and no more results than those
  std::size_t count_ = 0;
  std::forward_list<std::pair<Tensor, Tensor>> temporaries_;  // each with its place
};

}  // namespace norma::kernels
