// ViT-B/16, DiT-B/2 and ResNet-50, each plain and with the fused calls. vision_models.py has their twins.
#pragma once

#include <cmath>
#include <norma/norma.hpp>

namespace bench {

using namespace norma;

inline constexpr int64_t kClasses = 1000, kBaseWidth = 768, kBaseDepth = 12;

/// The residual stream of a transformer. In the fused form, a branch waits to be added inside the next norm.
class ResidualStream {
 public:
  ResidualStream(Tensor start, bool is_fused) : sum_(std::move(start)), is_fused_(is_fused) {}

  void add(const Tensor& branch, const Tensor& scale = {}) {
    if (is_fused_) {
      branch_ = branch, scale_ = scale;
    } else {
      sum_ = sum_ + (scale.defined() ? scale * branch : branch);
    }
  }
  Tensor normalised(const nn::LayerNorm& norm, nn::NormInputs inputs = {}) {
    if (!branch_.defined()) return norm.with_inputs(sum_, inputs);
    inputs.branch_scale = scale_;
    const AddNormResult result = norm.with_inputs(std::exchange(branch_, {}), sum_, inputs);
    sum_ = result.sum;
    return result.out;
  }

 private:
  Tensor sum_, branch_, scale_;
  bool is_fused_;
};

/// A fused norm writes its result in the dtype of the next product.
inline nn::LayerNormConfig base_norm(bool is_fused, bool affine) {
  return {.affine = affine, .out_dtype = is_fused ? std::optional(DType::bf16) : std::nullopt};
}

/// GPT-2 has these layers too.
struct BaseBlock : nn::Module {
  explicit BaseBlock(const nn::LayerNormConfig& norm) : n1(kBaseWidth, norm), n2(kBaseWidth, norm) {}
  void visit(nn::Visitor& visitor) override {
    visitor.module("n1", n1), visitor.module("n2", n2), visitor.module("qkv", qkv);
    visitor.module("out", out), visitor.module("up", up), visitor.module("down", down);
  }
  Tensor attend(const Tensor& x, bool causal = false) const {
    std::vector<Tensor> parts = ops::split(qkv(x), kBaseWidth, 2);
    for (Tensor& part : parts) part = nn::split_heads(part, kBaseWidth / 64);
    return out(nn::join_heads(scaled_dot_product_attention(parts[0], parts[1], parts[2], {.causal = causal})));
  }

  nn::LayerNorm n1, n2;
  nn::Linear qkv{kBaseWidth, 3 * kBaseWidth}, out{kBaseWidth, kBaseWidth};
  nn::Linear up{kBaseWidth, 4 * kBaseWidth}, down{4 * kBaseWidth, kBaseWidth};
};

inline Tensor as_tokens(const Tensor& patches) {
  return patches.reshape({patches.size(0), kBaseWidth, -1}).transpose(1, 2);
}

struct Vit : nn::Module {
  explicit Vit(bool is_fused)
      : is_fused(is_fused),
        blocks(kBaseDepth, base_norm(is_fused, true)),
        norm(kBaseWidth, base_norm(is_fused, true)) {}
  void visit(nn::Visitor& visitor) override {
    visitor.module("patches", patches), visitor.parameter("first", first), visitor.parameter("places", places);
    visitor.module("blocks", blocks), visitor.module("norm", norm), visitor.module("head", head);
  }
  Tensor operator()(const Tensor& images) const {
    ResidualStream x(cat({first.expand({images.size(0), -1, -1}), as_tokens(patches(images))}, 1) + places, is_fused);
    for (const BaseBlock& block : blocks) {
      x.add(block.attend(x.normalised(block.n1)));
      x.add(block.down(gelu(block.up(x.normalised(block.n2)))));
    }
    return head(ops::select(x.normalised(norm), 1, 0));
  }

  bool is_fused;
  nn::Conv2d patches{3, kBaseWidth, 16, {.stride = 16}};
  Tensor first = normal_parameter({1, 1, kBaseWidth}, 0.02), places = normal_parameter({1, 197, kBaseWidth}, 0.02);
  nn::ModuleList<BaseBlock> blocks;
  nn::LayerNorm norm;
  nn::Linear head{kBaseWidth, kClasses};
};

/// For latents of 4×32×32.
struct Dit : nn::Module {
  explicit Dit(bool is_fused)
      : is_fused(is_fused),
        blocks(kBaseDepth, base_norm(is_fused, false)),
        norm(kBaseWidth, base_norm(is_fused, false)) {}
  void visit(nn::Visitor& visitor) override {
    visitor.module("patches", patches), visitor.buffer("places", places), visitor.buffer("frequencies", frequencies);
    visitor.module("time", time), visitor.module("classes", classes), visitor.module("blocks", blocks);
    visitor.module("factors", factors), visitor.module("last_factors", last_factors), visitor.module("head", head);
  }
  Tensor operator()(const Tensor& latents, const Tensor& times, const Tensor& labels) const {
    const Tensor angles = ops::unsqueeze(times, 1) * frequencies;
    const Tensor condition = time(cat({cos(angles), sin(angles)}, 1)) + classes(labels);
    const auto from_condition = [&](const nn::Linear& layer) {
      return ops::split(ops::unsqueeze(layer(silu(condition)), 1), kBaseWidth, 2);
    };
    ResidualStream x(as_tokens(patches(latents)).contiguous() + places, is_fused);
    for (std::size_t i = 0; i < kBaseDepth; ++i) {
      const BaseBlock& block = blocks[i];
      const std::vector<Tensor> m = from_condition(factors[i]);
      x.add(block.attend(x.normalised(block.n1, {.scale = m[1], .shift = m[0]})), m[2]);
      const Tensor y = x.normalised(block.n2, {.scale = m[4], .shift = m[3]});
      x.add(block.down(is_fused ? linear_gelu(y, block.up.weight, block.up.bias) : gelu_tanh(block.up(y))), m[5]);
    }
    const std::vector<Tensor> m = from_condition(last_factors);
    const Tensor pixels = head(x.normalised(norm, {.scale = m[1], .shift = m[0]})).reshape({-1, 16, 16, 2, 2, 4});
    return pixels.permute({0, 5, 1, 3, 2, 4}).reshape(latents.shape());
  }

  bool is_fused;
  nn::Conv2d patches{4, kBaseWidth, 2, {.stride = 2}};
  Tensor places = 0.02 * randn({1, 256, kBaseWidth}), frequencies = exp(arange(128) * (-std::log(1e4) / 128));
  nn::Sequential time{nn::Linear(256, kBaseWidth), nn::SiLU(), nn::Linear(kBaseWidth, kBaseWidth)};
  nn::Embedding classes{kClasses, kBaseWidth};
  nn::ModuleList<BaseBlock> blocks;
  nn::ModuleList<nn::Linear> factors{kBaseDepth, kBaseWidth, 6 * kBaseWidth};
  nn::LayerNorm norm;
  nn::Linear last_factors{kBaseWidth, 2 * kBaseWidth}, head{kBaseWidth, 16};
};

inline void add_normalised_conv(nn::Sequential& layers, int64_t in, int64_t out, int64_t kernel, int64_t stride = 1,
                                Activation activation = Activation::relu) {
  layers.add(nn::Conv2d(in, out, kernel, {.stride = stride, .padding = kernel / 2, .bias = false}));
  layers.add(nn::BatchNorm(out, {.activation = activation}));
}

struct Bottleneck : nn::Module {
  Bottleneck(int64_t in, int64_t width, int64_t stride, bool is_fused)
      : is_fused(is_fused), norm(4 * width, {.activation = is_fused ? Activation::relu : Activation::none}) {
    add_normalised_conv(branch, in, width, 1);
    add_normalised_conv(branch, width, width, 3, stride);
    branch.add(nn::Conv2d(width, 4 * width, 1, {.bias = false}));
    if (in != 4 * width) add_normalised_conv(shortcut, in, 4 * width, 1, stride, Activation::none);
  }
  void visit(nn::Visitor& visitor) override {
    visitor.module("branch", branch), visitor.module("norm", norm), visitor.module("shortcut", shortcut);
  }
  Tensor operator()(const Tensor& x) const {
    return is_fused ? norm.with_inputs(branch(x), {.residual = shortcut(x)}) : relu(norm(branch(x)) + shortcut(x));
  }

  bool is_fused;
  nn::Sequential branch, shortcut;
  nn::BatchNorm norm;
};

struct ResNet50 : nn::Module {
  explicit ResNet50(bool is_fused) {
    add_normalised_conv(layers, 3, 64, 7, 2);
    layers.add(nn::MaxPool2d(3, {.stride = 2, .padding = 1}));
    int64_t in = 64;
    for (const auto& [width, depth] : {std::pair<int64_t, int>(64, 3), {128, 4}, {256, 6}, {512, 3}}) {
      for (int i = 0; i < depth; ++i) {
        layers.add(Bottleneck(std::exchange(in, 4 * width), width, i == 0 && width > 64 ? 2 : 1, is_fused));
      }
    }
  }
  void visit(nn::Visitor& visitor) override { visitor.module("layers", layers), visitor.module("head", head); }
  Tensor operator()(const Tensor& images) const { return head(mean(layers(images), {2, 3})); }

  nn::Sequential layers;
  nn::Linear head{2048, kClasses};
};

}  // namespace bench
