// Trains a convolutional network on images. See `norma-cnn --help`.
#include "examples/apps/models/cnn.hpp"
#include "examples/apps/trainer/classifier.hpp"

using namespace example;

int main(int argc, char** argv) {
  Program program({.name = "norma-cnn",
                   .purpose = "Trains a convolutional network to classify images.",
                   .data = "A folder with a subfolder of images for each class, or a folder of IDX files",
                   .predict = "Apply the model in --out to these images, and print CSV"},
                  {.data = kDemoData, .epochs = 8, .batch = 128, .lr = 2e-3});
  CnnConfig config{};
  program.flags.setting("channels", widths(config.channels), "Of each stage; a stage halves the width and the height");
  program.flags.setting("hidden", whole(config.hidden, 1, 1 << 16), "The width of the layer after the stages");
  const auto is_share = [](double share) { return share >= 0 && share < 1; };
  program.flags.setting("dropout", number(config.dropout, is_share, "from 0 to below 1"),
                        "The share of features that each training step drops");

  const auto make_model = [&](const norma::Shape& batch, std::int64_t classes) {
    config.image_channels = batch[1];
    config.height = batch[2];
    config.width = batch[3];
    config.classes = classes;
    return make_cnn(config);
  };
  return run_classifier(program, {.needs_images = true, .make_model = make_model}, argc, argv);
}
