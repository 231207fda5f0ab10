// A kernel that writes a buffer may leave beside it what a later pass over that buffer would compute. The results are
// the same with and without these by-products, so an operation takes one if it is there and otherwise does the work.
#pragma once

#include "core/tensor/tensor_impl.hpp"

namespace norma::detail {

/// Whether a kernel that writes this tensor may leave by-products: it is all of a GPU's buffer, which only Norma
/// writes.
bool takes_by_products(const Tensor& tensor);
/// Notes the by-products of the tensor's present values.
void leave_by_products(const Tensor& tensor, Tensor rounded, Tensor column_sums = {});
/// For the sole owner of a buffer, who is about to overwrite it or to hand it to a user.
inline void drop_by_products(const Tensor& tensor) { tensor.impl().storage->by_products = {}; }

/// The same view of the buffer's rounded copy, which is only to be read. It is undefined if there is none of this
/// dtype.
[[nodiscard]] Tensor rounded_by_product(const Tensor& tensor, DType dtype);
/// The sum over all axes but the last, or undefined. Only the first caller gets it.
[[nodiscard]] Tensor column_sums_by_product(const Tensor& tensor);
/// Where an optimizer is to write the rounded copy of a parameter's next values, or undefined.
[[nodiscard]] Tensor next_rounded_copy(const Tensor& parameter);

}  // namespace norma::detail
