// Models of the size that people train, written as a user would write them. real_size.py has their twins.
#include "tests/bench/real_size.hpp"

#include <algorithm>
#include <chrono>
#include <norma/format.hpp>
#include <norma/norma.hpp>

#include "tests/bench/vision_models.hpp"

namespace bench {
namespace {

using namespace norma;

struct Gpt2 : nn::Module {
  static constexpr int64_t kWidth = kBaseWidth, kContext = 1024, kTokens = 50257, kPaddedTokens = 50304;

  explicit Gpt2(bool is_fused)
      : is_fused(is_fused),
        tokens(kPaddedTokens, kWidth),
        places(kContext, kWidth),
        norm(kWidth, norm_config()),
        blocks(kBaseDepth, norm_config()) {
    for (nn::Embedding* table : {&tokens, &places}) table->weight.copy_from(table->weight.detach() * 0.02);
  }
  void visit(nn::Visitor& visitor) override {
    visitor.module("tokens", tokens), visitor.module("places", places);
    visitor.module("norm", norm), visitor.module("blocks", blocks);
  }
  Tensor plain(const Tensor& ids) const {
    Tensor x = tokens(ids) + places.weight;
    for (const BaseBlock& block : blocks) {
      x = x + block.attend(block.n1(x), /*causal=*/true);
      x = x + block.down(gelu_tanh(block.up(block.n2(x))));
    }
    return norm(x);
  }
  /// Each norm adds the branch before it to the stream.
  Tensor fused(const Tensor& ids, bool saves_memory) const {
    Tensor branch = tokens(ids);
    Tensor stream = places.weight.expand(branch.shape());
    const auto join = [&](const nn::LayerNorm& layer) {
      const auto [out, sum] = layer(branch, stream);
      stream = sum;
      return out;
    };
    for (const BaseBlock& block : blocks) {
      branch = block.attend(join(block.n1), /*causal=*/true);
      const nn::Linear &up = block.up, &down = block.down;
      branch = saves_memory ? gelu_mlp(join(block.n2), up.weight, up.bias, down.weight, down.bias)
                            : down(linear_gelu(join(block.n2), up.weight, up.bias));
    }
    return join(norm);
  }
  Tensor loss(const Tensor& text, bool in_chunks = false) const {
    const Tensor ids = text.slice(1, 0, kContext), next = text.slice(1, 1, kContext + 1);
    const Tensor x = is_fused ? fused(ids, in_chunks) : plain(ids);
    return in_chunks ? linear_cross_entropy(x, tokens.weight, next) : cross_entropy(linear(x, tokens.weight), next);
  }

  /// A fused norm writes its result in the dtype of the next product, and saves only that.
  nn::LayerNormConfig norm_config() const {
    return is_fused ? nn::LayerNormConfig{.memory_efficient = true, .out_dtype = DType::bf16} : nn::LayerNormConfig{};
  }

  bool is_fused;
  nn::Embedding tokens, places;
  nn::LayerNorm norm;
  nn::ModuleList<BaseBlock> blocks;
};

/// Four residual blocks of a diffusion U-Net's first level.
struct Unet : nn::Module {
  void visit(nn::Visitor& visitor) override { visitor.module("norms", norms), visitor.module("convs", convs); }
  Tensor operator()(Tensor x) const {
    for (std::size_t i = 0; i < 8; i += 2) x = x + convs[i + 1](norms[i + 1](convs[i](norms[i](x))));
    return x;
  }
  nn::ModuleList<nn::GroupNorm> norms{8, 32, 320, nn::GroupNormConfig{.activation = Activation::silu}};
  nn::ModuleList<nn::Conv2d> convs{8, 320, 320, 3, nn::Conv2dConfig{.padding = 1}};
};

nn::Sequential wide_mlp() {
  nn::Sequential mlp;
  for (int i = 0; i < 6; ++i) mlp.add(nn::Linear(4096, 4096)), mlp.add(nn::LayerNorm(4096)), mlp.add(nn::GELU());
  mlp.add(nn::Linear(4096, 1000));
  return mlp;
}

Tensor train_step(nn::Module& model, optim::Optimizer& optimizer, const std::function<Tensor()>& loss_of) {
  optimizer.zero_grad();
  Tape tape;
  const Autocast autocast(DType::bf16);
  Tensor loss = loss_of();
  tape.backward(loss);
  optim::clip_grad_norm(model.parameters(), 1);
  optimizer.step();
  return loss;
}

/// The median of eight laps of two calls.
double lap_milliseconds(Device device, const std::function<void()>& call) {
  std::array<double, 8> laps = {};
  for (double& lap : laps) {
    synchronize(device);
    const auto start = std::chrono::steady_clock::now();
    call(), call();
    synchronize(device);
    lap = std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now() - start).count() / 2;
  }
  std::sort(laps.begin(), laps.end());
  return laps[3];
}

void time_model(std::string_view label, Device device, nn::Module& model, const std::function<Tensor()>& loss_of) {
  model.to(device);
  optim::AdamW optimizer(model, {.lr = 1e-4});
  const auto step = [&] { train_step(model, optimizer, loss_of); };
  reset_peak_memory(device);
  const double direct = lap_milliseconds(device, step), peak = double(memory_stats(device).peak) / 1e9;
  Graph graph(step);
  const double replayed = lap_milliseconds(device, std::ref(graph));
  fmt::print("{}: {:.2f} ms, as a CUDA graph {:.2f} ms, peak memory {:.2f} GB\n", label, direct, replayed, peak);
}

}  // namespace

void time_real_size_step(std::string_view name, const StepChoices& choices, Device device) {
  const bool fused = choices.fused;
  const std::string label = fmt::format("{} {}{}", name, fused ? "fused" : "plain", choices.chunked ? " chunked" : "");
  const auto batch = [&](int64_t usual) { return choices.batch.value_or(usual); };
  const auto draw = [&](const Shape& shape, DType dtype = DType::f32) { return randn(shape, {dtype, device}); };
  const auto classify = [&](auto model, const Tensor& x) {
    const Tensor labels = ops::randint(kClasses, x.size(0), device);
    time_model(label, device, model, [&] { return cross_entropy(model(x), labels); });
  };
  if (name == "gpt2") {
    Gpt2 model(fused);
    const Tensor text = ops::randint(Gpt2::kTokens, {batch(16), Gpt2::kContext + 1}, device);
    time_model(label, device, model, [&] { return model.loss(text, choices.chunked); });
  } else if (name == "unet") {
    Unet model;
    const auto images = [&] {
      const Tensor drawn = draw({batch(32), 320, 64, 64}, DType::bf16);
      return fused ? drawn.channels_last() : drawn;
    };
    const Tensor x = images(), target = images();
    time_model(label, device, model, [&] { return mse_loss(model(x), target); });
  } else if (name == "dit") {
    Dit model(fused);
    const Tensor x = draw({batch(64), 4, 32, 32}), noise = draw(x.shape());
    const Tensor times = 1000 * rand(x.size(0), x.options()), labels = ops::randint(kClasses, x.size(0), device);
    time_model(label, device, model, [&] { return mse_loss(model(x, times, labels), noise); });
  } else if (name == "vit") {
    classify(Vit(fused), draw({batch(128), 3, 224, 224}));
  } else if (name == "resnet50") {
    classify(ResNet50(fused), draw({batch(128), 3, 224, 224}).channels_last());
  } else {
    classify(wide_mlp(), draw({batch(8192), 4096}));
  }
}

void follow_losses(const std::filesystem::path& file, bool fused, Device device) {
  StateDict saved = load_safetensors(file, device);
  const Tensor batches = saved.extract("batches").mapped();
  const std::vector<double> expected = saved.extract("losses").mapped().to_vector<double>();
  Gpt2 model = ops::build_module({.device = device, .initialize = false}, [&] { return Gpt2(fused); });
  model.load_state_dict(saved);
  optim::AdamW optimizer(model, {.lr = 1e-4});
  double worst = 0;
  for (int64_t step = 0; step < batches.size(0); ++step) {
    const auto loss_of = [&] { return model.loss(ops::select(batches, 0, step)); };
    const auto loss = train_step(model, optimizer, loss_of).item<double>();
    const double difference = std::abs(loss / expected.at(step) - 1);
    if (!(difference <= worst)) worst = difference;
    if (step % 7 == 0) fmt::print("step {}: loss {:.4f}, and {:.4f} in PyTorch\n", step + 1, loss, expected[step]);
  }
  fmt::print("the largest difference in {} steps is {:.3f}%\n", batches.size(0), 100 * worst);
}

}  // namespace bench
