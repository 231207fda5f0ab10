// Trains a multi-layer perceptron on a table or on images. See `norma-mlp --help`.
#include "examples/apps/models/mlp.hpp"
#include "examples/apps/trainer/classifier.hpp"

using namespace example;

int main(int argc, char** argv) {
  Program program({.name = "norma-mlp",
                   .purpose = "Trains a multi-layer perceptron to classify the rows of a table, or images.",
                   .data = "A CSV file, a folder with a subfolder of images for each class, or a folder of IDX files",
                   .predict = "Apply the model in --out to these rows or images, and print CSV"},
                  {.data = kDemoData, .epochs = 20, .batch = 256, .lr = 2e-3});
  MlpConfig config{};
  program.flags.setting("hidden", widths(config.hidden), "The widths of the hidden layers");
  program.flags.setting("norm", choice(config.norm, {"layer", "rms", "l2", "weight", "group", "none"}),
                        "The norm of each hidden layer");

  const auto make_model = [&](const norma::Shape& batch, std::int64_t classes) {
    config.inputs = batch[1];
    config.classes = classes;
    return make_mlp(config);
  };
  return run_classifier(program, {.needs_images = false, .make_model = make_model}, argc, argv);
}
