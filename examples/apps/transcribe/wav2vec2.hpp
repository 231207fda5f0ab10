#pragma once

#include <filesystem>
#include <norma/tensor.hpp>
#include <span>
#include <string>
#include <vector>

namespace example {

/// From the JSON files beside the weights of a Wav2Vec2ForCTC.
struct SpeechSettings {
  std::vector<std::int64_t> conv_channels, conv_kernels, conv_strides;
  bool conv_bias;
  std::int64_t width, hidden, layers, heads, position_kernel, position_groups;
  double eps;
  int rate;
  bool normalises_input;
  std::int64_t blank;
  std::vector<std::string> symbols;  // as they are printed
};

SpeechSettings read_speech_settings(const std::filesystem::path& folder);

/// wav2vec 2.0 (Baevski, Zhou, Mohamed and Auli, 2020) with a head for CTC, for inference. It computes with the
/// file's own tensors, so that they are in memory once.
class Wav2Vec2 {
 public:
  Wav2Vec2(const std::filesystem::path& folder, norma::Device device);

  const SpeechSettings& settings() const { return settings_; }
  norma::Device device() const { return head_.weight.device(); }
  /// The logits of each clip, f32 [frames, symbols], from one padded batch. They do not depend on the other clips.
  std::vector<norma::Tensor> operator()(const std::vector<std::span<const float>>& clips) const;

 private:
  struct Affine {
    norma::Tensor weight, bias;
  };
  struct Block {
    Affine query, key, value, out, attention_norm, up, down, feed_norm;
  };

  /// Of a clip of `samples`, after the first `convolutions`.
  std::int64_t length_after(std::int64_t samples, std::size_t convolutions) const;
  norma::Tensor padding_after(const std::vector<std::span<const float>>& clips, std::size_t convolutions) const;
  norma::Tensor extract(const std::vector<std::span<const float>>& clips) const;
  norma::Tensor encode(const norma::Tensor& features, const norma::Tensor& padding) const;

  SpeechSettings settings_;
  std::vector<Affine> convolutions_;
  Affine channel_norm_, feature_norm_, projection_, positions_, input_norm_, head_;
  std::vector<Block> blocks_;
};

}  // namespace example
