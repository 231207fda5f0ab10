#pragma once

#include <norma/nn/sequential.hpp>

namespace example {

struct CnnConfig {
  std::int64_t image_channels, height, width, classes;
  std::vector<std::int64_t> channels = {32, 64};  // of each stage; a stage halves the height and the width
  std::int64_t hidden = 128;
  double dropout = 0.3;
};

/// From [batch, image_channels, height, width] to logits.
norma::nn::Sequential make_cnn(const CnnConfig& config);

}  // namespace example
