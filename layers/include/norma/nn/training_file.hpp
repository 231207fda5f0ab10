// A model and its optimizer in one file, from which training resumes.
#pragma once

#include <norma/files.hpp>
#include <norma/nn/module.hpp>
#include <norma/optim.hpp>

namespace norma::nn {

/// Writes a safetensors file with both state dicts, under the prefixes "model." and "optimizer.", and the random states
/// of the CPU and of the model's device. Keep your own progress, such as the number of the step, in `metadata`.
NORMA_API void save_training(const std::filesystem::path& path, Module& model, const optim::Optimizer& optimizer,
                             const Metadata& metadata = {});

/// Restores what `save_training` has written, and returns its metadata. If the file does not fit the model or the
/// optimizer, it throws Error and changes nothing.
NORMA_API Metadata load_training(const std::filesystem::path& path, Module& model, optim::Optimizer& optimizer);

}  // namespace norma::nn
