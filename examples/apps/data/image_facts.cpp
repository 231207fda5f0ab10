#include "examples/apps/data/image_facts.hpp"

#include <libexif/exif-data.h>
#include <zlib.h>

#include <algorithm>
#include <array>
#include <istream>
#include <memory>
#include <string>

namespace example {
namespace {

std::string take(std::istream& file, std::size_t count) {
  std::string bytes(count, '\0');
  bytes.resize(file.read(bytes.data(), std::ssize(bytes)).gcount());
  return bytes;
}

/// A big-endian number, or 0 past the end.
std::size_t number_at(std::string_view bytes, std::size_t offset, std::size_t size) {
  std::size_t number = 0;
  for (std::size_t i = 0; i < size && offset + size <= bytes.size(); ++i) {
    number = number << 8 | static_cast<unsigned char>(bytes[offset + i]);
  }
  return number;
}

Orientation find_orientation(std::string_view segment) {
  const std::unique_ptr<ExifData, void (*)(ExifData*)> exif(exif_data_new(), exif_data_unref);
  if (!exif) throw std::bad_alloc();
  // By default, libexif adds, converts and drops tags until they follow the standard.
  exif_data_unset_option(exif.get(), EXIF_DATA_OPTION_FOLLOW_SPECIFICATION);
  exif_data_load_data(exif.get(), reinterpret_cast<const unsigned char*>(segment.data()), segment.size());
  // Directory 0 describes the photo. Directory 1 describes its thumbnail, which may be turned otherwise.
  const ExifEntry* entry = exif_content_get_entry(exif->ifd[EXIF_IFD_0], EXIF_TAG_ORIENTATION);
  if (entry == nullptr) return {};
  std::array<unsigned char, sizeof(ExifShort)> value{};  // a file may give the tag a shorter or a longer type
  std::copy_n(entry->data, std::min<std::size_t>(entry->size, value.size()), value.begin());
  const ExifShort code = exif_get_short(value.data(), exif_data_get_byte_order(exif.get()));
  return {.flip_rows = code == 3 || code == 4 || code == 6 || code == 7,
          .flip_columns = code == 2 || code == 3 || code == 7 || code == 8,
          .transposed = code >= 5 && code <= 8};
}

}  // namespace

Orientation read_orientation(std::istream& file) {
  if (take(file, 2) != "\xff\xd8") return {};
  // The application segments come first: a marker from ffe0 to ffef, and a length that counts its own two bytes.
  // libexif's ExifLoader would search them too, but it gives up at some markers and can mistake XMP for Exif.
  for (std::string head = take(file, 4); number_at(head, 0, 2) >> 4 == 0xffe; head = take(file, 4)) {
    const std::size_t length = number_at(head, 2, 2);
    if (length < 2) break;
    const std::string segment = take(file, length - 2);
    if (segment.starts_with(std::string_view("Exif\0\0", 6))) return find_orientation(segment);
  }
  return {};
}

bool png_unpacks_past(std::istream& file, std::int64_t most) {
  z_stream stream{};
  if (take(file, 8) != "\x89PNG\r\n\x1a\n" || inflateInit(&stream) != Z_OK) return false;
  const std::unique_ptr<z_stream, int (*)(z_stream*)> owner(&stream, inflateEnd);
  std::array<Bytef, 1 << 16> block;
  // A chunk is a length, a type, that many bytes, and a checksum. Those of the type IDAT make one zlib stream.
  for (std::string head = take(file, 8); head.size() == 8; head = take(file.ignore(4), 8)) {
    for (std::size_t left = number_at(head, 0, 4); left > 0 && file;) {
      std::string piece = take(file, std::min(left, block.size()));
      left -= piece.size();
      stream.next_in = reinterpret_cast<Bytef*>(piece.data());
      for (stream.avail_in = head.ends_with("IDAT") ? piece.size() : 0; stream.avail_in > 0;) {
        stream.next_out = block.data();
        stream.avail_out = block.size();
        const int status = inflate(&stream, Z_NO_FLUSH);
        if (static_cast<std::int64_t>(stream.total_out) > most) return true;
        if (status != Z_OK) return false;
      }
    }
  }
  return false;
}

}  // namespace example
