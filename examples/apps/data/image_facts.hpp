// What stb does not look at in an image file. Each function takes a stream at the start of a file.
#pragma once

#include <cstdint>
#include <iosfwd>

namespace example {

/// What makes the stored image upright: first the flips, which reverse the order of rows or columns.
struct Orientation {
  bool flip_rows = false, flip_columns = false, transposed = false;
};

/// Phones store a photo as the sensor saw it, and say in an Exif tag how to turn it. JPEG and PNG files have the tag.
Orientation read_orientation(std::istream& file);

/// Where the pixels of a PGM or PPM file start, and the value that stands for full brightness there.
struct Levels {
  std::int64_t start = 0;
  int white = 255;
};

/// The file needs to be a PGM or PPM image.
Levels read_levels(std::istream& file);

/// Whether it is a PNG file whose pixels unpack to more than `most` bytes. stb would keep them all in memory.
bool png_unpacks_past(std::istream& file, std::int64_t most);

}  // namespace example
