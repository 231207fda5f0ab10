// norma-transcribe with a tiny random model. tests/bench/peer_transcribe.py has recorded what Transformers makes of it.
#include <numbers>

#include "examples/apps/transcribe/audio.hpp"
#include "examples/apps/transcribe/transcriber.hpp"
#include "tests/examples/recording.hpp"
#include "tests/examples/workspace.hpp"

using namespace example;
using namespace recording;
using namespace trainers;

namespace {

const fs::path kModel = NORMA_SOURCE_DIR "/tests/examples/wav2vec2";

}  // namespace

DEVICE_TEST("transcribe: gives the logits of Transformers, for a clip alone and in a padded batch") {
  const Wav2Vec2 model(kModel, device);
  const StateDict expected = load_safetensors(kModel / "expected.safetensors");
  const Metadata texts = load_metadata(kModel / "expected.safetensors");
  std::vector<std::vector<float>> clips(3);
  for (int i = 0; i < 3; ++i) clips[i] = expected.at(fmt::format("clip.{}", i)).to_vector<float>();
  const Tensors together = model({clips[0], clips[1], clips[2], std::span(clips[0]).first(5), {}});
  for (int i = 0; i < 3; ++i) {
    const Tensor alone = model({clips[i]})[0];
    CHECK(distance(alone, expected.at(fmt::format("logits.{}", i))) < 1e-4);
    CHECK(distance(together[i], alone) < 1e-4);
    CHECK(decode(together[i], model.settings()) == texts.at(fmt::format("text.{}", i)));
  }
  CHECK(together[3].shape() == Shape(0, 8));
  CHECK(together[4].shape() == Shape(0, 8));
}

CPU_TEST("transcribe: audio is mixed down and resampled, and a long recording is cut at a pause") {
  const Workspace folder;
  const auto tone = [](int rate) { return sin(arange(rate / 4, {DType::f64}) * (2 * std::numbers::pi * 440 / rate)); };
  write_audio(folder / "a.flac", tone(44100).reshape({-1, 1}) * tensor({0.8, 0.2}), 44100, kFlac);
  const std::vector<float> samples = read_audio(folder / "a.flac", 16000);
  REQUIRE(std::abs(std::ssize(samples) - 4000) <= 1);
  CHECK(distance(from_vector(samples, samples.size()).slice(0, 100, 3900), tone(16000).slice(0, 100, 3900) / 2) < 1e-3);

  std::vector<float> talk(4500, 1);
  std::fill_n(talk.begin() + 1700, 20, 0);
  const auto clips = cut_at_pauses(talk, 2000);
  REQUIRE(clips.size() == 3);
  CHECK(clips[1].front() == 0);
  CHECK(clips[0].size() + clips[1].size() + clips[2].size() == talk.size());
}

CPU_TEST("transcribe: the program prints a line for each file, and names what it cannot read") {
  const Workspace folder;
  const StateDict expected = load_safetensors(kModel / "expected.safetensors");
  const Metadata texts = load_metadata(kModel / "expected.safetensors");
  write_audio(folder / "0.wav", expected.at("clip.0"), 16000);
  write_audio(folder / "1.wav", expected.at("clip.1"), 16000);
  write_audio(folder / "empty.wav", zeros(0), 8000);
  write_audio(folder / "nan.wav", full(500, kNan), 16000);
  write_file(folder / "text.wav", "no sound");
  fs::copy(kModel, folder / "model");
  const auto run = [&](const std::string& files) {
    return folder.run("norma-transcribe --device cpu --model model " + files);
  };
  CHECK_SAYS(run("1.wav empty.wav 0.wav"), fmt::format("{}\n\n{}\n", texts.at("text.1"), texts.at("text.0")));

  const Outcome mixed = run("nan.wav text.wav 0.wav");
  CHECK_REFUSES(mixed, "\"nan.wav\" has nan at sample 1");
  CHECK_REFUSES(mixed, "\"text.wav\" cannot be read as audio");
  CHECK(mixed.output == "\n\n" + texts.at("text.0") + "\n");

  write_file(folder / "playlist", "ffconcat version 1.0\nfile 0.wav\n");
  CHECK_REFUSES(run("playlist"), "\"playlist\" cannot be read as audio");

  StateDict weights = load_safetensors(kModel / "model.safetensors");
  std::string pairs;
  for (const auto& [name, tensor] : weights) {
    save_safetensors(folder / "model" / name, {{name, tensor}});
    pairs += fmt::format(R"({0}"{1}":"{1}")", pairs.empty() ? "" : ",", name);
  }
  write_file(folder / "model/model.safetensors.index.json", R"({"weight_map":{)" + pairs + "}}");
  fs::remove(folder / "model/model.safetensors");
  CHECK(run("0.wav").output == texts.at("text.0") + "\n");

  weights.erase("lm_head.bias");
  weights["lm_head.weight"] = zeros(3);
  save_safetensors(folder / "model/model.safetensors", weights);
  CHECK_REFUSES(run("0.wav"), "\"lm_head.weight\" has shape [3], but needs [8, 12]; \"lm_head.bias\" is missing");
  write_file(folder / "model/config.json", R"({"feat_extract_norm": "layer"})");
  CHECK_REFUSES(run("0.wav"), R"(has "feat_extract_norm": "layer", but needs "group")");
  write_file(folder / "model/config.json", "{\n\"a\": 1,\n}");
  CHECK_REFUSES(run("0.wav"), "config.json\" is not JSON: \"parse error at line 3, column 1");
  fs::remove_all(folder / "model");
  CHECK_REFUSES(run("0.wav"), "config.json\" cannot be read");
}
