#include "examples/apps/models/mlp.hpp"

#include <cmath>
#include <norma/norma.hpp>

#include "examples/apps/models/groups.hpp"

namespace example {

using namespace norma;

nn::Sequential make_mlp(const MlpConfig& config) {
  nn::Sequential model;
  int64_t inputs = config.inputs;
  for (const int64_t width : config.hidden) {
    nn::Linear linear(std::exchange(inputs, width), width);
    config.norm == "weight" ? model.add(nn::WeightNorm(std::move(linear))) : model.add(std::move(linear));
    if (config.norm == "layer") model.add(nn::LayerNorm(width));
    if (config.norm == "rms") model.add(nn::RMSNorm(width));
    if (config.norm == "group") model.add(nn::GroupNorm(group_count(width), width));
    if (config.norm == "l2") {
      model.add(nn::L2Norm());
      model.add([](const Tensor& x) { return x * std::sqrt(x.size(-1)); });  // else GELU sees only its linear part
    }
    model.add(nn::GELU());
  }
  model.add(nn::Linear(inputs, config.classes));
  return model;
}

}  // namespace example
