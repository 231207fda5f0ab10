// The operations. All are differentiable, and broadcast as NumPy does. Mixed dtypes give the wider one.
#pragma once

#include <cstdint>
#include <norma/export.hpp>
#include <norma/tensor.hpp>
#include <optional>
#include <vector>

namespace norma {

[[nodiscard]] NORMA_API Tensor operator+(const Tensor& a, const Tensor& b);
[[nodiscard]] NORMA_API Tensor operator+(const Tensor& a, double b);
[[nodiscard]] NORMA_API Tensor operator+(double a, const Tensor& b);
[[nodiscard]] NORMA_API Tensor operator-(const Tensor& a, const Tensor& b);
[[nodiscard]] NORMA_API Tensor operator-(const Tensor& a, double b);
[[nodiscard]] NORMA_API Tensor operator-(double a, const Tensor& b);
[[nodiscard]] NORMA_API Tensor operator*(const Tensor& a, const Tensor& b);
[[nodiscard]] NORMA_API Tensor operator*(const Tensor& a, double b);
[[nodiscard]] NORMA_API Tensor operator*(double a, const Tensor& b);
[[nodiscard]] NORMA_API Tensor operator/(const Tensor& a, const Tensor& b);
[[nodiscard]] NORMA_API Tensor operator/(const Tensor& a, double b);
[[nodiscard]] NORMA_API Tensor operator/(double a, const Tensor& b);
[[nodiscard]] NORMA_API Tensor operator-(const Tensor& x);

[[nodiscard]] NORMA_API Tensor exp(const Tensor& x);
[[nodiscard]] NORMA_API Tensor log(const Tensor& x);
[[nodiscard]] NORMA_API Tensor sqrt(const Tensor& x);
[[nodiscard]] NORMA_API Tensor abs(const Tensor& x);
[[nodiscard]] NORMA_API Tensor sin(const Tensor& x);
[[nodiscard]] NORMA_API Tensor cos(const Tensor& x);
[[nodiscard]] NORMA_API Tensor pow(const Tensor& x, double exponent);
[[nodiscard]] NORMA_API Tensor tanh(const Tensor& x);
[[nodiscard]] NORMA_API Tensor sigmoid(const Tensor& x);
[[nodiscard]] NORMA_API Tensor relu(const Tensor& x);
[[nodiscard]] NORMA_API Tensor silu(const Tensor& x);
[[nodiscard]] NORMA_API Tensor gelu(const Tensor& x);       // exact, with erf
[[nodiscard]] NORMA_API Tensor gelu_tanh(const Tensor& x);  // the tanh approximation

// Boolean results, from any dtype.
[[nodiscard]] NORMA_API Tensor operator<(const Tensor& a, const Tensor& b);
[[nodiscard]] NORMA_API Tensor operator<(const Tensor& a, double b);
[[nodiscard]] NORMA_API Tensor operator<=(const Tensor& a, const Tensor& b);
[[nodiscard]] NORMA_API Tensor operator<=(const Tensor& a, double b);
[[nodiscard]] NORMA_API Tensor operator>(const Tensor& a, const Tensor& b);
[[nodiscard]] NORMA_API Tensor operator>(const Tensor& a, double b);
[[nodiscard]] NORMA_API Tensor operator>=(const Tensor& a, const Tensor& b);
[[nodiscard]] NORMA_API Tensor operator>=(const Tensor& a, double b);
[[nodiscard]] NORMA_API Tensor eq(const Tensor& a, const Tensor& b);
[[nodiscard]] NORMA_API Tensor eq(const Tensor& a, double b);
[[nodiscard]] NORMA_API Tensor ne(const Tensor& a, const Tensor& b);
[[nodiscard]] NORMA_API Tensor ne(const Tensor& a, double b);
[[nodiscard]] NORMA_API Tensor where(const Tensor& condition, const Tensor& a, const Tensor& b);
[[nodiscard]] NORMA_API Tensor where(const Tensor& condition, const Tensor& a, double b);

/// x may have any dtype. The shape of `indices` takes the place of the axis.
[[nodiscard]] NORMA_API Tensor index_select(const Tensor& x, int axis, const Tensor& indices);
[[nodiscard]] NORMA_API Tensor embedding(const Tensor& table, const Tensor& indices);
[[nodiscard]] NORMA_API Tensor cat(const std::vector<Tensor>& parts, int axis);

// The sum of integers or booleans is i64, and their mean is f32.
[[nodiscard]] NORMA_API Tensor sum(const Tensor& x);
[[nodiscard]] NORMA_API Tensor sum(const Tensor& x, const Axes& axes, bool keepdim = false);
[[nodiscard]] NORMA_API Tensor mean(const Tensor& x);
[[nodiscard]] NORMA_API Tensor mean(const Tensor& x, const Axes& axes, bool keepdim = false);
// A NaN counts as the largest value. Ties share the gradient evenly, and argmax gives the first.
[[nodiscard]] NORMA_API Tensor max(const Tensor& x);
[[nodiscard]] NORMA_API Tensor max(const Tensor& x, const Axes& axes, bool keepdim = false);
[[nodiscard]] NORMA_API Tensor argmax(const Tensor& x, int axis);

[[nodiscard]] NORMA_API Tensor matmul(const Tensor& a, const Tensor& b);  // batched
[[nodiscard]] NORMA_API Tensor linear(const Tensor& x, const Tensor& weight,
                                      const Tensor& bias = {});  // weight is [out, in]

[[nodiscard]] NORMA_API Tensor softmax(const Tensor& x, int axis = -1);
[[nodiscard]] NORMA_API Tensor log_softmax(const Tensor& x, int axis = -1);

/// Zeroes each element with probability p, and scales the others by 1 / (1 - p).
[[nodiscard]] NORMA_API Tensor dropout(const Tensor& x, double p = 0.5, bool training = true);

struct AttentionOptions {
  bool causal = false;               // query i sees the keys up to i
  Tensor padding_mask = {};          // boolean [batch, keys]; true marks a key that nothing sees
  std::optional<double> scale = {};  // of the scores; 1 / sqrt(width) by default
  double dropout = 0;                // of the weights
};
/// softmax(q·kᵀ·scale)·v for q [batch, ..., queries, width], and k and v [batch, ..., keys, width].
/// A query that sees no key gives zeros.
[[nodiscard]] NORMA_API Tensor scaled_dot_product_attention(const Tensor& q, const Tensor& k, const Tensor& v,
                                                            const AttentionOptions& options = {});

struct CrossEntropyOptions {
  std::int64_t ignore_index = -100;
};
/// The mean over the rows that are not ignored. Classes are the last axis, and labels are their indices.
[[nodiscard]] NORMA_API Tensor cross_entropy(const Tensor& logits, const Tensor& labels,
                                             const CrossEntropyOptions& options = {});
[[nodiscard]] NORMA_API Tensor mse_loss(const Tensor& prediction, const Tensor& target);

}  // namespace norma
