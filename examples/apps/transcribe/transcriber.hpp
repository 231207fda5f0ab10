#pragma once

#include "examples/apps/transcribe/wav2vec2.hpp"

namespace example {

/// Attention costs the square of a clip's length, and the model learnt from short ones.
inline constexpr int kLongestClipSeconds = 60;

struct Transcript {
  std::string text;
  norma::Tensor logits;  // f32 [frames, symbols], on the CPU
};

/// Cuts long recordings into clips, and runs clips of like lengths together, up to `batch` at a time.
std::vector<Transcript> transcribe(const Wav2Vec2& model, const std::vector<std::vector<float>>& recordings,
                                   std::size_t batch);

/// The likeliest symbol of each frame, without repeats and then without blanks.
std::string decode(const norma::Tensor& logits, const SpeechSettings& settings);

}  // namespace example
