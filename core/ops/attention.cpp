// Attention and dropout. Both are made of other operations, which bring the gradients.
#include <cmath>
#include <norma/create.hpp>
#include <norma/ops.hpp>

#include "core/autograd/tape.hpp"
#include "core/base/trace.hpp"
#include "core/ops/autocast.hpp"
#include "core/ops/broadcast.hpp"
#include "core/ops/gemm.hpp"

namespace norma {

using namespace detail;

namespace {

constexpr std::string_view kAttention = "scaled_dot_product_attention";

void check_attention(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& padding) {
  require_floating(kAttention, "q", q);
  for (const auto& [name, tensor] : {std::pair("k", k), std::pair("v", v)}) {
    require_floating(kAttention, name, tensor);
    require_same_device(kAttention, name, tensor, q);
  }
  if (q.rank() < 2 || k.rank() != q.rank() || v.rank() != q.rank() || k.shape().with(-2, 0) != q.shape().with(-2, 0) ||
      k.shape().with(-1, 0) != v.shape().with(-1, 0)) {
    fail("{}: q, k and v have shapes {}, {} and {}, but need [..., queries, a], [..., keys, a] and [..., keys, b]",
         kAttention, q.shape(), k.shape(), v.shape());
  }
  if (!padding.defined()) return;
  require_same_device(kAttention, "padding_mask", padding, q);
  const Shape needed = k.rank() == 2 ? Shape(k.size(0)) : Shape(k.size(0), k.size(-2));
  if (padding.dtype() != DType::boolean || padding.shape() != needed) {
    fail("{}: padding_mask is {} {}, but needs boolean {}", kAttention, padding.dtype(), padding.shape(), needed);
  }
}

/// For the queries from `first` on. `real` is [batch, 1, ..., 1, keys], or undefined if all keys are.
Tensor attend(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& real, int64_t first,
              const AttentionOptions& options) {
  Tensor visible = real;
  if (options.causal) {
    const TensorOptions indices = {DType::i64, q.device()};
    const Tensor earlier =
        arange(k.size(-2), indices) <= (arange(q.size(-2), indices) + double(first)).reshape({-1, 1});
    visible = real.defined() ? real * earlier : earlier;
  }
  // A softmax over no key would be NaN, in backward too. So such a query sees every key, and its result is dropped.
  const Tensor sees_some = real.defined() ? max(visible, -1, true) : Tensor();
  if (real.defined()) visible = visible + eq(sees_some, 0);

  // In 16 bits, a score may overflow, and a large one is too coarse for its exponential.
  const DType dtype = product_dtype(promote(q.dtype(), k.dtype()));
  Tensor scores = matmul_in(dtype, q, k.transpose(-1, -2), backend::wide_dtype(dtype));
  if (visible.defined()) scores = where(visible, scores, -std::numeric_limits<double>::infinity());
  const DType result = product_dtype(promote(dtype, v.dtype()));
  const Tensor mixed = matmul_in(result, dropout(softmax(scores), options.dropout), v, result);
  return real.defined() ? where(sees_some, mixed, 0) : mixed;
}

}  // namespace

Tensor scaled_dot_product_attention(const Tensor& q, const Tensor& k, const Tensor& v,
                                    const AttentionOptions& options) {
  const backend::Trace trace(kAttention);
  check_attention(q, k, v, options.padding_mask);
  if (q.shape().with(-1, k.size(-2)).numel() == 0) return matmul(matmul(q, k.transpose(-1, -2)), v);

  const double scale = options.scale.value_or(1 / std::sqrt(std::max<double>(double(q.size(-1)), 1)));
  const Tensor queries = scale == 1 ? q : q * scale;
  Tensor real;
  if (options.padding_mask.defined()) {
    std::vector<int64_t> sizes(q.rank(), 1);
    if (q.rank() > 2) sizes.front() = q.size(0);
    sizes.back() = k.size(-2);
    real = eq(options.padding_mask, 0).reshape(sizes);
  }
  // Padding may hold NaN, which a weight of zero would not remove.
  const auto cleaned = [&](const Tensor& x) {
    return real.defined() ? where(real.transpose(-1, -2), x, 0) : x.contiguous();
  };
  const Tensor keys = cleaned(k), values = cleaned(v);

  // With no backward pass to keep them for, the scores exist for some of the queries at a time.
  const int64_t most_scores = q.device().is_cuda() ? 1 << 26 : 1 << 22;
  const int64_t step = std::max<int64_t>(most_scores / k.shape().with(-1, 1).numel(), 64);
  if (is_recorded(q, k, v) || step >= q.size(-2)) return attend(queries, keys, values, real, 0, options);
  std::vector<Tensor> parts;
  for (int64_t first = 0; first < q.size(-2); first += step) {
    parts.push_back(attend(queries.slice(-2, first, first + step), keys, values, real, first, options));
  }
  return cat(parts, -2);
}

}  // namespace norma
