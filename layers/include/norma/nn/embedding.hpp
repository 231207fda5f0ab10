#pragma once

#include <norma/export.hpp>
#include <norma/nn/module.hpp>

namespace norma::nn {

/// A table of `count` rows, which start as standard normal values.
class NORMA_API Embedding : public Module {
 public:
  Embedding(std::int64_t count, std::int64_t width);
  void visit(Visitor& visitor) override;
  [[nodiscard]] Tensor operator()(const Tensor& indices) const;
  [[nodiscard]] Tensor with_weight(const Tensor& indices, const Tensor& weight) const;

  Tensor weight;
};

}  // namespace norma::nn
