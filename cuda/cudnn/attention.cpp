#include <bit>

#include "core/backend/map.hpp"
#include "cuda/cudnn/cudnn.hpp"
#include "cuda/cudnn/plan.hpp"
#include "cuda/runtime/jobs.hpp"
#include "cuda/runtime/known_faults.hpp"

namespace norma::gpu::cudnn {
namespace {

/// The deterministic backward pass writes the gradient of all scores to its workspace. So it runs in pieces of about
/// this many scores: some samples, or some heads of one.
constexpr int64_t kScoresOfAPiece = int64_t{1} << 28;

enum AttentionOperand { kQ, kK, kV, kOut, kStats, kBias, kDout, kDq, kDk, kDv, kSeed, kOffset };

template <class Attributes>
Attributes attention_attributes(const GraphBuilder& builder, const Attention& job) {
  Attributes attributes;
  attributes.set_attn_scale(static_cast<float>(job.scale)).set_causal_mask(job.causal);
  if (job.bias.values) attributes.set_bias(builder.input(kBias));
  if (job.seed) attributes.set_dropout(static_cast<float>(job.dropout), builder.input(kSeed), builder.input(kOffset));
  return attributes;
}

void describe_attention(const GraphBuilder& builder, const Attention& job) {
  const GraphTensor q = builder.input(kQ), k = builder.input(kK), v = builder.input(kV);
  if (!job.dout.values) {
    const auto [out, stats] = builder.graph.sdpa(
        q, k, v, attention_attributes<fe::graph::SDPA_attributes>(builder, job).set_generate_stats(true));
    builder.output(kOut, out);
    return builder.output(kStats, stats);
  }
  const auto [dq, dk, dv] = builder.graph.sdpa_backward(
      q, k, v, builder.input(kOut), builder.input(kDout), builder.input(kStats),
      attention_attributes<fe::graph::SDPA_backward_attributes>(builder, job).set_deterministic_algorithm(true));
  builder.output(kDq, dq);
  builder.output(kDk, dk);
  builder.output(kDv, dv);
}

/// The samples from `sample` on, and the heads that belong to the key heads from `key_head` on.
struct AttentionPiece {
  int64_t samples, key_heads;
  int64_t sample, key_head;

  GraphOperand of(const Heads& all, const Attention& job) const {
    GraphOperand part = all;
    if (!all.values) return part;
    if (all.sizes[0] > 1) {
      part.sizes[0] = samples;
      part.values = part.values + sample * all.strides[0];
    }
    if (all.sizes[1] > 1) {
      const int64_t group = all.sizes[1] / job.k.sizes[1];
      part.sizes[1] = key_heads * group;
      part.values = part.values + key_head * group * all.strides[1];
    }
    // cuDNN wants the statistics packed, even along an axis of size 1.
    if (&all == &job.stats) part.strides[0] = part.sizes[1] * part.strides[1];
    return part;
  }
};

bool attend_piece(Queue& queue, const Attention& job, const AttentionPiece& piece) {
  GraphJob graph{.settings = {std::bit_cast<int64_t>(job.scale), job.causal, std::bit_cast<int64_t>(job.dropout)},
                 .describe = [&](const GraphBuilder& builder) { describe_attention(builder, job); }};
  for (const Heads* all :
       {&job.q, &job.k, &job.v, &job.out, &job.stats, &job.bias, &job.dout, &job.dq, &job.dk, &job.dv}) {
    graph.operands.push_back(piece.of(*all, job));
  }
  if (job.seed) {
    // Each piece draws from a stretch of the random numbers of its own.
    const Array offset{queue.scratch<int64_t>(1), DType::i64};
    const double start = std::ldexp(double(piece.sample * job.k.sizes[1] + piece.key_head), 36);
    map(queue, {.compute = DType::i64, .sizes = {1}, .count = 1, .out = {offset, {1}}, .in = {{{.value = start}}}});
    for (const Array number : {job.seed, offset}) graph.operands.push_back({number, {1, 1, 1, 1}, {1, 1, 1, 1}});
  }
  return run_graph(queue, graph);
}

}  // namespace

bool attend(Queue& queue, const Attention& job) {
  const int64_t batch = job.q.sizes[0], key_heads = job.k.sizes[1], group = job.q.sizes[1] / key_heads;
  int64_t fitting = kMostHeadsOfALaunch / group;  // the key heads of a piece, over all its samples
  // For the same dropout, both passes need the same pieces.
  if (job.dout.values || job.seed) {
    fitting = std::min(fitting, kScoresOfAPiece / (group * job.q.sizes[2] * job.k.sizes[2]));
  }
  // Pieces of one size share a plan.
  const int64_t samples = even_share(batch, fitting / key_heads), heads = even_share(key_heads, fitting);
  for (int64_t sample = 0; sample < batch; sample += samples) {
    for (int64_t head = 0; head < key_heads; head += heads) {
      Queue own(queue.context());  // whose scratch the next piece takes over
      const AttentionPiece piece{std::min(samples, batch - sample), std::min(heads, key_heads - head), sample, head};
      if (!attend_piece(own, job, piece)) return false;
    }
  }
  return true;
}

}  // namespace norma::gpu::cudnn
