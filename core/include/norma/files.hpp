// Tensors in safetensors files. docs/guide/formats.md has the format and its limits.
#pragma once

#include <filesystem>
#include <map>
#include <norma/tensor.hpp>
#include <string>
#include <string_view>

namespace norma {

using Metadata = std::map<std::string, std::string>;

/// The same tensors and metadata give the same bytes. The file is replaced as write_file replaces it.
void save_safetensors(const std::filesystem::path& path, const StateDict& tensors, const Metadata& metadata = {});
[[nodiscard]] StateDict load_safetensors(const std::filesystem::path& path, Device device = {});
[[nodiscard]] Metadata load_metadata(const std::filesystem::path& path);

/// Writes beside the target and renames, so that the target is always a whole file: the old one or the new one.
void write_file(const std::filesystem::path& path, std::string_view bytes);

}  // namespace norma
