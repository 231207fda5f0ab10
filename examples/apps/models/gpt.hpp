#pragma once

#include <norma/norma.hpp>

namespace example {

struct GptConfig {
  std::int64_t context = 128, width = 128, layers = 4, heads = 4;
};

/// A transformer over bytes. Each branch's result joins the residual stream inside the next RMSNorm.
class Gpt : public norma::nn::Module {
 public:
  static constexpr std::int64_t kSymbols = 256;

  explicit Gpt(const GptConfig& config);
  void visit(norma::nn::Visitor& visitor) override;
  /// From integers [batch, length] to the logits of each next byte, [batch, length, kSymbols].
  norma::Tensor operator()(const norma::Tensor& bytes) const;

 private:
  struct Block : Module {
    Block(std::int64_t width, std::int64_t heads);
    void visit(norma::nn::Visitor& visitor) override;
    norma::Tensor attend(const norma::Tensor& x) const;
    norma::Tensor feed(const norma::Tensor& x) const { return down(gelu(up(x))); }

    norma::nn::RMSNorm attention_norm, feed_norm;
    norma::nn::Linear query, key, value, out, up, down;
    norma::Tensor log_gain;  // [heads, 1, 1]: unit queries and keys alone give scores within ±1
  };

  norma::nn::Embedding symbols_, positions_;
  std::vector<Block> blocks_;
  norma::nn::RMSNorm norm_;
  norma::nn::Linear head_;
};

}  // namespace example
