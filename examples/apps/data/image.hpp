// One image file. An error names the file and the cause.
#pragma once

#include "examples/apps/data/readers.hpp"

namespace example {

inline constexpr const char* kImageFormats = "PNG, JPEG, BMP, GIF, PGM or PPM";

bool has_image_extension(const std::filesystem::path& path);

struct ImageSurvey {
  bool is_colour = false;
  unsigned peak = 0;  // the largest value of a 16-bit image
};

/// Refuses an image that is too large. Of an 8-bit image, it reads the header alone.
ImageSurvey survey_image(const std::filesystem::path& path);

/// Writes [channels, height, width] bytes: upright, resized, and with mid-grey behind what is transparent.
void read_image(const std::filesystem::path& path, const Recipe& recipe, const Hints& hints, std::uint8_t* planes);

/// What stb does not look at in an image file.
struct ImageFacts {
  std::size_t orientation = 0;   // Phones store a photo as the sensor saw it, and say in this Exif tag how to turn it.
  bool is_cmyk = false;          // of a JPEG file
  std::string packed_pixels;     // of a PNG file, as one zlib stream
  std::int64_t first_pixel = 0;  // the offset in a PGM or PPM file
  int white = 255;               // and the value that stands for full brightness there
};

/// The stream needs to be at the start of a file of `size` bytes.
ImageFacts read_image_facts(std::istream& file, std::size_t size);

/// The first `most` bytes of a zlib stream, or as many as are sound.
std::string unpack(std::string_view packed, std::size_t most);

}  // namespace example
