#include <fmt/core.h>

#include <fstream>
#include <nlohmann/json.hpp>
#include <norma/error.hpp>

#include "examples/apps/transcribe/wav2vec2.hpp"

namespace example {
namespace {

using nlohmann::json;
using std::int64_t;

class JsonFile {
 public:
  explicit JsonFile(const std::filesystem::path& path) : name_(path.string()) {
    constexpr std::uintmax_t kMostBytes = 16 << 20;
    std::error_code error;
    const std::uintmax_t bytes = file_size(path, error);
    if (error) refuse(fmt::format("cannot be read: {}. --model needs a folder with a wav2vec2 model", error.message()));
    if (bytes > kMostBytes) refuse(fmt::format("has {} bytes, but needs at most {}", bytes, kMostBytes));
    std::ifstream stream(path);
    const auto shallow = [](int depth, json::parse_event_t /*event*/, json& /*value*/) { return depth < 8; };
    try {
      root = json::parse(stream, shallow);
    } catch (const json::exception& fault) {
      const std::string_view cause = fault.what();  // starts with the exception's name in brackets
      refuse(fmt::format("is not JSON: {:?}", cause.substr(cause.find(' ') + 1, 200)));
    }
    if (!root.is_object()) refuse("is not a JSON object");
  }

  [[noreturn]] void refuse(std::string_view cause) const { throw norma::Error(fmt::format("{:?} {}", name_, cause)); }
  [[noreturn]] void refuse(const std::string& key, const json& got, std::string_view needs) const {
    refuse(fmt::format("has {:?}: {:.60}, but needs {}", key, got.dump(-1, ' ', true), needs));
  }

  int64_t whole(const std::string& key, const json& value, int64_t least, int64_t most) const {
    if (value.is_number_integer() && value >= least && value <= most) return value;
    refuse(key, value, fmt::format("a whole number from {} to {}", least, most));
  }
  int64_t size(const std::string& key) const { return whole(key, root.value(key, json()), 1, 1 << 20); }
  std::vector<int64_t> sizes(const std::string& key) const {
    const json list = root.value(key, json());
    if (!list.is_array() || list.empty()) refuse(key, list, "a list of numbers");
    std::vector<int64_t> found;
    for (const json& value : list) found.push_back(whole(key, value, 1, 1 << 20));
    return found;
  }
  /// A key that is missing has Transformers' default.
  template <class T>
  T optional(const std::string& key, T usual) const {
    const json value = root.value(key, json(usual));
    if (value.type_name() != std::string_view(json(usual).type_name())) refuse(key, value, json(usual).type_name());
    return value;
  }
  void require(const std::string& key, const json& only) const {
    if (const json value = root.value(key, only); value != only) refuse(key, value, only.dump());
  }

  json root;

 private:
  std::string name_;
};

std::vector<std::string> read_symbols(const JsonFile& file, int64_t count) {
  std::vector<std::string> symbols(count, "<unk>");
  for (const auto& [symbol, index] : file.root.items()) {
    const std::string quoted = fmt::format("{:?}", symbol);  // escapes what a terminal would obey
    symbols[file.whole(symbol, index, 0, count - 1)] = symbol == "|" ? " " : quoted.substr(1, quoted.size() - 2);
  }
  return symbols;
}

}  // namespace

SpeechSettings read_speech_settings(const std::filesystem::path& folder) {
  const JsonFile config(folder / "config.json");
  const JsonFile input(folder / "preprocessor_config.json");
  config.require("model_type", "wav2vec2");
  config.require("feat_extract_norm", "group");
  config.require("do_stable_layer_norm", false);
  config.require("feat_extract_activation", "gelu");
  config.require("hidden_act", "gelu");
  config.require("add_adapter", false);
  const int64_t symbols = config.size("vocab_size");
  SpeechSettings settings{
      .conv_channels = config.sizes("conv_dim"),
      .conv_kernels = config.sizes("conv_kernel"),
      .conv_strides = config.sizes("conv_stride"),
      .conv_bias = config.optional("conv_bias", false),
      .width = config.size("hidden_size"),
      .hidden = config.size("intermediate_size"),
      .layers = config.whole("num_hidden_layers", config.size("num_hidden_layers"), 1, 1000),
      .heads = config.size("num_attention_heads"),
      .position_kernel = config.size("num_conv_pos_embeddings"),
      .position_groups = config.size("num_conv_pos_embedding_groups"),
      .eps = config.optional("layer_norm_eps", 1e-5),
      .rate = static_cast<int>(input.size("sampling_rate")),
      .normalises_input = input.optional("do_normalize", true),
      .blank = config.whole("pad_token_id", config.root.value("pad_token_id", json(0)), 0, symbols - 1),
      .symbols = read_symbols(JsonFile(folder / "vocab.json"), symbols)};
  const std::size_t convolutions = settings.conv_channels.size();
  if (settings.conv_kernels.size() != convolutions || settings.conv_strides.size() != convolutions) {
    config.refuse("needs conv_dim, conv_kernel and conv_stride of one length");
  }
  return settings;
}

}  // namespace example
