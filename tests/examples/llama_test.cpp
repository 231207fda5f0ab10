// examples/llama.cpp with a tiny random model. tests/files/write_llama.py has recorded what Transformers makes of it.
#include <nlohmann/json.hpp>

#include "tests/examples/workspace.hpp"

using namespace trainers;

namespace {

const fs::path kLlama = NORMA_SOURCE_DIR "/tests/files/llama";

std::string llama_on(Device device, std::string_view command, const fs::path& model = kLlama) {
  return fmt::format("env {} norma-llama-example {} '{}' '{}' ",
                     device.is_cuda() ? "" : "CUDA_VISIBLE_DEVICES=", command, model.string(),
                     (kLlama / "expected.safetensors").string());
}

/// The tiny model with the changes of one entry of variants.json.
void write_llama_variant(const fs::path& folder, const nlohmann::json& variant) {
  auto config = nlohmann::json::parse(contents(kLlama / "config.json"));
  config.update(variant.value("config", nlohmann::json::object()));
  write(folder / "config.json", config.dump());
  if (variant.contains("generation")) write(folder / "generation_config.json", variant["generation"].dump());
  StateDict tensors = load_safetensors(kLlama / "model.safetensors");
  for (const auto& [name, factor] : variant.value("tensors", std::map<std::string, double>())) {
    tensors[name] = tensors["model.embed_tokens.weight"] * factor;
  }
  save_safetensors(folder / "model.safetensors", tensors);
}

}  // namespace

DEVICE_TEST("llama: gives the logits of Transformers, and fine-tunes to a checkpoint that it loads again") {
  const Workspace folder;
  const StateDict expected = load_safetensors(kLlama / "expected.safetensors");
  CHECK_SAYS(folder.run(llama_on(device, "logits") + "logits"), "");
  CHECK(distance(load_safetensors(folder / "logits").at("logits"), expected.at("logits")) < 1e-4);

  fs::create_directory(folder / "tuned");
  fs::copy(kLlama / "config.json", folder / "tuned");
  CHECK_SAYS(folder.run(llama_on(device, "train") + "100 tuned/model.safetensors"), "step 100: loss");
  CHECK_SAYS(folder.run(llama_on(device, "logits", "tuned") + "logits"), "");
  const auto loss = [&](const Tensor& logits) {
    return cross_entropy(logits.slice(1, 0, -1), expected.at("ids").slice(0, 1, 9).reshape({1, 8})).item<double>();
  };
  CHECK(loss(load_safetensors(folder / "logits").at("logits")) < 0.8 * loss(expected.at("logits")));
}

DEVICE_TEST("llama: fine-tunes a checkpoint in which a norm has a gain of zero") {
  const Workspace folder;
  const StateDict tensors = load_safetensors(kLlama / "model.safetensors");
  tensors.at("model.norm.weight").slice(0, 3, 4).fill(0);
  save_safetensors(folder / "model.safetensors", tensors);
  fs::copy(kLlama / "config.json", folder / "config.json");
  CHECK_SAYS(folder.run(llama_on(device, "train", ".") + "3 tuned"), "step 3: loss");
  CHECK(load_safetensors(folder / "tuned").at("model.norm.weight").slice(0, 3, 4).item<double>() != 0);
}

CPU_TEST("llama: generates with its cache what Transformers generates, and names what is wrong with its input") {
  const Workspace folder;
  const auto next = load_safetensors(kLlama / "expected.safetensors").at("next").to_vector<int>();
  const Device cpu = Device::cpu();
  CHECK_SAYS(folder.run(llama_on(cpu, "generate") + "12"), fmt::format("{} \n", fmt::join(next, " ")));
  CHECK_REFUSES(folder.run(llama_on(cpu, "generate") + "many"), "got many, but needs a count");
  CHECK_REFUSES(folder.run(llama_on(cpu, "generate", "absent") + "1"), "cannot read absent/config.json");
  CHECK_REFUSES(folder.run("norma-llama-example"), "usage");
}

CPU_TEST("llama: reads each way to write a checkpoint as Transformers does") {
  const auto variants = nlohmann::json::parse(contents(kLlama / "variants.json"));
  for (const auto& variant : variants) {
    INFO(variant.dump());
    const Workspace folder;
    write_llama_variant(folder / "model", variant);
    const auto next = variant["next"].get<std::vector<int>>();
    CHECK_SAYS(folder.run(llama_on(Device::cpu(), "generate", "model") + "12"),
               fmt::format("{} \n", fmt::join(next, " ")));
  }
}

CPU_TEST("llama: names a setting that it does not know or cannot follow") {
  for (const auto& refused : std::map<std::string, std::string>{
           {R"({"config": {"sliding_window": 4}})", R"("sliding_window", which is unknown)"},
           {R"({"config": {"mlp_bias": true}})", "mlp_bias is true, but needs to be false"},
           {R"({"config": {"hidden_size": null}})", "needs the setting hidden_size"},
           {R"({"config": {"hidden_size": "16"}})", "hidden_size has the wrong type"},
           {R"({"config": {"rope_scaling": {"type": "yarn"}}})", R"(rope_type is "yarn")"},
           {R"({"config": {"rope_parameters": {"beta_fast": 1}}})", R"(rope_parameters has the setting "beta_fast")"},
           {R"({"generation": {"repetition_penalty": 1.1}})", "repetition_penalty is 1.1"}}) {
    const Workspace folder;
    write_llama_variant(folder / "model", nlohmann::json::parse(refused.first));
    CHECK_REFUSES(folder.run(llama_on(Device::cpu(), "generate", "model") + "1"), refused.second);
  }
}
