// What norma-mlp and norma-cnn share: all but the model.
#pragma once

#include <norma/nn/sequential.hpp>

#include "examples/apps/trainer/program.hpp"

namespace example {

inline constexpr const char* kDemoData = "/usr/share/datasets/fashion-mnist";

struct Classifier {
  /// Whether the model takes [batch, channels, height, width]. If not, it takes [batch, features], and tables too.
  bool needs_images;
  /// Gets the shape of a batch, as the model will take it.
  std::function<norma::nn::Sequential(const norma::Shape& batch, std::int64_t classes)> make_model;
};

/// Trains or predicts, as the command line says. Returns the exit status.
int run_classifier(Program& program, const Classifier& classifier, int argc, char** argv);

}  // namespace example
