#pragma once

#include <functional>
#include <norma/nn/module.hpp>

#include "examples/apps/trainer/checkpoint.hpp"

namespace example {

struct Scored {
  norma::Tensor logits, labels;
};

/// What a trainer learns. A sample is named by an i64: a row of a data set, or the place of a window in a text.
/// All tensors are on the program's device.
struct Task {
  norma::nn::Module& model;
  DataNotes data;
  std::int64_t epoch_size;
  /// Draws the `epoch_size` samples of an epoch, in their order.
  std::function<norma::Tensor()> shuffle;
  /// Applies the model to some of those. It runs inside a Graph.
  std::function<Scored(const norma::Tensor& samples)> score_training;

  std::string held_out;  // "test" or "validation"
  norma::Tensor held_out_samples;
  std::function<Scored(const norma::Tensor& samples)> score_held_out;
};

}  // namespace example
