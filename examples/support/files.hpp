#pragma once

#include <filesystem>
#include <string_view>

namespace example {

/// Makes the folder and returns the file's path in it, or throws now what writing would throw after a long run.
std::filesystem::path writable_file(const std::filesystem::path& folder, std::string_view name);

/// Writes beside the target and renames, so that the target is always a whole file.
void write_file(const std::filesystem::path& path, std::string_view bytes);

}  // namespace example
