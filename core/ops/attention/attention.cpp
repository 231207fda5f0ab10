// Checks a call of attention, and brings its masks into one form.
#include <cmath>
#include <norma/create.hpp>

#include "core/autograd/scopes.hpp"
#include "core/base/trace.hpp"
#include "core/ops/attention/call.hpp"
#include "core/ops/broadcast.hpp"

namespace norma {

using namespace detail;

namespace {

void check_attention_shapes(const Tensor& q, const Tensor& k, const Tensor& v) {
  require_floating(kAttention, "q", q);
  for (const auto& [name, tensor] : {std::pair("k", k), std::pair("v", v)}) {
    require_floating(kAttention, name, tensor);
    require_same_device(kAttention, name, tensor, q);
  }
  const auto shared_sizes = [](const Tensor& x) { return x.shape().with(-2, 0).with(x.rank() > 3 ? -3 : -2, 0); };
  if (q.rank() < 2 || k.rank() != q.rank() || v.rank() != q.rank() || shared_sizes(k) != shared_sizes(q) ||
      k.shape().with(-1, 0) != v.shape().with(-1, 0)) {
    fail("{}: q, k and v have shapes {}, {} and {}, but need [..., queries, a], [..., keys, a] and [..., keys, b]",
         kAttention, q.shape(), k.shape(), v.shape());
  }
  if (q.rank() > 3 && q.size(-3) != k.size(-3) && (k.size(-3) == 0 || q.size(-3) % k.size(-3) != 0)) {
    fail("{}: q has shape {} and k {}, but k's {} heads need to divide q's {}", kAttention, q.shape(), k.shape(),
         k.size(-3), q.size(-3));
  }
}

void check_attention_options(const Tensor& q, const Tensor& k, const AttentionOptions& options) {
  if (options.query_offset < 0) {
    fail("{}: query_offset is {}, but needs to be 0 or more", kAttention, options.query_offset);
  }
  if (!(options.dropout >= 0 && options.dropout <= 1)) {
    fail("{}: dropout is {}, but needs to be in [0, 1]", kAttention, options.dropout);
  }
  if (const Tensor& padding = options.padding_mask; padding.defined()) {
    require_same_device(kAttention, "padding_mask", padding, q);
    const Shape needed = k.rank() == 2 ? Shape(k.size(0)) : Shape(k.size(0), k.size(-2));
    if (padding.dtype() != DType::boolean || padding.shape() != needed) {
      fail("{}: padding_mask is {} {}, but needs boolean {}", kAttention, padding.dtype(), padding.shape(), needed);
    }
  }
  if (options.mask.defined() && options.mask.dtype() == DType::boolean) {
    fail(
        "{}: mask is boolean, but needs to be floating-point; pass it as .visible if true lets a query see a key, as "
        "in PyTorch's function, or as .hidden if true hides it",
        kAttention);
  }
  const Shape scores = q.shape().with(-1, k.size(-2));
  const auto check_mask = [&](std::string_view name, const Tensor& mask, bool is_added) {
    if (!mask.defined()) return;
    require_same_device(kAttention, name, mask, q);
    if (broadcasts_to(mask.shape(), scores) && (is_added ? is_floating(mask.dtype()) : mask.dtype() == DType::boolean))
      return;
    fail("{}: {} is {} {}, but needs to be {}, and to broadcast to the scores' {}", kAttention, name, mask.dtype(),
         mask.shape(), is_added ? "floating-point" : "boolean", scores);
  };
  check_mask("mask", options.mask, true);
  check_mask("visible", options.visible, false);
  check_mask("hidden", options.hidden, false);
}

Tensor both_visible(const Tensor& a, const Tensor& b) { return a.defined() ? a * b : b; }

void add_masks(AttentionCall& call, const AttentionOptions& options) {
  const int rank = call.q.rank();
  if (options.padding_mask.defined()) {
    std::vector<int64_t> sizes(rank, 1);
    if (rank > 2) sizes.front() = call.q.size(0);
    sizes.back() = call.k.size(-2);
    call.visible = eq(options.padding_mask, 0).reshape(sizes);
    // Padding may hold NaN, which a weight of zero would not remove.
    for (Tensor* x : {&call.k, &call.v}) *x = where(call.visible.transpose(-1, -2), *x, 0);
  }
  const auto with_rank = [&](const Tensor& mask) {
    std::vector<int64_t> sizes(rank - mask.rank(), 1);
    for (const int64_t size : mask.shape()) sizes.push_back(size);
    return mask.expand(sizes);
  };
  // The backward pass reads these masks, so each is a new tensor, and the caller may refill the given one.
  if (options.visible.defined()) call.visible = both_visible(call.visible, ne(with_rank(options.visible), 0));
  if (options.hidden.defined()) call.visible = both_visible(call.visible, eq(with_rank(options.hidden), 0));
  if (!options.mask.defined()) return;
  const Tensor mask = with_rank(options.mask), shown = ne(mask, -std::numeric_limits<double>::infinity());
  call.visible = both_visible(call.visible, shown);
  call.added = where(shown, mask, 0);
}

}  // namespace

AttentionCall AttentionCall::for_queries(int64_t first, int64_t count) const {
  const auto cut = [](Tensor& x, int axis, int64_t begin, int64_t end) {
    if (x.defined() && x.size(axis) > 1 && end - begin < x.size(axis)) x = x.slice(axis, begin, end);
  };
  AttentionCall part = *this;
  for (Tensor* x : {&part.q, &part.visible, &part.added}) cut(*x, -2, first, first + count);
  if (!causal) return part;
  part.query_offset += first;
  const int64_t keys = std::min(k.size(-2), part.query_offset + count);
  for (Tensor* x : {&part.k, &part.v}) cut(*x, -2, 0, keys);
  for (Tensor* x : {&part.visible, &part.added}) cut(*x, -1, 0, keys);
  part.causal = part.query_offset + 1 < keys;
  return part;
}

Tensor AttentionCall::all_visible() const {
  if (!causal) return visible;
  const TensorOptions indices = {DType::i64, q.device()};
  const Shape column = Shape(std::vector<int64_t>(q.rank(), 1)).with(-2, -1);
  return both_visible(
      visible, arange(k.size(-2), indices) <= (arange(q.size(-2), indices) + double(query_offset)).reshape(column));
}

Tensor scaled_dot_product_attention(const Tensor& q, const Tensor& k, const Tensor& v,
                                    const AttentionOptions& options) {
  const backend::Trace trace(kAttention);
  check_attention_shapes(q, k, v);
  check_attention_options(q, k, options);
  const DType score_dtype = product_dtype(promote(q.dtype(), k.dtype()));
  AttentionCall call{.q = q,
                     .k = k,
                     .v = v,
                     .causal = options.causal,
                     .query_offset = std::min(options.query_offset, k.size(-2)),
                     .scale = options.scale.value_or(1 / std::sqrt(std::max<double>(double(q.size(-1)), 1))),
                     .dropout = options.dropout,
                     .score_dtype = score_dtype,
                     .result_dtype = product_dtype(promote(score_dtype, v.dtype()))};
  if (q.shape().with(-1, k.size(-2)).numel() == 0) {
    call.causal = false;
    return attend_in_blocks(call);
  }
  add_masks(call, options);
  call = call.for_queries(0, q.size(-2));
  const Tensor fused = attend_fused(call);
  return fused.defined() ? fused : attend_in_blocks(call);
}

}  // namespace norma
