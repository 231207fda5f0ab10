#pragma once

#include <cstdint>
#include <filesystem>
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

}  // namespace example
