#pragma once

#include <norma/export.hpp>
#include <norma/nn/linear.hpp>

namespace norma::nn {

/// From [batch, length, heads·width] to a view [batch, heads, length, width], and back.
[[nodiscard]] NORMA_API Tensor split_heads(const Tensor& x, std::int64_t heads);
[[nodiscard]] NORMA_API Tensor join_heads(const Tensor& x);

struct MultiheadAttentionConfig {
  bool causal = false;
  double dropout = 0;
  bool bias = true;
};

/// PyTorch's layer with batch_first: inputs are [batch, length, width]. A padding mask is boolean [batch, keys].
class NORMA_API MultiheadAttention : public Module {
 public:
  MultiheadAttention(std::int64_t width, std::int64_t heads, const MultiheadAttentionConfig& config = {});
  void visit(Visitor& visitor) override;
  /// Attention of x to itself.
  [[nodiscard]] Tensor operator()(const Tensor& x, const Tensor& padding_mask = {}) const;
  [[nodiscard]] Tensor operator()(const Tensor& query, const Tensor& key, const Tensor& value,
                                  const Tensor& padding_mask = {}) const;

  Tensor in_proj_weight, in_proj_bias;  // of the queries, the keys and the values, one after the other
  Linear out_proj;

 private:
  std::int64_t heads_;
  MultiheadAttentionConfig config_;
};

}  // namespace norma::nn
