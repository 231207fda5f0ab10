// The five norms. docs/guide/norms.md has their formulas and limits.
#pragma once

#include <cstdint>
#include <norma/export.hpp>
#include <norma/tensor.hpp>
#include <optional>

namespace norma {

struct RowNormOptions {
  std::optional<double> eps = {};       // LayerNorm 1e-5; RMSNorm the epsilon of the statistics' type
  double weight_offset = 0;             // scales by weight + weight_offset; Gemma uses 1
  std::optional<DType> out_dtype = {};  // x's by default
  /// Backward works from y, so x can be freed. It loses accuracy where |bias| >> |weight| (in bf16, the
  /// weight's gradient is useless at weight 0.001 and bias 1), and reports an error where a weight is zero.
  bool memory_efficient = false;
};

[[nodiscard]] NORMA_API Tensor layer_norm(const Tensor& x, const Shape& normalized_shape, const Tensor& weight = {},
                                          const Tensor& bias = {}, const RowNormOptions& options = {});
[[nodiscard]] NORMA_API Tensor rms_norm(const Tensor& x, const Shape& normalized_shape, const Tensor& weight = {},
                                        const RowNormOptions& options = {});

/// sum = x + residual, in residual's dtype; out = norm(sum).
struct AddNormResult {
  Tensor out, sum;
};
[[nodiscard]] NORMA_API AddNormResult add_layer_norm(const Tensor& x, const Tensor& residual,
                                                     const Shape& normalized_shape, const Tensor& weight = {},
                                                     const Tensor& bias = {}, const RowNormOptions& options = {});
[[nodiscard]] NORMA_API AddNormResult add_rms_norm(const Tensor& x, const Tensor& residual,
                                                   const Shape& normalized_shape, const Tensor& weight = {},
                                                   const RowNormOptions& options = {});

struct L2NormOptions {
  int dim = -1;
  std::optional<double> eps = {};
  std::optional<DType> out_dtype = {};
};
/// x / sqrt(|x|^2 + eps), with eps 1e-6 by default.
[[nodiscard]] NORMA_API Tensor l2_norm(const Tensor& x, const L2NormOptions& options = {});
/// x / max(|x|, eps), with eps 1e-12 by default.
[[nodiscard]] NORMA_API Tensor normalize(const Tensor& x, const L2NormOptions& options = {});

struct WeightNormOptions {
  /// One norm per index of this axis. -1 is the last axis; std::nullopt, PyTorch's -1, is the whole tensor.
  std::optional<int> dim = 0;
};
/// g * v / |v|. g has v's rank with ones on the other axes, or is flat.
[[nodiscard]] NORMA_API Tensor weight_norm(const Tensor& v, const Tensor& g, const WeightNormOptions& options = {});

enum class Activation { none, silu };

struct GroupNormOptions {
  double eps = 1e-5;
  Tensor padding_mask = {};    // boolean, x's shape without the channel axis; true marks padding
  bool zero_padding = false;   // padded outputs are 0, and padded x and dy are never used
  bool channels_last = false;  // x is [N, ..., C] and not [N, C, ...]
  Activation activation = Activation::none;
};
[[nodiscard]] NORMA_API Tensor group_norm(const Tensor& x, std::int64_t groups, const Tensor& weight = {},
                                          const Tensor& bias = {}, const GroupNormOptions& options = {});

}  // namespace norma
