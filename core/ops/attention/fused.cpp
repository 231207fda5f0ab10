// Attention through the device's fused kernel. That takes [batch, heads, length, width] and needs a plan for each size,
// so lengths that vary are padded. It takes all masks as one bias.
#include <algorithm>
#include <norma/create.hpp>
#include <set>

#include "core/autograd/tape.hpp"
#include "core/backend/lengths.hpp"
#include "core/ops/attention/call.hpp"

namespace norma::detail {
namespace {

/// The bias of a hidden key. The kernel subtracts the largest score from each, which gives NaN for −inf, and in its
/// fused multiply-add is exact only for a power of two.
constexpr double kHiddenScore = -0x1p100;
constexpr int64_t kHeadAlignment = 8, kShortestFused = 16, kKeyTile = 128;

/// The lengths that the kernel gets. The first few pairs that a process meets get plans of their own, and later ones
/// are padded to share plans. A pair is never taken in both ways, so its bits stay the same.
std::pair<int64_t, int64_t> planned_lengths(int64_t queries, int64_t keys) {
  constexpr std::size_t kMostExact = 8;
  static auto* const exact = new std::set<std::pair<int64_t, int64_t>>;
  const auto planned = [](int64_t length) { return backend::planned_length(std::max(length, kShortestFused)); };
  const std::pair given(queries, keys), padded(planned(queries), planned(keys));
  if (given == padded || std::min(queries, keys) < kShortestFused) return padded;
  const std::lock_guard lock(mutex_of(Lock::primitives));
  if (exact->size() < kMostExact) exact->insert(given);
  return exact->contains(given) ? given : padded;
}

backend::Heads heads_of(const Tensor& x) {
  backend::Heads heads{array_of(x)};
  for (int axis = 0; x.defined() && axis < 4; ++axis) {
    heads.sizes[axis] = x.size(axis);
    heads.strides[axis] = x.stride(axis);
  }
  return heads;
}

/// x with four axes, as a view if it has them.
Tensor with_four_axes(const Tensor& x, const Shape& leading) {
  if (!x.defined() || x.rank() == 4) return x;
  if (x.rank() < 4) return x.reshape({x.rank() == 3 ? x.size(0) : 1, 1, x.size(-2), x.size(-1)});
  Shape full = x.shape();
  for (int axis = 0; axis < x.rank() - 3; ++axis) full = full.with(axis, leading[axis]);
  return x.expand(full).reshape({-1, x.size(-3), x.size(-2), x.size(-1)});
}

Tensor padded_to(const Tensor& x, int axis, int64_t size, double value = 0) {
  if (x.size(axis) == size) return x;
  return cat({x, full({}, value, x.options()).expand(x.shape().with(axis, size - x.size(axis)))}, axis);
}

Tensor with_aligned_rows(const Tensor& x) {
  bool is_aligned = x.stride(3) == 1 && backend::are_aligned(16, array_of(x).data);
  for (int axis = 0; axis < 3; ++axis) is_aligned &= x.stride(axis) > 0 && x.stride(axis) % kHeadAlignment == 0;
  return is_aligned ? x : copy_of(x, x.options());
}

/// A dense tensor of this width that has its heads inside its rows if x does.
Tensor empty_like_heads(const Tensor& x, int64_t width) {
  if (x.stride(1) >= x.stride(2)) return empty(x.shape().with(3, width), x.options());
  return empty({x.size(0), x.size(2), x.size(1), width}, x.options()).transpose(1, 2);
}

/// If q, k and v are the columns of one projection, their gradients are the same columns of one buffer. The tape then
/// finds the projection's gradient ready.
std::array<Tensor, 3> empty_gradients(const std::array<Tensor, 3>& inputs) {
  std::array<const View*, 3> views = {&inputs[0].impl(), &inputs[1].impl(), &inputs[2].impl()};
  std::ranges::sort(views, {}, &View::offset);
  const View& first = *views[0];
  const int64_t rows = first.size(2), pitch = first.strides[2];
  int64_t columns = 0;
  bool is_packed = true;
  for (const View* view : views) {
    is_packed &= view->storage == first.storage && view->offset == first.offset + columns && view->size(2) == rows &&
                 view->strides[0] == rows * pitch && view->strides[1] == view->size(3) && view->strides[2] == pitch;
    columns += view->size(1) * view->size(3);
  }
  const Tensor all =
      is_packed && columns == pitch ? empty({first.size(0), rows, pitch}, inputs[0].options()) : Tensor();
  std::array<Tensor, 3> grads;
  std::ranges::transform(inputs, grads.begin(), [&](const Tensor& x) {
    if (!all.defined()) return empty_like_heads(x, x.size(3));
    return make_tensor({all.impl().storage, x.dtype(), x.shape(), x.impl().strides, x.impl().offset - first.offset});
  });
  return grads;
}

/// Both passes, on tensors whose sizes the kernel takes.
struct FusedAttention {
  AttentionCall rules;  // without its tensors
  Tensor bias, seed, stats;
  std::array<Saved, 3> inputs = {};
  Saved result = {};

  backend::Attention job_of(const std::array<Tensor, 3>& qkv, const Tensor& out) const {
    return {heads_of(qkv[0]), heads_of(qkv[1]), heads_of(qkv[2]), heads_of(out), heads_of(stats),
            heads_of(bias),   rules.scale,      rules.causal,     rules.dropout, array_of(seed)};
  }

  Tensor forward(const std::array<Tensor, 3>& given) {
    std::array<Tensor, 3> qkv;
    std::ranges::transform(given, qkv.begin(), with_aligned_rows);
    Tensor out = empty_like_heads(qkv[0], qkv[2].size(3));
    stats = empty(out.shape().with(3, 1), {DType::f32, out.device()});
    if (rules.dropout > 0) seed = (rand({}, {DType::f64, out.device()}) * 0x1p53).to(DType::i64);
    if (!backend_of(out).attend(job_of(qkv, out))) return {};
    note_work(out.impl(), qkv[0], qkv[1], qkv[2], bias, seed, rules.scale, rules.causal, rules.dropout);
    if (rules.visible.defined()) {
      // A query that sees no key has averaged the hidden ones. With these statistics, backward gives them no weight.
      const Tensor keeps = eq(stats < kHiddenScore / 2, 0);
      out = where(keeps, out, 0);
      stats = where(keeps, stats, 0);
      rules.visible = {};
    }
    if (!is_recorded(given[0], given[1], given[2])) return out;
    std::ranges::transform(given, inputs.begin(), save);
    result = save(out);
    return record_one(kAttention, std::move(out), {given[0], given[1], given[2]}, *this, kTwiceDifferentiable);
  }

  std::vector<Tensor> operator()(const BackwardContext& context) const {
    std::array<Tensor, 3> qkv;
    std::ranges::transform(inputs, qkv.begin(), &Saved::get);
    if (!context.is_recorded) {
      std::array<Tensor, 3> aligned;
      std::ranges::transform(qkv, aligned.begin(), with_aligned_rows);
      const Tensor out = result.get();
      // Some of cuDNN's kernels read dy with the result's strides.
      Tensor dy = with_aligned_rows(context.grads[0]);
      if (dy.impl().strides != out.impl().strides) {
        dy = empty_like_heads(out, out.size(3));
        dy.copy_from(context.grads[0]);
      }
      const auto [dq, dk, dv] = empty_gradients(aligned);
      backend::Attention job = job_of(aligned, out);
      // cuDNN's backward pass accepts a bias with one row for all queries, but gives wrong gradients for it.
      const Tensor rows = bias.defined() ? packed(bias.expand(bias.shape().with(2, out.size(2)))) : bias;
      job.bias = heads_of(rows);
      job.dout = heads_of(dy), job.dq = heads_of(dq), job.dk = heads_of(dk), job.dv = heads_of(dv);
      if (backend_of(out).attend(job)) return {dq, dk, dv};
    }
    return composed_gradients(context, {qkv.begin(), qkv.end()});
  }

  /// For a second derivative, and for a cuDNN that turns out to have no engine for the backward pass.
  std::vector<Tensor> composed_gradients(const BackwardContext& context, std::vector<Tensor> qkv) const {
    if (rules.dropout > 0) {
      fail(
          "got dropout with q of shape {}, whose mask only cuDNN's own backward pass can repeat, but that cannot run "
          "here; set NORMA_NO_CUDNN=1",
          qkv[0].shape());
    }
    const Composed forward = [&](const std::vector<Tensor>& in) {
      AttentionCall call = rules;
      call.q = in[0], call.k = in[1], call.v = in[2];
      if (bias.defined()) call.visible = ne(bias, kHiddenScore), call.added = where(call.visible, bias, 0);
      return std::vector{attend_in_blocks(call)};
    };
    if (context.is_recorded) return differentiate(context, std::move(qkv), forward);
    Tape tape;
    for (Tensor& x : qkv) x = x.detach().set_requires_grad();
    tape.backward(forward(qkv)[0], context.grads[0]);
    return {qkv[0].grad(), qkv[1].grad(), qkv[2].grad()};
  }
};

/// Whether the kernel's own causal rule cannot stand for all masks, once the keys are padded to `keys`.
bool needs_bias(const AttentionCall& call, int64_t keys) {
  const int64_t real_keys = call.k.size(-2);
  const bool sees_padding = keys > real_keys && !(call.causal && call.q.size(-2) <= real_keys);
  return call.visible.defined() || sees_padding || (call.causal && call.query_offset > 0);
}

/// All masks as one f32 bias for `queries` and `keys`. It may take over the causal rule.
Tensor bias_of(AttentionCall& call, int64_t queries, int64_t keys) {
  if (call.causal && (call.query_offset > 0 || call.added.defined())) {
    call.visible = call.all_visible();
    call.causal = false;
  }
  Tensor bias = call.added.defined() ? call.added.to(DType::f32) : zeros({1, 1, 1, 1}, {DType::f32, call.q.device()});
  if (call.visible.defined()) bias = where(call.visible, bias, -std::numeric_limits<double>::infinity());
  if (call.added.defined()) {
    // With 0 as each row's largest, a mask of −1e9 or of the lowest float is safe, even where it covers a whole row.
    bias = where(call.visible, bias - max(bias, 3, true), kHiddenScore);
  }
  bias = where(eq(bias < kHiddenScore, 0), bias, kHiddenScore);
  bias = padded_to(bias.expand(bias.shape().with(3, call.k.size(2))), 3, keys, kHiddenScore);
  return (bias.size(2) == 1 ? bias : padded_to(bias, 2, queries)).contiguous();
}

}  // namespace

Tensor attend_fused(const AttentionCall& given) {
  const DType dtype = given.score_dtype;
  const int64_t width = given.q.size(-1), value_width = given.v.size(-1);
  if (!given.q.device().is_cuda() || size_of(dtype) != 2 || given.result_dtype != dtype || given.dropout == 1 ||
      is_recorded(given.added) || !(given.scale > 0) || std::min(width, value_width) == 0) {
    return {};
  }
  // With dropout, the path decides the mask, which must not depend on whether a tape records the call.
  const bool has_dropout = given.dropout > 0, trains = has_dropout || is_recorded(given.q, given.k, given.v);
  const auto aligned = [](int64_t columns) { return backend::round_up(columns, kHeadAlignment); };
  // With one query, cuDNN's backward pass gives NaN where the scores are below −88.
  const int64_t real_queries = given.q.size(-2);
  const auto [planned_queries, planned_keys] = planned_lengths(real_queries, given.k.size(-2));
  const int64_t queries = real_queries == 1 && !trains ? 1 : planned_queries;
  const int64_t group = given.q.rank() < 4 ? 1 : given.q.size(-3) / given.k.size(-3);
  const auto fuses_with = [&](int64_t keys) {
    return backend_of(given.q).fuses({queries, aligned(width), aligned(value_width), group, needs_bias(given, keys),
                                      has_dropout, trains, keys, given.causal});
  };
  const int64_t keys = fuses_with(planned_keys) ? planned_keys : backend::round_up(planned_keys, kKeyTile);
  if (!fuses_with(keys)) return {};
  const bool has_bias = needs_bias(given, keys);

  AttentionCall call = given;
  for (Tensor* x : {&call.q, &call.k, &call.v, &call.visible, &call.added}) *x = with_four_axes(*x, given.q.shape());
  const Tensor bias = has_bias ? bias_of(call, queries, keys) : Tensor();
  const auto operand = [&](Tensor& x, int64_t length) {
    const int64_t columns = aligned(x.size(3));
    return padded_to(padded_to(std::exchange(x, {}).to(dtype), 2, length), 3, columns);
  };
  const std::array qkv = {operand(call.q, queries), operand(call.k, keys), operand(call.v, keys)};
  call.added = {};

  Tensor out = FusedAttention{call, bias}.forward(qkv);
  if (!out.defined()) return {};
  if (queries > real_queries) out = out.slice(2, 0, real_queries);
  if (out.size(3) > value_width) out = out.slice(3, 0, value_width);
  return given.q.rank() == 4 ? out : out.reshape(given.q.shape().with(-1, value_width));
}

}  // namespace norma::detail
