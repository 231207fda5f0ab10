// Arithmetic, reductions, matrix products, attention and losses.
//
// A floating-point result is differentiable. Comparisons and `argmax` give booleans and integers, which have no
// gradient. Element-wise operations broadcast as NumPy does. Two tensors of different dtypes give the wider dtype,
// where any float is wider than any integer, and f16 with bf16 gives f32.
//
// A number takes the dtype of the tensor beside it if that is floating-point, or if that is i64 or i32 and the number
// is whole. Otherwise the result is f32. The functions of one tensor keep a floating-point dtype, and except for `abs`
// and `relu` they give f32 for any other.
//
// Each operation throws Error if its tensors are on different devices or their shapes do not fit. A GPU reports an
// index or a label that is out of range later, when the thread next waits for it.
#pragma once

#include <cstdint>
#include <norma/export.hpp>
#include <norma/tensor.hpp>
#include <optional>
#include <vector>

namespace norma {

/// The element-wise sum.
[[nodiscard]] NORMA_API Tensor operator+(const Tensor& a, const Tensor& b);
[[nodiscard]] NORMA_API Tensor operator+(const Tensor& a, double b);
[[nodiscard]] NORMA_API Tensor operator+(double a, const Tensor& b);

/// The element-wise difference.
[[nodiscard]] NORMA_API Tensor operator-(const Tensor& a, const Tensor& b);
[[nodiscard]] NORMA_API Tensor operator-(const Tensor& a, double b);
[[nodiscard]] NORMA_API Tensor operator-(double a, const Tensor& b);

/// The element-wise product. `matmul` is the matrix product.
[[nodiscard]] NORMA_API Tensor operator*(const Tensor& a, const Tensor& b);
[[nodiscard]] NORMA_API Tensor operator*(const Tensor& a, double b);
[[nodiscard]] NORMA_API Tensor operator*(double a, const Tensor& b);

/// The element-wise quotient. Integers give f32.
[[nodiscard]] NORMA_API Tensor operator/(const Tensor& a, const Tensor& b);
[[nodiscard]] NORMA_API Tensor operator/(const Tensor& a, double b);
[[nodiscard]] NORMA_API Tensor operator/(double a, const Tensor& b);

namespace detail {
/// Returns x, unless it is a parameter, whose other handles `op` would leave as they were.
NORMA_API Tensor& assignable(const char* op, Tensor& x);
}  // namespace detail

/// `x += y` is `x = x + y`, and the others are alike. They are differentiable, and other handles keep the old values.
/// That would lose an update of a parameter, so they throw Error for one, and for a leaf that has a `grad()`.
template <class Other>
Tensor& operator+=(Tensor& x, const Other& y) {
  return x = detail::assignable("+", x) + y;
}
template <class Other>
Tensor& operator-=(Tensor& x, const Other& y) {
  return x = detail::assignable("-", x) - y;
}
template <class Other>
Tensor& operator*=(Tensor& x, const Other& y) {
  return x = detail::assignable("*", x) * y;
}
template <class Other>
Tensor& operator/=(Tensor& x, const Other& y) {
  return x = detail::assignable("/", x) / y;
}

/// The negative of each element. Throws Error for a boolean tensor.
[[nodiscard]] NORMA_API Tensor operator-(const Tensor& x);

/// e to the power of each element.
[[nodiscard]] NORMA_API Tensor exp(const Tensor& x);

/// The natural logarithm of each element.
[[nodiscard]] NORMA_API Tensor log(const Tensor& x);

/// The square root of each element.
[[nodiscard]] NORMA_API Tensor sqrt(const Tensor& x);

/// The absolute value of each element.
[[nodiscard]] NORMA_API Tensor abs(const Tensor& x);

/// The sine of each element, which is in radians.
[[nodiscard]] NORMA_API Tensor sin(const Tensor& x);

/// The cosine of each element, which is in radians.
[[nodiscard]] NORMA_API Tensor cos(const Tensor& x);

/// Each element to the power of `exponent`.
[[nodiscard]] NORMA_API Tensor pow(const Tensor& x, double exponent);

/// The hyperbolic tangent of each element.
[[nodiscard]] NORMA_API Tensor tanh(const Tensor& x);

/// 1 / (1 + exp(−x)) for each element.
[[nodiscard]] NORMA_API Tensor sigmoid(const Tensor& x);

/// max(x, 0) for each element.
[[nodiscard]] NORMA_API Tensor relu(const Tensor& x);

/// x · sigmoid(x) for each element.
[[nodiscard]] NORMA_API Tensor silu(const Tensor& x);

/// The exact GELU, x · (1 + erf(x / √2)) / 2, for each element.
[[nodiscard]] NORMA_API Tensor gelu(const Tensor& x);

/// The approximate GELU, x · (1 + tanh(√(2/π) · (x + 0.044715 · x³))) / 2, for each element.
[[nodiscard]] NORMA_API Tensor gelu_tanh(const Tensor& x);

/// A boolean tensor that is true where a is less than b.
[[nodiscard]] NORMA_API Tensor operator<(const Tensor& a, const Tensor& b);
[[nodiscard]] NORMA_API Tensor operator<(const Tensor& a, double b);

/// A boolean tensor that is true where a is at most b.
[[nodiscard]] NORMA_API Tensor operator<=(const Tensor& a, const Tensor& b);
[[nodiscard]] NORMA_API Tensor operator<=(const Tensor& a, double b);

/// A boolean tensor that is true where a is greater than b.
[[nodiscard]] NORMA_API Tensor operator>(const Tensor& a, const Tensor& b);
[[nodiscard]] NORMA_API Tensor operator>(const Tensor& a, double b);

/// A boolean tensor that is true where a is at least b.
[[nodiscard]] NORMA_API Tensor operator>=(const Tensor& a, const Tensor& b);
[[nodiscard]] NORMA_API Tensor operator>=(const Tensor& a, double b);

/// A boolean tensor that is true where a equals b. In every comparison, a number is first rounded to a floating-point
/// tensor's dtype, so `eq(full(1, 0.1), 0.1)` is true.
[[nodiscard]] NORMA_API Tensor eq(const Tensor& a, const Tensor& b);
[[nodiscard]] NORMA_API Tensor eq(const Tensor& a, double b);

/// A boolean tensor that is true where a differs from b, or where either is NaN.
[[nodiscard]] NORMA_API Tensor ne(const Tensor& a, const Tensor& b);
[[nodiscard]] NORMA_API Tensor ne(const Tensor& a, double b);

/// Takes a where the boolean `condition` is true, and b elsewhere. All three broadcast.
[[nodiscard]] NORMA_API Tensor where(const Tensor& condition, const Tensor& a, const Tensor& b);
[[nodiscard]] NORMA_API Tensor where(const Tensor& condition, const Tensor& a, double b);
[[nodiscard]] NORMA_API Tensor where(const Tensor& condition, double a, const Tensor& b);

/// Picks the slices of x at `indices` along `axis`. The shape of `indices` takes the place of that axis. x may have any
/// dtype. The indices are i64, i32 or u8, and each is at least 0 and below the size of the axis.
[[nodiscard]] NORMA_API Tensor index_select(const Tensor& x, int axis, const Tensor& indices);

/// Picks rows of `table` [count, width]. The result has the shape of `indices`, followed by `width`.
[[nodiscard]] NORMA_API Tensor embedding(const Tensor& table, const Tensor& indices);

/// Joins one or more tensors along `axis`. Their other sizes must be equal.
[[nodiscard]] NORMA_API Tensor cat(const std::vector<Tensor>& parts, int axis);

/// The sum of all elements, or the sum over `axes`, which stay with size 1 if `keepdim` is set. The sum of integers or
/// booleans is i64.
[[nodiscard]] NORMA_API Tensor sum(const Tensor& x);
[[nodiscard]] NORMA_API Tensor sum(const Tensor& x, const Axes& axes, bool keepdim = false);

/// The mean of all elements, or the mean over `axes`, which stay with size 1 if `keepdim` is set. The mean of integers
/// or booleans is f32.
[[nodiscard]] NORMA_API Tensor mean(const Tensor& x);
[[nodiscard]] NORMA_API Tensor mean(const Tensor& x, const Axes& axes, bool keepdim = false);

/// The largest of all elements, or the largest over `axes`, which stay with size 1 if `keepdim` is set. A NaN counts as
/// the largest value, and equal values share the gradient evenly. Throws Error if a reduced axis is empty.
[[nodiscard]] NORMA_API Tensor max(const Tensor& x);
[[nodiscard]] NORMA_API Tensor max(const Tensor& x, const Axes& axes, bool keepdim = false);

/// The i64 index of the largest value along `axis`, which the result does not have. A NaN counts as the largest value,
/// and the first of equal values wins. Throws Error if the axis is empty.
[[nodiscard]] NORMA_API Tensor argmax(const Tensor& x, int axis);

/// The matrix product of floating-point tensors [..., m, k] and [..., k, n], whose leading axes broadcast. As in NumPy,
/// either may be a vector [k]. The result has the wider dtype, or the one that an Autocast sets.
[[nodiscard]] NORMA_API Tensor matmul(const Tensor& a, const Tensor& b);

/// x·weightᵀ + bias, for x [..., in], `weight` [out, in] and an optional `bias` [out]. The result is [..., out], in the
/// dtype that `matmul` would give.
[[nodiscard]] NORMA_API Tensor linear(const Tensor& x, const Tensor& weight, const Tensor& bias = {});

/// `gelu_tanh(linear(x, weight, bias))`. In f16 and bf16 on a GPU, the product's kernel applies the GELU.
[[nodiscard]] NORMA_API Tensor linear_gelu(const Tensor& x, const Tensor& weight, const Tensor& bias = {});

/// `linear(linear_gelu(x, up, up_bias), down, down_bias)`, where either bias may be undefined. It saves only the GELU's
/// input for the backward pass, which takes one more pass to apply the GELU again.
[[nodiscard]] NORMA_API Tensor gelu_mlp(const Tensor& x, const Tensor& up, const Tensor& up_bias, const Tensor& down,
                                        const Tensor& down_bias);

/// exp(x) / Σexp(x) along `axis`, for a floating-point x. Large values do not overflow.
[[nodiscard]] NORMA_API Tensor softmax(const Tensor& x, int axis = -1);

/// x − log(Σexp(x)) along `axis`, for a floating-point x. It is more accurate than `log(softmax(x))`.
[[nodiscard]] NORMA_API Tensor log_softmax(const Tensor& x, int axis = -1);

/// Zeroes each element of a floating-point x with probability p, and scales the others by 1 / (1 − p). If `training` is
/// false, it returns x. Throws Error unless p is in [0, 1].
[[nodiscard]] NORMA_API Tensor dropout(const Tensor& x, double p = 0.5, bool training = true);

/// The options of `scaled_dot_product_attention`.
struct AttentionOptions {
  bool causal = false;               ///< Lets query i see only the keys 0 to i.
  Tensor padding_mask = {};          ///< Optional, and boolean [batch, keys]. True marks a key that no query sees.
  std::optional<double> scale = {};  ///< The factor of the scores, by default 1 / sqrt(width).
  double dropout = 0;                ///< The probability of dropout on the attention weights.
  /// Optional, floating-point, and it broadcasts to the scores [batch, ..., queries, keys]. It is added to them and
  /// gets its gradient, and −inf in it hides. A boolean mask goes in `visible` or `hidden`.
  Tensor mask = {};
  /// Under `causal`, query i sees the keys 0 to i + `query_offset`. With a cache, it is the number of earlier tokens.
  std::int64_t query_offset = 0;
  /// Optional, boolean, and it broadcasts to the scores. A query sees a key only where it is true, as with the mask of
  /// PyTorch's `scaled_dot_product_attention`.
  Tensor visible = {};
  /// Like `visible`, but true hides that key from that query, as with the mask of PyTorch's `nn.MultiheadAttention`.
  Tensor hidden = {};
};

/// softmax(q·kᵀ·scale)·v, for q [batch, ..., queries, width], k [batch, ..., keys, width] and v
/// [batch, ..., keys, value width]. The leading axes do not broadcast. But with four axes or more, k and v may have
/// fewer heads than q on the third last, and each then serves an equal run of q's. The result is
/// [batch, ..., queries, value width], and is zero for a query that sees no key. It may lie in memory as q does.
[[nodiscard]] NORMA_API Tensor scaled_dot_product_attention(const Tensor& q, const Tensor& k, const Tensor& v,
                                                            const AttentionOptions& options = {});

/// What becomes of the rows' losses.
enum class LossReduction {
  mean,  ///< Their sum, divided by the total weight of the rows that are not ignored.
  sum,   ///< Their sum.
  none,  ///< They are the result, with 0 for an ignored row.
};

/// The options of `cross_entropy` and `linear_cross_entropy`.
struct CrossEntropyOptions {
  std::int64_t ignore_index = -100;  ///< A row with this label adds nothing to the loss or the gradient.
  double label_smoothing = 0;        ///< The share of the target, in [0, 1], that is spread evenly over all classes.
  LossReduction reduction = LossReduction::mean;  ///< Whether the result is one number, or one for each row.
  Tensor weight = {};      ///< [classes]. As in PyTorch, a row with a class index then counts as much as its class.
  Tensor row_weight = {};  ///< [...], which multiplies each row's loss and its count.
};

/// `-log_softmax(logits)[label]` for each row, and by default their mean. `logits` is [..., classes], with the classes
/// last. `labels` holds integer class indices of shape [...], or probabilities of the logits' shape.
[[nodiscard]] NORMA_API Tensor cross_entropy(const Tensor& logits, const Tensor& labels,
                                             const CrossEntropyOptions& options = {});

/// `cross_entropy(linear(x, weight, bias), labels, options)` in chunks of rows, with the logits of only one chunk in
/// memory. A chunk has at least 128 rows. It is an eighth of them, or up to a half where that makes a large call
/// faster.
[[nodiscard]] NORMA_API Tensor linear_cross_entropy(const Tensor& x, const Tensor& weight, const Tensor& labels,
                                                    const CrossEntropyOptions& options = {}, const Tensor& bias = {});

/// The mean of (prediction − target)² over all elements. The two broadcast, and `prediction` is floating-point. It
/// throws Error if both have to be repeated, as [3, 1] and [3] do.
[[nodiscard]] NORMA_API Tensor mse_loss(const Tensor& prediction, const Tensor& target);

}  // namespace norma
