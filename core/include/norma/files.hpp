// Tensors in safetensors files. docs/guide/formats.md has the format and its limits.
#pragma once

#include <filesystem>
#include <map>
#include <norma/export.hpp>
#include <norma/tensor.hpp>
#include <string>
#include <string_view>

namespace norma {

using Metadata = std::map<std::string, std::string>;

/// The same tensors and metadata give the same bytes. The file is replaced as write_file replaces it.
NORMA_API void save_safetensors(const std::filesystem::path& path, const StateDict& tensors,
                                const Metadata& metadata = {});
[[nodiscard]] NORMA_API StateDict load_safetensors(const std::filesystem::path& path, Device device = {});
[[nodiscard]] NORMA_API Metadata load_metadata(const std::filesystem::path& path);

/// Writes beside the target and renames, so that the target is always a whole file: the old one or the new one.
NORMA_API void write_file(const std::filesystem::path& path, std::string_view bytes);

}  // namespace norma
