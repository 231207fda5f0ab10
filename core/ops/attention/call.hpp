#pragma once

#include <norma/ops.hpp>

#include "core/tensor/tensor_impl.hpp"

namespace norma::detail {

inline constexpr std::string_view kAttention = "scaled_dot_product_attention";

/// A checked call of attention with at least one score. Every tensor has q's rank.
struct AttentionCall {
  Tensor q, k, v;
  Tensor visible;  // optional, boolean, and it broadcasts to the scores
  Tensor added;    // optional; it broadcasts to the scores, and is finite or NaN
  bool causal;
  int64_t query_offset;
  double scale, dropout;

  /// The dtypes in which the two products run.
  DType score_dtype, result_dtype;

  /// The same call for `count` queries from `first` on. Under `causal`, it drops the keys that none of them sees.
  AttentionCall for_queries(int64_t first, int64_t count) const;
  /// `visible` and the causal rule as one mask, which is undefined if there is neither.
  Tensor all_visible() const;
};

/// With any dtype and device. Only the scores of one block of queries exist at a time, in both passes.
[[nodiscard]] Tensor attend_in_blocks(const AttentionCall& call);
/// With the device's fused kernel, or undefined if it has none for this call.
[[nodiscard]] Tensor attend_fused(const AttentionCall& call);

}  // namespace norma::detail
