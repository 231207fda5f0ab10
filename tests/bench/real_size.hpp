#pragma once

#include <filesystem>
#include <norma/device.hpp>
#include <optional>
#include <string_view>

namespace bench {

struct StepChoices {
  bool fused = false;    // the model uses the fused calls and layouts
  bool chunked = false;  // GPT-2 uses the calls that save memory
  std::optional<std::int64_t> batch;
};

/// Times a bf16 training step of "gpt2", "vit", "dit", "resnet50", "unet" or "wide-mlp".
void time_real_size_step(std::string_view model, const StepChoices& choices, norma::Device device);

/// Trains GPT-2 from the weights and on the batches that real_size.py has saved, and compares the losses with its own.
void follow_losses(const std::filesystem::path& file, bool fused, norma::Device device);

}  // namespace bench
