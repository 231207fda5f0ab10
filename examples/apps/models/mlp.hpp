#pragma once

#include <norma/nn/sequential.hpp>
#include <string>

namespace example {

struct MlpConfig {
  std::int64_t inputs, classes;
  std::vector<std::int64_t> hidden = {512, 512};
  std::string norm = "layer";  // layer, rms, l2, weight, group or none
};

/// From [batch, inputs] to logits.
norma::nn::Sequential make_mlp(const MlpConfig& config);

}  // namespace example
