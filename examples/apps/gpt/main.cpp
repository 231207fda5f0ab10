// Trains a transformer on the bytes of any file, and samples text from it. See `norma-gpt --help`.
#include <unistd.h>

#include <algorithm>
#include <norma/format.hpp>

#include "examples/apps/gpt/corpus.hpp"
#include "examples/apps/gpt/sample.hpp"
#include "examples/apps/trainer/run.hpp"

using namespace norma;
using namespace example;

namespace {

/// Linux grants more memory than it has, and later kills the program without a word.
void require_room_for_activations(const GptConfig& config, int64_t windows) {
  constexpr double kGiB = 1 << 30;
  constexpr double kBytesOfAFeature = 48;  // that a layer keeps for backward, in bf16; in f32 it keeps more
  const double needed = kBytesOfAFeature * static_cast<double>(windows * config.context) *
                        static_cast<double>(config.width * config.layers);
  const auto memory = static_cast<double>(sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE));
  if (needed <= memory) return;
  throw Error(fmt::format("a step needs at least {:.1f} GiB, but this machine has {:.1f}; lower --context or --batch",
                          needed / kGiB, memory / kGiB));
}

void train(Program& program, const GptConfig& config, const Sampling& sampling) {
  const Options& options = program.options;
  if (options.data.empty()) throw Error("--data is missing, but needs to name the text to train on");
  Run run(program);
  const Corpus corpus(options.data, config.context, program.device());
  if (program.rank() == 0) fmt::print(stderr, "{}", warning_about_bytes(options.data));
  program.say(corpus.summary());
  const Share share = program.world().share(std::min(options.batch, corpus.epoch_size()));
  if (!program.device().is_cuda()) require_room_for_activations(config, share.size());

  manual_seed(options.seed);
  Gpt model(config);
  model.to(program.device());
  const auto score = [&](const Tensor& starts) {
    const Tensor windows = corpus.windows(starts);
    return Scored{model(windows.slice(1, 0, -1)), windows.slice(1, 1, windows.size(1))};
  };
  const Precision precision(options);
  const Checkpoint& result = run.train({.model = model,
                                        .data = {corpus.digest()},
                                        .epoch_size = corpus.epoch_size(),
                                        .shuffle = [&] { return corpus.shuffle(); },
                                        .score_training = score,
                                        .held_out = "validation",
                                        .held_out_samples = corpus.validation_starts(),
                                        .score_held_out = score});
  if (program.rank() != 0) return;
  if (sampling.length > 0) program.say("sample:");
  print_sample(model, config.context, sampling, program);
  for (const char* file : {kCheckpointFile, kMetricsFile, kCurvesFile}) program.say_wrote(file);
  program.say(fmt::format("validation loss: {:.4f}", result.history.back().test_loss));
}

void continue_text(Program& program, const GptConfig& config, Sampling sampling) {
  const Checkpoint checkpoint = program.open_trained();
  if (program.flags.given("predict")) {
    fmt::print(stderr, "{}", warning_about_bytes(program.options.predict));
    sampling.before = end_of_file(program.options.predict, config.context);
  }
  Gpt model(config);
  program.load_weights(model, checkpoint);
  model.to(program.device());
  model.train(false);
  const Precision precision(program.options);
  print_sample(model, config.context, sampling, program);
}

}  // namespace

int main(int argc, char** argv) {
  Program program(
      {.name = "norma-gpt",
       .purpose = "Trains a transformer on the bytes of a file. With no --data, samples from the one in --out.",
       .data = "The file to train on; its end is held out for validation",
       .predict = "Print how the model in --out continues the text of this file"},
      {.epochs = 10, .batch = 16, .lr = 2e-3, .save_every = 500});
  Flags& flags = program.flags;
  GptConfig config;
  flags.setting("context", whole(config.context, 8, 1 << 16), "The bytes that the model sees at once");
  flags.setting("width", whole(config.width, 1, 1 << 14), "Features for each byte; a multiple of --heads");
  flags.setting("layers", whole(config.layers, 1, 256), "Blocks of attention and a perceptron");
  flags.setting("heads", whole(config.heads, 1, 256), "Attention heads in each block");
  Sampling sampling;
  flags.option("prompt", any_text(sampling.prompt, "TEXT"), "The start of the sample");
  flags.option("sample", whole(sampling.length, 0, 1 << 20), "The bytes to sample");
  const auto is_temperature = [](double value) { return value >= 0 && value <= 100; };
  flags.option("temperature", number(sampling.temperature, is_temperature, "from 0 to 100"),
               "Higher samples more freely; 0 takes the likeliest byte");

  return program.run(argc, argv, [&] {
    const bool trains = !flags.given("predict") && (flags.given("data") || program.options.resume);
    if (trains) return train(program, config, sampling);
    if (program.rank() == 0) continue_text(program, config, sampling);
  });
}
