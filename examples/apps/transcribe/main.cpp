// Speech to text with a wav2vec 2.0 model. See `norma-transcribe --help`.
#include <CLI/CLI.hpp>
#include <chrono>
#include <norma/files.hpp>
#include <norma/format.hpp>

#include "examples/apps/transcribe/audio.hpp"
#include "examples/apps/transcribe/transcriber.hpp"

using namespace norma;
using namespace example;

namespace {

struct Options {
  std::filesystem::path model, logits;
  std::vector<std::filesystem::path> files;
  std::string device = "auto";
  int batch = 16;
  bool time = false;
};

void complain(const char* message) {
  std::fflush(stdout);
  std::fprintf(stderr, "norma-transcribe: %s\n", message);
}

/// A file that cannot be read gets an empty line, so that the lines stay in step with the files.
int run(const Options& options) {
  constexpr std::size_t kSamplesAtOnce = 1 << 23;
  const Wav2Vec2 model(options.model, Device::parse(options.device));
  const auto start = std::chrono::steady_clock::now();
  int status = 0;
  StateDict logits;
  for (auto file = options.files.begin(); file != options.files.end();) {
    std::vector<std::vector<float>> recordings;
    for (std::size_t samples = 0; file != options.files.end() && samples < kSamplesAtOnce; ++file) {
      try {
        samples += recordings.emplace_back(read_audio(*file, model.settings().rate)).size();
      } catch (const Error& error) {
        complain(error.what());
        recordings.emplace_back();
        status = 1;
      }
    }
    for (const Transcript& transcript : transcribe(model, recordings, options.batch)) {
      fmt::print("{}\n", transcript.text);
      if (!options.logits.empty()) logits.emplace(std::to_string(logits.size()), transcript.logits);
    }
    if (std::fflush(stdout) != 0) throw Error(fmt::format("the text cannot be written: {}", std::strerror(errno)));
  }
  const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
  if (options.time) fmt::print(stderr, "{:.3f} s on {}\n", elapsed.count(), device_name(model.device()));
  if (!options.logits.empty()) save_safetensors(options.logits, logits);
  return status;
}

}  // namespace

int main(int argc, char** argv) try {
  Options options;
  CLI::App app("Prints the speech in each audio file as one line of text.", "norma-transcribe");
  app.add_option("--model", options.model,
                 "A folder with the files of facebook/wav2vec2-base-960h, or of a model like it")
      ->required();
  app.add_option("files", options.files, "WAV, FLAC, Ogg, MP3, M4A, or whatever else FFmpeg reads")->required();
  app.add_option("--device", options.device, "auto, cpu, cuda or cuda:<index>")->capture_default_str();
  app.add_option("--batch", options.batch, "The most clips that run together")
      ->check(CLI::Range(1, 4096))
      ->capture_default_str();
  app.add_option("--logits", options.logits, "Also write a safetensors file with each file's logits, named 0, 1, ...");
  app.add_flag("--time", options.time, "Report the time taken, without the loading of the model");
  CLI11_PARSE(app, argc, argv);
  return run(options);
} catch (const std::bad_alloc&) {
  complain("out of memory. Free some memory, or lower --batch");
  return 1;
} catch (const std::exception& error) {
  complain(error.what());
  return 1;
}
