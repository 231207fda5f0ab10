// One image file. An error names the file and the cause.
#pragma once

#include <filesystem>

#include "examples/apps/data/recipe.hpp"

namespace example {

inline constexpr const char* kImageFormats = "PNG, JPEG, BMP, GIF, PGM or PPM";

bool has_image_extension(const std::filesystem::path& path);

/// Reads the header alone, and refuses an image that is too large.
bool is_colour_image(const std::filesystem::path& path);

/// Writes [channels, height, width] bytes: upright, resized, and with mid-grey behind what is transparent.
void read_image(const std::filesystem::path& path, const ImageRecipe& recipe, std::uint8_t* planes);

}  // namespace example
