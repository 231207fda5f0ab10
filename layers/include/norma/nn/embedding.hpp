// A table of learned vectors.
#pragma once

#include <norma/export.hpp>
#include <norma/nn/module.hpp>

namespace norma::nn {

/// Maps integer indices to the rows of a learned table.
class NORMA_API Embedding : public Module {
 public:
  /// Makes `count` rows of `width` standard normal values.
  Embedding(std::int64_t count, std::int64_t width);
  /// Visits `weight`.
  void visit(Visitor& visitor) override;
  /// Returns the rows at `indices`. The result has the shape of `indices`, followed by `width`.
  [[nodiscard]] Tensor operator()(const Tensor& indices) const;
  /// Applies the layer with another table in the place of its own, as WeightNorm does.
  [[nodiscard]] Tensor with_weight(const Tensor& indices, const Tensor& weight) const;

  Tensor weight;  ///< The table, of shape [count, width].
};

}  // namespace norma::nn
