// A Llama, as Hugging Face publishes it: it loads the checkpoint, generates with a cache, and fine-tunes.
// docs/apps/llama.md shows how to run it.
#include <chrono>
#include <fstream>
#include <iostream>
#include <nlohmann/json.hpp>
#include <norma/norma.hpp>
#include <numbers>

using namespace norma;
using Path = std::filesystem::path;
using Json = nlohmann::json;

/// The settings of a JSON object, of which a null one counts as absent. Each has to be taken, so that none that matters
/// is passed over in silence.
class Settings {
 public:
  Settings(Json object, std::string source) : left_(std::move(object)), source_(std::move(source)) {
    if (!left_.is_object()) throw Error(source_ + " needs to be a JSON object");
  }
  explicit Settings(const Path& file) : Settings(parse(file), file.string()) {}

  template <class T>
  T take(const std::string& key, std::optional<T> usual = {}) {
    const Json value = std::exchange(left_[key], nullptr);
    if (value.is_null() && !usual) throw Error(source_ + " needs the setting " + key);
    try {
      return value.is_null() ? *usual : value.get<T>();
    } catch (const Json::type_error& error) {
      throw Error(source_ + ": " + key + " has the wrong type: " + error.what());
    }
  }
  /// For a setting that has only one value here.
  void require(const std::string& key, const Json& only) {
    const Json value = take<Json>(key, only);
    if (value != only) throw Error(source_ + ": " + key + " is " + value.dump() + ", but needs to be " + only.dump());
  }
  std::vector<int64_t> take_tokens(const std::string& key) {
    if (left_[key].is_number()) return {take<int64_t>(key)};
    return take<std::vector<int64_t>>(key, std::vector<int64_t>());
  }
  void finish(std::initializer_list<const char*> without_effect = {}) {
    for (const char* key : without_effect) left_.erase(key);
    for (const auto& [key, value] : left_.items()) {
      if (!value.is_null()) throw Error(source_ + " has the setting " + Json(key).dump() + ", which is unknown here");
    }
  }

 private:
  static Json parse(const Path& file) try {
    std::ifstream text(file);
    if (!text) throw Error("cannot read " + file.string() + ", which the model's folder needs");
    return Json::parse(text);
  } catch (const Json::parse_error& error) {
    throw Error(file.string() + ": " + error.what());
  }

  Json left_;
  std::string source_;
};

/// How far each pair of a head turns from one position to the next.
struct Rope {
  explicit Rope(Settings& model) {
    const Json parameters = model.take<Json>("rope_parameters", Json::object());
    const Json scaling = model.take<Json>("rope_scaling", Json::object());  // the name before Transformers 5
    Settings rope(scaling.empty() ? parameters : scaling, scaling.empty() ? "rope_parameters" : "rope_scaling");
    theta = rope.take<double>("rope_theta", model.take<double>("rope_theta", 1e4));
    const auto trained_length = model.take<double>("max_position_embeddings", 2048);
    const auto type = rope.take<std::string>("rope_type", rope.take<std::string>("type", "default"));
    if (type == "llama3") {
      low = rope.take<double>("low_freq_factor"), high = rope.take<double>("high_freq_factor");
      length = rope.take<double>("original_max_position_embeddings", trained_length);
    } else if (type != "default" && type != "linear") {
      throw Error("rope_type is " + Json(type).dump() + ", but needs to be default, linear or llama3");
    }
    if (type != "default") factor = rope.take<double>("factor");
    rope.require("partial_rotary_factor", 1);
    rope.finish();
  }
  Tensor turns(int64_t head_width, Device device) const {
    const Tensor plain =
        exp(arange(head_width / 2, {DType::f64, device}) * (-2 * std::log(theta) / double(head_width)));
    const Tensor kept = ops::clamp((plain * (length / (2 * std::numbers::pi)) - low) / (high - low), 0, 1);
    return (plain * (kept + (1 - kept) / factor)).to(DType::f32);
  }
  // A pair with fewer than `low` turns in `length` positions is slowed by `factor`, and one with over `high` is not.
  double theta, factor = 1, low = 0, high = 1, length = 0;
};

struct Config {
  explicit Config(Settings json) : rope(json) {
    json.require("model_type", "llama"), json.require("hidden_act", "silu"), json.require("partial_rotary_factor", 1);
    for (const char* absent : {"attention_bias", "mlp_bias", "rope_interleaved"}) json.require(absent, false);
    tokens = json.take<int64_t>("vocab_size"), layers = json.take<int64_t>("num_hidden_layers");
    width = json.take<int64_t>("hidden_size"), feed_width = json.take<int64_t>("intermediate_size");
    heads = json.take<int64_t>("num_attention_heads"), key_heads = json.take<int64_t>("num_key_value_heads", heads);
    head_width = json.take<int64_t>("head_dim", width / std::max<int64_t>(heads, 1));
    eps = json.take<double>("rms_norm_eps", 1e-6), dropout = json.take<double>("attention_dropout", 0);
    is_tied = json.take<bool>("tie_word_embeddings", false);
    ends = json.take_tokens("eos_token_id");
    json.finish({"_attn_implementation_autoset", "_name_or_path", "architectures", "bos_token_id", "dtype",
                 "initializer_range", "is_llama_config", "max_sequence_length", "pad_token_id", "pretraining_tp",
                 "torch_dtype", "transformers.js_config", "transformers_version", "unsloth_fixed", "unsloth_version",
                 "use_cache"});
  }
  /// A norm then saves only its result, which the next product saves anyway. A gain of zero would lose its input.
  nn::RMSNormConfig norm() const { return {.eps = eps, .memory_efficient = !has_zero_gain}; }

  Rope rope;
  int64_t tokens, layers, width, feed_width, heads, key_heads, head_width;
  double eps, dropout;
  bool is_tied, has_zero_gain = false;
  std::vector<int64_t> ends;  // the tokens that end a text
};

/// The model's own file for generation takes the place of its config.
std::vector<int64_t> end_tokens(const Path& folder, const Config& config) {
  if (!exists(folder / "generation_config.json")) return config.ends;
  Settings json(folder / "generation_config.json");
  std::vector<int64_t> ends = json.take_tokens("eos_token_id");
  json.require("repetition_penalty", 1), json.require("num_beams", 1);
  // This program takes the likeliest token, as many times as it is asked to.
  json.finish({"_from_model_config", "bos_token_id", "do_sample", "max_length", "max_new_tokens", "min_p",
               "output_attentions", "output_hidden_states", "pad_token_id", "temperature", "top_k", "top_p",
               "transformers_version", "use_cache"});
  return ends;
}

/// The keys and values of earlier tokens. Its size is fixed and its tensors say where the new tokens go, so that one
/// Graph serves every step of generation.
struct Cache {
  std::vector<Tensor> layers;  // each [1, 2·key heads, slots, head width]
  Tensor is_new, source;       // for each slot: whether a new token goes there, and which
  Tensor hidden;               // [new tokens, slots]
};

struct Block : nn::Module {
  explicit Block(const Config& c)
      : attention_norm(c.width, c.norm()),
        feed_norm(c.width, c.norm()),
        qkv(c.width, (c.heads + 2 * c.key_heads) * c.head_width, {.bias = false}),
        out(c.heads * c.head_width, c.width, {.bias = false}),
        gate_up(c.width, 2 * c.feed_width, {.bias = false}),
        down(c.feed_width, c.width, {.bias = false}) {}
  void visit(nn::Visitor& visitor) override {
    visitor.module("input_layernorm", attention_norm), visitor.module("post_attention_layernorm", feed_norm);
    visitor.module("self_attn.qkv_proj", qkv), visitor.module("self_attn.o_proj", out);
    visitor.module("mlp.gate_up_proj", gate_up), visitor.module("mlp.down_proj", down);
  }
  nn::RMSNorm attention_norm, feed_norm;
  nn::Linear qkv, out, gate_up, down;
};

struct Llama : nn::Module {
  explicit Llama(const Config& c)
      : c(c),
        embedding(c.tokens, c.width),
        blocks(c.layers, c),
        norm(c.width, c.norm()),
        head(c.width, c.tokens, {.bias = false}) {
    if (c.is_tied) head.weight = embedding.weight;
    // The heads of v turn by zero. So attention reads q, k and v from one tensor, and nothing keeps the unturned one.
    const Device device = embedding.weight.device();
    const Tensor heads = arange(c.heads + 2 * c.key_heads, {DType::i64, device}).reshape({-1, 1, 1});
    turns = where(heads < double(c.heads + c.key_heads), c.rope.turns(c.head_width, device), 0);
  }
  void visit(nn::Visitor& visitor) override {
    visitor.module("model.embed_tokens", embedding), visitor.module("model.layers", blocks);
    visitor.module("model.norm", norm), visitor.module("lm_head", head);
  }

  /// The logits of the tokens that follow `ids` [batch, length], which stand at `places` [length].
  Tensor operator()(const Tensor& ids, const Tensor& places, Cache* cache = nullptr) const {
    return head(features(ids, places, cache));
  }
  /// What the head makes those logits from.
  Tensor features(const Tensor& ids, const Tensor& places, Cache* cache = nullptr) const {
    const Tensor angles = ops::unsqueeze(places, 1) * turns, cosines = cos(angles), sines = sin(angles);

    Tensor branch = embedding(ids), stream = ops::zeros_like(branch);
    const auto join = [&](const nn::RMSNorm& layer) {
      const AddNormResult result = layer(branch, stream);
      stream = result.sum;
      return result.out;
    };
    for (std::size_t i = 0; i < blocks.size(); ++i) {
      const Block& block = blocks[i];
      const Tensor heads = nn::split_heads(block.qkv(join(block.attention_norm)), turns.size(0));
      const Tensor turned = ops::rotary(heads, cosines, sines), kv = turned.slice(1, c.heads, turned.size(1));
      std::vector<Tensor> qkv = ops::split(turned, {c.heads, c.key_heads, c.key_heads}, 1);
      if (cache != nullptr) {
        Tensor& kept = cache->layers[i];
        kept.copy_from(where(cache->is_new, index_select(kv, 2, cache->source), kept));
        qkv = {qkv[0], kept.slice(1, 0, c.key_heads), kept.slice(1, c.key_heads, kept.size(1))};
      }
      const AttentionOptions options = {.causal = cache == nullptr,
                                        .dropout = training() ? c.dropout : 0,
                                        .hidden = cache ? cache->hidden : Tensor()};
      branch = block.out(nn::join_heads(scaled_dot_product_attention(qkv[0], qkv[1], qkv[2], options)));
      branch = block.down(ops::swiglu(block.gate_up(join(block.feed_norm))));
    }
    return join(norm);
  }

  Config c;
  nn::Embedding embedding;
  nn::ModuleList<Block> blocks;
  nn::RMSNorm norm;
  nn::Linear head;
  Tensor turns;  // no buffer, since it has to stay f32 in a 16-bit model
};

/// The model's tensors under the published names. Those keep apart the projections that one product does here, so each
/// is a view of some rows.
StateDict published_views(Llama& model) {
  StateDict views = model.state_dict();
  const Config& c = model.c;
  for (int64_t layer = 0; layer < c.layers; ++layer) {
    const auto name = [&](const char* part) {
      return "model.layers." + std::to_string(layer) + "." + part + "_proj.weight";
    };
    const auto unpack = [&](const char* packed, const std::vector<const char*>& parts,
                            const std::vector<int64_t>& rows) {
      const std::vector<Tensor> pieces = ops::split(views.extract(name(packed)).mapped(), rows);
      for (std::size_t i = 0; i < parts.size(); ++i) views[name(parts[i])] = pieces[i];
    };
    const int64_t keys = c.key_heads * c.head_width;
    unpack("self_attn.qkv", {"self_attn.q", "self_attn.k", "self_attn.v"}, {c.heads * c.head_width, keys, keys});
    unpack("mlp.gate_up", {"mlp.gate", "mlp.up"}, {c.feed_width, c.feed_width});
  }
  if (c.is_tied) views.erase("lm_head.weight");
  return views;
}

Llama load(const Path& folder, const TensorOptions& options) {
  Config config(Settings(folder / "config.json"));
  StateDict file = load_safetensors(folder / "model.safetensors");
  std::erase_if(file, [](const auto& entry) { return entry.first.ends_with("rotary_emb.inv_freq"); });
  if (config.is_tied && file.contains("lm_head.weight")) {
    // As in Transformers, either name will do, and different values under the two undo the tie.
    const Tensor head = file["lm_head.weight"];
    const Tensor table = file.try_emplace("model.embed_tokens.weight", head).first->second;
    config.is_tied = head.shape() == table.shape() && sum(ne(head, table)).item<int64_t>() == 0;
    if (config.is_tied) file.erase("lm_head.weight");
  }
  for (const auto& [name, gains] : file)
    config.has_zero_gain |= name.ends_with("norm.weight") && sum(eq(gains.to(options.dtype), 0)).item<int64_t>() > 0;
  Llama model = build_module({options.dtype, options.device, /*initialize=*/false}, [&] { return Llama(config); });
  for (auto [name, view] : published_views(model)) {
    const auto entry = file.extract(name);
    if (!entry || entry.mapped().shape() != view.shape())
      throw Error("the checkpoint lacks " + name + " in the shape that config.json gives");
    view.copy_from(entry.mapped());
  }
  if (!file.empty()) throw Error("the checkpoint has " + file.begin()->first + ", but this model has no place for it");
  return model;
}

double seconds_since(std::chrono::steady_clock::time_point start) {
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

/// Prints the likeliest next token, up to `count` times.
void generate(const Llama& model, const Tensor& prompt, int64_t count, const std::vector<int64_t>& ends) {
  const TensorOptions indices = prompt.options();
  const Tensor slots = arange((prompt.numel() + count + 63) / 64 * 64, indices);
  Cache cache;
  for (std::size_t i = 0; i < model.blocks.size(); ++i) {
    cache.layers.push_back(
        zeros({1, 2 * model.c.key_heads, slots.numel(), model.c.head_width}, model.head.weight.options()));
  }
  Tensor next = zeros(1, indices), place = zeros(1, indices);
  const auto feed = [&](const Tensor& ids) {
    const Tensor places = place + arange(ids.numel(), indices), from_place = slots - place;
    cache.source = ops::clamp(from_place, 0, ids.numel() - 1);
    cache.is_new = ops::unsqueeze(eq(cache.source, from_place), 1);
    cache.hidden = slots > ops::unsqueeze(places, 1);
    next.copy_from(argmax(ops::select(model(ops::unsqueeze(ids, 0), places, &cache), 1, -1), 1));
    place.copy_from(place + double(ids.numel()));
    cache.source = cache.is_new = cache.hidden = {};
  };
  Graph step([&] { feed(next); });
  feed(prompt);
  constexpr int64_t kWarmUp = 3;  // tokens, during which the Graph is captured
  auto start = std::chrono::steady_clock::now();
  int64_t made = 1;
  for (;; ++made, step()) {
    const auto token = next.item<int64_t>();
    std::cout << token << ' ' << std::flush;
    if (made == kWarmUp) start = std::chrono::steady_clock::now();
    if (made >= count || std::ranges::count(ends, token) > 0) break;
  }
  std::cout << '\n';
  if (made > kWarmUp) std::cerr << double(made - kWarmUp) / seconds_since(start) << " tokens a second\n";
}

/// Trains on random stretches of `ids`. A GPU takes 8 of 1024 tokens in each step, and a CPU 2 of 128.
void fine_tune(Llama& model, const Tensor& ids, int64_t steps) {
  const Device device = ids.device();
  const int64_t batch = device.is_cuda() ? 8 : 2,
                length = std::min<int64_t>(device.is_cuda() ? 1024 : 128, ids.numel() - 1);
  optim::AdamW optimizer(model, {.lr = 5e-5});
  Tensor last_loss = zeros({}, {.device = device});
  Graph step([&] {
    const Tensor places = arange(length + 1, ids.options());
    const Tensor text = index_select(ids, 0, ops::randint(ids.numel() - length, {batch, 1}, device) + places);
    optimizer.zero_grad();
    Tape tape;
    const Tensor features = model.features(text.slice(1, 0, length), places.slice(0, 0, length));
    const Tensor loss = linear_cross_entropy(features, model.head.weight, text.slice(1, 1, length + 1));
    tape.backward(loss);
    optim::clip_grad_norm(model.parameters(), 1);
    optimizer.step();
    last_loss.copy_from(loss);
  });
  for (int64_t i = 1; i <= steps; ++i) {
    const auto start = std::chrono::steady_clock::now();
    step();
    const auto loss = last_loss.item<double>();
    std::cout << "step " << i << ": loss " << loss << ", " << 1000 * seconds_since(start) << " ms" << std::endl;
  }
  std::cerr << "peak memory " << double(memory_stats(device).peak) / 1e9 << " GB\n";
}

int main(int argc, char** argv) try {
  const std::vector<std::string> args(argv + 1, argv + argc);
  const std::string command = args.empty() ? "" : args[0];
  if (args.size() != (command == "train" ? 5 : 4) ||
      (command != "logits" && command != "generate" && command != "train")) {
    throw Error("usage: logits MODEL IDS FILE | generate MODEL IDS COUNT | train MODEL IDS STEPS FILE");
  }
  const Device device = Device::best();
  const StateDict file = load_safetensors(args[2], device);
  if (!file.contains("ids") || file.at("ids").rank() != 1 || is_floating(file.at("ids").dtype()) ||
      file.at("ids").numel() < (command == "train" ? 2 : 1)) {
    throw Error(args[2] + " needs a tensor `ids` of one axis, with a token to start from and one more to train on");
  }
  const Tensor ids = file.at("ids").to(DType::i64);
  int64_t count = 0;
  if (command != "logits" && (!(std::istringstream(args[3]) >> count) || count < 1)) {
    throw Error("got " + args[3] + ", but needs a count of 1 or more");
  }
  Llama model = load(args[1], {device.is_cuda() && command != "logits" ? DType::bf16 : DType::f32, device});
  model.train(command == "train");
  if (command == "logits")
    save_safetensors(args[3], {{"logits", model(ops::unsqueeze(ids, 0), arange(ids.numel(), ids.options()))}});
  if (command == "generate") generate(model, ids, count, end_tokens(args[1], model.c));
  if (command == "train")
    fine_tune(model, ids, count), save_safetensors(args[4], published_views(model), {{"format", "pt"}});
} catch (const std::exception& error) {
  std::cerr << "llama: " << error.what() << '\n';
  return 1;
}
