// Attention that is made of other operations, which bring the gradients.
#include <norma/ops/checkpoint.hpp>

#include "core/base/trace.hpp"
#include "core/ops/attention/call.hpp"
#include "core/ops/gemm.hpp"

namespace norma::detail {
namespace {

/// The scores of one block. A CPU's stay in its caches, and a GPU's fill the device.
constexpr int64_t kBlockScoresOnCpu = 1 << 22, kBlockScoresOnGpu = 1 << 26;
constexpr int64_t kFewestBlockQueries = 64;

/// a·b, where b may have fewer heads. The heads of a that share one of b's are rows of one product.
Tensor product_of_heads(DType dtype, const Tensor& a, const Tensor& b, DType result) {
  if (a.rank() < 4 || a.size(-3) == b.size(-3)) return matmul_in(dtype, a, b, result);
  const Shape grouped = a.shape().with(-3, b.size(-3)).with(-2, a.size(-3) / b.size(-3) * a.size(-2));
  return matmul_in(dtype, a.reshape(grouped), b, result).reshape(a.shape().with(-1, b.size(-1)));
}

Tensor attend_block(const AttentionCall& call) {
  // A softmax over no key would be NaN, in backward too. So such a query sees every key, and its result is dropped.
  Tensor visible = call.all_visible();
  const Tensor sees_some = call.visible.defined() ? max(visible, -1, true) : Tensor();
  if (sees_some.defined()) visible = visible + eq(sees_some, 0);

  // In 16 bits, a score may overflow, and a large one is too coarse for its exponential.
  const DType wide = backend::wide_dtype(call.score_dtype);
  // Scaling q is less work than scaling the scores, but a 16-bit product would round it.
  const auto scaled = [&](const Tensor& x) { return call.scale == 1 ? x : x.to(wide) * call.scale; };
  const bool scales_q = call.score_dtype == wide;
  Tensor scores =
      product_of_heads(call.score_dtype, scales_q ? scaled(call.q) : call.q, call.k.transpose(-1, -2), wide);
  if (!scales_q) scores = scaled(scores);
  if (call.added.defined()) scores = scores + call.added.to(wide);
  if (visible.defined()) scores = where(visible, scores, -std::numeric_limits<double>::infinity());
  const Tensor weights = dropout(softmax(scores), call.dropout);
  const Tensor mixed = product_of_heads(call.result_dtype, weights, call.v, call.result_dtype);
  return sees_some.defined() ? where(sees_some, mixed, 0) : mixed;
}

}  // namespace

Tensor attend_in_blocks(const AttentionCall& given) {
  backend::note_path("blocks");
  AttentionCall call = given;
  call.k = given.k.contiguous();
  call.v = given.v.contiguous();
  const int64_t queries = call.q.size(-2),
                scores_of_a_query = call.q.shape().with(-2, 1).with(-1, call.k.size(-2)).numel();
  const int64_t most_scores = call.q.device().is_cuda() ? kBlockScoresOnGpu : kBlockScoresOnCpu;
  const int64_t step = std::max(most_scores / std::max<int64_t>(scores_of_a_query, 1), kFewestBlockQueries);
  if (step >= queries || scores_of_a_query == 0) return attend_block(call);

  std::vector<Tensor> blocks;
  for (int64_t first = 0; first < queries; first += step) {
    const AttentionCall part = call.for_queries(first, std::min(step, queries - first));
    blocks.push_back(ops::checkpoint([part](const Tensor& /*q*/) { return attend_block(part); }, part.q));
  }
  return cat(blocks, -2);
}

}  // namespace norma::detail
