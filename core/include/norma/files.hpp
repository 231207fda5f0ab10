// Tensors in safetensors files.
//
// docs/guide/formats.md describes the format and its limits. Each function throws Error if the file cannot be read or
// written, or is malformed.
#pragma once

#include <filesystem>
#include <map>
#include <norma/export.hpp>
#include <norma/tensor.hpp>
#include <string>
#include <string_view>

namespace norma {

/// The pairs of strings that a safetensors file keeps beside its tensors.
using Metadata = std::map<std::string, std::string>;

/// Writes tensors of any device and layout to a file, which it replaces as `write_file` does. The same tensors and
/// metadata give the same bytes.
NORMA_API void save_safetensors(const std::filesystem::path& path, const StateDict& tensors,
                                const Metadata& metadata = {});

/// Reads all tensors of a file onto `device`, in the dtypes in which they are stored. A dtype that Norma lacks is
/// widened exactly: F8 to bf16, I8, I16 and U16 to i32, and U32 to i64. For a checkpoint in shards, `path` is its
/// index, such as `model.safetensors.index.json`, or that name without `.index.json`.
[[nodiscard]] NORMA_API StateDict load_safetensors(const std::filesystem::path& path, Device device = {});

/// Reads the metadata of a file, or of all shards of an index, and no tensor.
[[nodiscard]] NORMA_API Metadata load_metadata(const std::filesystem::path& path);

/// Writes `bytes` to a temporary file beside `path` and renames it, so that `path` is always a whole file: the old one
/// or the new one.
NORMA_API void write_file(const std::filesystem::path& path, std::string_view bytes);

}  // namespace norma
