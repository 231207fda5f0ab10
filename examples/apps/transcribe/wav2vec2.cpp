#include "examples/apps/transcribe/wav2vec2.hpp"

#include <algorithm>
#include <norma/format.hpp>
#include <norma/norma.hpp>

namespace example {

using namespace norma;
using Clips = std::vector<std::span<const float>>;

namespace {

/// Hands out a file's tensors, and gathers what is wrong with them.
class Weights {
 public:
  Weights(const std::filesystem::path& path, Device device) : path_(path), tensors_(load_safetensors(path, device)) {}

  bool has(const std::string& name) const { return tensors_.contains(name); }
  Tensor take(const std::string& name, const Shape& shape) {
    const auto found = tensors_.extract(name);
    if (found && found.mapped().shape() == shape) return found.mapped().to(DType::f32);
    problems_.push_back(found ? fmt::format("{:?} has shape {}, but needs {}", name, found.mapped().shape(), shape)
                              : fmt::format("{:?} is missing", name));
    return {};
  }
  void throw_if_wrong() const {
    if (!problems_.empty())
      throw Error(fmt::format("{:?} does not fit config.json: {}", path_.string(), fmt::join(problems_, "; ")));
  }

 private:
  std::filesystem::path path_;
  StateDict tensors_;
  std::vector<std::string> problems_;
};

}  // namespace

Wav2Vec2::Wav2Vec2(const std::filesystem::path& folder, Device device) : settings_(read_speech_settings(folder)) {
  Weights weights(folder / "model.safetensors", device);
  const auto affine = [&](const std::string& name, const Shape& shape, bool bias = true) {
    return Affine{weights.take(name + ".weight", shape), bias ? weights.take(name + ".bias", shape[0]) : Tensor()};
  };
  const int64_t width = settings_.width;

  int64_t channels = 1;
  for (std::size_t i = 0; i < settings_.conv_channels.size(); ++i) {
    const std::string layer = fmt::format("wav2vec2.feature_extractor.conv_layers.{}.", i);
    const int64_t inputs = std::exchange(channels, settings_.conv_channels[i]);
    convolutions_.push_back(affine(layer + "conv", {channels, inputs, settings_.conv_kernels[i]}, settings_.conv_bias));
    if (i == 0) channel_norm_ = affine(layer + "layer_norm", channels);
  }
  feature_norm_ = affine("wav2vec2.feature_projection.layer_norm", channels);
  projection_ = affine("wav2vec2.feature_projection.projection", {width, channels});

  // PyTorch has had two names for the parts of a weight norm.
  const std::string conv = "wav2vec2.encoder.pos_conv_embed.conv.";
  const bool short_names = weights.has(conv + "weight_g");
  const Tensor g = weights.take(conv + (short_names ? "weight_g" : "parametrizations.weight.original0"),
                                {1, 1, settings_.position_kernel});
  const Tensor v = weights.take(conv + (short_names ? "weight_v" : "parametrizations.weight.original1"),
                                {width, width / settings_.position_groups, settings_.position_kernel});
  positions_.bias = weights.take(conv + "bias", width);
  input_norm_ = affine("wav2vec2.encoder.layer_norm", width);

  for (int64_t i = 0; i < settings_.layers; ++i) {
    const std::string layer = fmt::format("wav2vec2.encoder.layers.{}.", i);
    const auto square = [&](const char* name) { return affine(layer + "attention." + name, {width, width}); };
    blocks_.push_back({square("q_proj"), square("k_proj"), square("v_proj"), square("out_proj"),
                       affine(layer + "layer_norm", width),
                       affine(layer + "feed_forward.intermediate_dense", {settings_.hidden, width}),
                       affine(layer + "feed_forward.output_dense", {width, settings_.hidden}),
                       affine(layer + "final_layer_norm", width)});
  }
  head_ = affine("lm_head", {settings_.symbols.size(), width});
  weights.throw_if_wrong();
  positions_.weight = weight_norm(v, g, {.dim = 2});
}

int64_t Wav2Vec2::length_after(int64_t samples, std::size_t convolutions) const {
  for (std::size_t i = 0; i < convolutions; ++i) {
    const int64_t kernel = settings_.conv_kernels[i];
    samples = samples < kernel ? 0 : (samples - kernel) / settings_.conv_strides[i] + 1;
  }
  return samples;
}

/// Boolean [clips, the longest length], or undefined if the lengths are equal. These convolutions have no padding of
/// their own, so a position within a clip's length never depends on one past it.
Tensor Wav2Vec2::padding_after(const Clips& clips, std::size_t convolutions) const {
  std::vector<int64_t> lengths;
  for (const auto& clip : clips) lengths.push_back(length_after(std::ssize(clip), convolutions));
  const auto [shortest, longest] = std::ranges::minmax(lengths);
  if (shortest == longest) return {};
  return arange(longest, {DType::i64, device()}) >= from_vector(lengths, {lengths.size(), 1}).to(device());
}

/// From sound to [clips, frames, channels].
Tensor Wav2Vec2::extract(const Clips& clips) const {
  const std::size_t longest = std::ranges::max(clips, {}, &Clips::value_type::size).size();
  Tensor x = zeros({clips.size(), 1, longest}, {.device = device()});
  for (int64_t i = 0; i < std::ssize(clips); ++i) {
    x.slice(0, i, i + 1).slice(2, 0, std::ssize(clips[i])).copy_from(from_blob(clips[i].data(), clips[i].size()));
  }
  const auto masked = [&](std::size_t convolutions, double eps) {
    return GroupNormOptions{.eps = eps, .padding_mask = padding_after(clips, convolutions), .zero_padding = true};
  };
  if (settings_.normalises_input) x = group_norm(x, 1, {}, {}, masked(0, 1e-7));
  for (std::size_t i = 0; i < convolutions_.size(); ++i) {
    x = conv1d(x, convolutions_[i].weight, convolutions_[i].bias, {.stride = settings_.conv_strides[i]});
    // The statistics run along time, so without the mask they would take in the padding.
    if (i == 0) x = group_norm(x, x.size(1), channel_norm_.weight, channel_norm_.bias, masked(1, 1e-5));
    x = gelu(x);
  }
  return x.transpose(1, 2);
}

Tensor Wav2Vec2::encode(const Tensor& features, const Tensor& padding) const {
  const RowNormOptions options = {.eps = settings_.eps};
  const auto apply = [](const Affine& layer, const Tensor& x) { return linear(x, layer.weight, layer.bias); };
  Tensor x =
      apply(projection_, layer_norm(features, features.size(2), feature_norm_.weight, feature_norm_.bias, options));
  const auto add_and_normalise = [&](const Tensor& branch, const Affine& norm) {
    x = add_layer_norm(branch, x, settings_.width, norm.weight, norm.bias, options).out;
  };

  // Past a clip's end, the convolution that stands for positions has to see zeros, as it does when the clip is alone.
  if (padding.defined()) x = where(eq(padding, 0).reshape({x.size(0), -1, 1}), x, 0);
  const Tensor positions = conv1d(x.transpose(1, 2), positions_.weight, positions_.bias,
                                  {.padding = settings_.position_kernel / 2, .groups = settings_.position_groups});
  add_and_normalise(gelu(positions.slice(2, 0, x.size(1))).transpose(1, 2), input_norm_);

  for (const Block& block : blocks_) {
    const auto heads = [&](const Affine& layer) { return nn::split_heads(apply(layer, x), settings_.heads); };
    const Tensor mixed = scaled_dot_product_attention(heads(block.query), heads(block.key), heads(block.value),
                                                      {.padding_mask = padding});
    add_and_normalise(apply(block.out, nn::join_heads(mixed)), block.attention_norm);
    add_and_normalise(apply(block.down, gelu(apply(block.up, x))), block.feed_norm);
  }
  return apply(head_, x);
}

std::vector<Tensor> Wav2Vec2::operator()(const Clips& clips) const {
  const auto frames = [&](const auto& clip) { return length_after(std::ssize(clip), convolutions_.size()); };
  const int64_t symbols = std::ssize(settings_.symbols);
  const bool too_short = std::ranges::all_of(clips, [&](const auto& clip) { return frames(clip) == 0; });
  const Tensor all = too_short ? empty({clips.size(), 0, symbols}, {.device = device()})
                               : encode(extract(clips), padding_after(clips, convolutions_.size()));
  std::vector<Tensor> logits;
  for (int64_t i = 0; i < std::ssize(clips); ++i) {
    logits.push_back(all.slice(0, i, i + 1).slice(1, 0, frames(clips[i])).reshape({frames(clips[i]), symbols}));
  }
  return logits;
}

}  // namespace example
