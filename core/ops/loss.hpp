// The parts of cross_entropy, which linear_cross_entropy applies to chunks of rows.
#pragma once

#include <norma/ops.hpp>

namespace norma::detail {

/// Checks the labels and the options, for logits of this shape on the device of `beside`.
void check_labels(std::string_view op, const Shape& logits, const Tensor& beside, const Tensor& labels,
                  const CrossEntropyOptions& options);
/// Each row's weighted loss, in the wide dtype.
[[nodiscard]] Tensor row_losses(const Tensor& logits, const Tensor& labels, const CrossEntropyOptions& options);
/// Applies the options' reduction. For a mean or a sum, the losses may already be added up.
[[nodiscard]] Tensor reduced(const Tensor& losses, const Tensor& labels, const CrossEntropyOptions& options);

}  // namespace norma::detail
