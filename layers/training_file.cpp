// A model, its optimizer and the random state in one file.
#include <norma/create.hpp>
#include <norma/nn/training_file.hpp>

#include "core/base/fail.hpp"
#include "layers/loading.hpp"

namespace norma::nn {
namespace {

/// Where the model's dropout draws its numbers.
Device device_of(const StateDict& model) {
  for (const auto& [name, tensor] : model) {
    if (tensor.device().is_cuda()) return tensor.device();
  }
  return Device::cpu();
}

}  // namespace

void save_training(const std::filesystem::path& path, Module& model, const optim::Optimizer& optimizer,
                   const Metadata& metadata) {
  const StateDict weights = model.state_dict();
  StateDict file = {{"random.cpu", rng_state(Device::cpu())}, {"random.device", rng_state(device_of(weights))}};
  for (const auto& [name, tensor] : weights) file["model." + name] = tensor;
  for (const auto& [name, tensor] : optimizer.state_dict()) file["optimizer." + name] = tensor;
  save_safetensors(path, file, metadata);
}

Metadata load_training(const std::filesystem::path& path, Module& model, optim::Optimizer& optimizer) {
  std::map<std::string, StateDict> parts;
  for (const auto& [key, tensor] : load_safetensors(path)) {
    const std::size_t dot = key.find('.');
    parts[key.substr(0, dot)][key.substr(dot + 1)] = tensor;
  }
  StateDict& random = parts["random"];
  for (const char* name : {"cpu", "device"}) {
    if (random.contains(name) && random[name].dtype() == DType::i64 && random[name].shape() == Shape(2)) continue;
    fail("load_training: {:?} has no random state \"random.{}\", but needs to be a file of save_training",
         path.string(), name);
  }
  Metadata metadata = load_metadata(path);
  detail::load_module("load_training", model, parts["model"], {},
                      [&] { optimizer.load_state_dict(parts["optimizer"]); });
  set_rng_state(device_of(model.state_dict()), random["device"]);
  set_rng_state(Device::cpu(), random["cpu"]);
  return metadata;
}

}  // namespace norma::nn
