#include "examples/apps/models/cnn.hpp"

#include <norma/norma.hpp>

#include "examples/apps/models/groups.hpp"

namespace example {

using namespace norma;

namespace {

/// A convolution of the channels-last form of x. The layers after it keep that layout, in which they all run faster.
struct ChannelsLastConv : nn::WeightNorm<nn::Conv2d> {
  using WeightNorm::WeightNorm;
  Tensor operator()(const Tensor& x) const { return WeightNorm::operator()(x.channels_last()); }
};

}  // namespace

nn::Sequential make_cnn(const CnnConfig& config) {
  nn::Sequential model;
  int64_t inputs = config.image_channels, height = config.height, width = config.width;
  for (const int64_t channels : config.channels) {
    model.add(ChannelsLastConv(nn::Conv2d(std::exchange(inputs, channels), channels, 3, {.padding = 1})));
    model.add(nn::GroupNorm(group_count(channels), channels, {.activation = Activation::silu}));
    const Size2 pool(std::min<int64_t>(height, 2), std::min<int64_t>(width, 2));
    model.add(nn::MaxPool2d(pool));
    height /= pool.height;
    width /= pool.width;
  }
  model.add(nn::Flatten());
  model.add(nn::Dropout(config.dropout));
  model.add(nn::Linear(inputs * height * width, config.hidden));
  model.add(nn::GroupNorm(1, config.hidden, {.activation = Activation::silu}));
  model.add(nn::Linear(config.hidden, config.classes));
  return model;
}

}  // namespace example
