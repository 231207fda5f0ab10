// examples/llama.cpp with a tiny random model. tests/files/write_llama.py has recorded what Transformers makes of it.
#include "tests/examples/workspace.hpp"

using namespace trainers;

namespace {

const fs::path kLlama = NORMA_SOURCE_DIR "/tests/files/llama";

std::string llama_on(Device device, std::string_view command, const fs::path& model = kLlama) {
  return fmt::format("env {} norma-llama-example {} '{}' '{}' ",
                     device.is_cuda() ? "" : "CUDA_VISIBLE_DEVICES=", command, model.string(),
                     (kLlama / "expected.safetensors").string());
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

CPU_TEST("llama: generates with its cache what Transformers generates, and names what is wrong with its input") {
  const Workspace folder;
  const auto next = load_safetensors(kLlama / "expected.safetensors").at("next").to_vector<int>();
  const Device cpu = Device::cpu();
  CHECK_SAYS(folder.run(llama_on(cpu, "generate") + "12"), fmt::format("{} \n", fmt::join(next, " ")));
  CHECK_REFUSES(folder.run(llama_on(cpu, "generate") + "many"), "got many, but needs a count");
  CHECK_REFUSES(folder.run(llama_on(cpu, "generate", "absent") + "1"), "cannot read absent/config.json");
  CHECK_REFUSES(folder.run("norma-llama-example"), "usage");
}
