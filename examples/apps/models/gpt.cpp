#include "examples/apps/models/gpt.hpp"

#include <cmath>
#include <norma/format.hpp>

namespace example {

using namespace norma;

namespace {

constexpr nn::RMSNormConfig kNorm = {.eps = 1e-6};
constexpr nn::LinearConfig kNoBias = {.bias = false};

}  // namespace

Gpt::Block::Block(int64_t width, int64_t heads)
    : attention_norm(width, kNorm),
      feed_norm(width, kNorm),
      query(width, width, kNoBias),
      key(width, width, kNoBias),
      value(width, width, kNoBias),
      out(width, width, kNoBias),
      up(width, 4 * width, kNoBias),
      down(4 * width, width, kNoBias),
      log_gain(full({heads, 1, 1}, std::log(10.0)).set_requires_grad()) {}

void Gpt::Block::visit(nn::Visitor& visitor) {
  visitor.module("attention_norm", attention_norm);
  visitor.module("feed_norm", feed_norm);
  visitor.module("query", query);
  visitor.module("key", key);
  visitor.module("value", value);
  visitor.module("out", out);
  visitor.module("up", up);
  visitor.module("down", down);
  visitor.parameter("log_gain", log_gain);
}

Tensor Gpt::Block::attend(const Tensor& x) const {
  const int64_t heads = log_gain.size(0);
  // One product makes q, k and v, and one norm takes the heads of q and k.
  const Tensor all = linear(x, cat({query.weight, key.weight, value.weight}, 0))
                         .reshape({x.size(0), x.size(1), 3 * heads, x.size(2) / heads});
  const std::vector<Tensor> qk_v = ops::split(all, 2 * heads, 2), q_k = ops::split(l2_norm(qk_v[0]), heads, 2);
  const Tensor q = q_k[0] * exp(log_gain).reshape({heads, 1}).to(all.dtype());
  return out(nn::join_heads(scaled_dot_product_attention(q.transpose(1, 2), q_k[1].transpose(1, 2),
                                                         qk_v[1].transpose(1, 2), {.causal = true, .scale = 1})));
}

Gpt::Gpt(const GptConfig& config)
    : symbols_(kSymbols, config.width),
      positions_(config.context, config.width),
      norm_(config.width, kNorm),
      head_(config.width, kSymbols, kNoBias) {
  if (config.heads < 1 || config.width % config.heads != 0) {
    throw Error(fmt::format("Gpt: got width {} and {} heads, but needs heads that divide the width", config.width,
                            config.heads));
  }
  // Tables of unit variance would drown the blocks' first results, and move slowly.
  for (nn::Embedding* table : {&symbols_, &positions_}) table->weight.copy_from(table->weight.detach() * 0.1);
  for (int64_t layer = 0; layer < config.layers; ++layer) blocks_.emplace_back(config.width, config.heads);
}

void Gpt::visit(nn::Visitor& visitor) {
  visitor.module("symbols", symbols_);
  visitor.module("positions", positions_);
  for (std::size_t i = 0; i < blocks_.size(); ++i) visitor.module(fmt::format("blocks.{}", i), blocks_[i]);
  visitor.module("norm", norm_);
  visitor.module("head", head_);
}

Tensor Gpt::operator()(const Tensor& bytes) const {
  if (const int64_t context = positions_.weight.size(0); bytes.rank() != 2 || bytes.size(1) > context) {
    throw Error(fmt::format("Gpt: got shape {}, but needs [batch, up to {}]", bytes.shape(), context));
  }
  Tensor branch = symbols_(bytes);
  Tensor stream = positions_.weight.slice(0, 0, bytes.size(1)).expand(branch.shape());
  const auto join = [&](const nn::RMSNorm& norm) {
    const AddNormResult result = norm(branch, stream);
    stream = result.sum;
    return result.out;
  };
  for (const Block& block : blocks_) {
    branch = block.attend(join(block.attention_norm));
    branch = block.feed(join(block.feed_norm));
  }
  return head_(join(norm_));
}

}  // namespace example
