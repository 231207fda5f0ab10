#pragma once

#include <filesystem>
#include <norma/device.hpp>
#include <string_view>

namespace bench {

/// Times a bf16 training step of "gpt2", "unet" or "wide-mlp". With `fused`, the model uses the fused calls and
/// layouts.
void time_real_size_step(std::string_view model, bool fused, norma::Device device);

/// Trains GPT-2 from the weights and on the batches that real_size.py has saved, and compares the losses with its own.
void follow_losses(const std::filesystem::path& file, bool fused, norma::Device device);

}  // namespace bench
