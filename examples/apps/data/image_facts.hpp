// What stb does not look at in an image file. Each function takes a stream at the start of a file of any format.
#pragma once

#include <cstdint>
#include <iosfwd>

namespace example {

/// What makes the stored image upright: first the flips, which reverse the order of rows or columns.
struct Orientation {
  bool flip_rows = false, flip_columns = false, transposed = false;
};

/// Phones store a JPEG photo as the sensor saw it, and say in an Exif tag how to turn it.
Orientation read_orientation(std::istream& file);

/// Whether it is a PNG file whose pixels unpack to more than `most` bytes. stb would keep them all in memory.
bool png_unpacks_past(std::istream& file, std::int64_t most);

}  // namespace example
