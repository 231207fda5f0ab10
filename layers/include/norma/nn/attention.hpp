// Multi-head attention.
#pragma once

#include <norma/export.hpp>
#include <norma/nn/linear.hpp>

namespace norma::nn {

/// Turns [batch, length, heads·width] into [batch, heads, length, width]. The result is a view.
[[nodiscard]] NORMA_API Tensor split_heads(const Tensor& x, std::int64_t heads);

/// Turns [batch, heads, length, width] into [batch, length, heads·width], which undoes `split_heads`.
[[nodiscard]] NORMA_API Tensor join_heads(const Tensor& x);

/// The options of MultiheadAttention.
struct MultiheadAttentionConfig {
  bool causal = false;  ///< Lets query i see only the keys 0 to i.
  double dropout = 0;   ///< The probability of dropout on the attention weights, in training.
  bool bias = true;     ///< Gives the projections biases, which start at 0.
};

/// PyTorch's layer of this name with `batch_first`, except that it returns no attention weights. Inputs are
/// [batch, length, width]. A padding mask is boolean [batch, keys], and true marks a key that no query sees.
class NORMA_API MultiheadAttention : public Module {
 public:
  /// Throws Error unless `heads` divides `width`.
  MultiheadAttention(std::int64_t width, std::int64_t heads, const MultiheadAttentionConfig& config = {});
  /// Visits `in_proj_weight`, `in_proj_bias` and `out_proj`.
  void visit(Visitor& visitor) override;
  /// The attention of x to itself, in x's shape.
  [[nodiscard]] Tensor operator()(const Tensor& x, const Tensor& padding_mask = {}) const;
  /// The attention of `query` to `key` and `value`, which have the same length. The result has the query's shape.
  [[nodiscard]] Tensor operator()(const Tensor& query, const Tensor& key, const Tensor& value,
                                  const Tensor& padding_mask = {}) const;

  /// The projections of the queries, the keys and the values, stacked as [3·width, width] and [3·width]. The weight
  /// starts uniform by Glorot's rule.
  Tensor in_proj_weight, in_proj_bias;
  /// The projection of the joined heads.
  Linear out_proj;

 private:
  std::int64_t heads_;
  MultiheadAttentionConfig config_;
};

}  // namespace norma::nn
