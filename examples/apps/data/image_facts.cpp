#include "examples/apps/data/image_facts.hpp"

#include <libexif/exif-data.h>
#include <zlib.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <istream>
#include <limits>
#include <memory>
#include <string>

namespace example {
namespace {

constexpr std::string_view kPngSignature = "\x89PNG\r\n\x1a\n";
constexpr std::string_view kExifPrefix("Exif\0\0", 6);
constexpr std::size_t kMostExifBytes = 1 << 18;  // libexif reads 64 KiB, which take over twice that as text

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

/// The value of the orientation tag, or 0 if there is none. The block may lack the prefix.
std::size_t orientation_in_exif(std::string_view block) {
  if (block.starts_with(kExifPrefix.substr(0, 5))) block.remove_prefix(std::min(block.size(), kExifPrefix.size()));
  const std::string bytes = std::string(kExifPrefix).append(block);
  const std::unique_ptr<ExifData, void (*)(ExifData*)> exif(exif_data_new(), exif_data_unref);
  if (!exif) throw std::bad_alloc();
  // By default, libexif adds, converts and drops tags until they follow the standard.
  exif_data_unset_option(exif.get(), EXIF_DATA_OPTION_FOLLOW_SPECIFICATION);
  exif_data_load_data(exif.get(), reinterpret_cast<const unsigned char*>(bytes.data()), bytes.size());
  // Directory 0 describes the photo. Directory 1 describes its thumbnail, which may be turned otherwise.
  const ExifEntry* entry = exif_content_get_entry(exif->ifd[EXIF_IFD_0], EXIF_TAG_ORIENTATION);
  if (entry == nullptr || entry->size == 0) return 0;
  const ExifByteOrder order = exif_data_get_byte_order(exif.get());
  const int size = exif_format_get_size(entry->format);  // should be 2, but some programs write another type
  return size == 1   ? entry->data[0]
         : size == 2 ? exif_get_short(entry->data, order)
                     : exif_get_long(entry->data, order);
}

/// A segment is ff, a marker, and a length that counts its own two bytes. Padding may stand between segments.
/// libexif's ExifLoader would search them too, but it gives up at some markers and can mistake XMP for Exif.
std::size_t orientation_in_jpeg(std::istream& file) {
  constexpr int kExif = 0xe1, kPixels = 0xda;
  while (file.ignore(std::numeric_limits<std::streamsize>::max(), 0xff)) {
    if (file.peek() == 0xff) continue;
    const int marker = file.get();
    if (marker == 0) continue;
    const std::size_t length = number_at(take(file, 2), 0, 2);
    if (marker == kPixels || length < 2) break;
    const std::string segment = take(file, length - 2);
    if (marker != kExif || !segment.starts_with("Exif")) continue;
    if (const std::size_t code = orientation_in_exif(segment)) return code;
  }
  return 0;
}

/// Before PNG had a chunk for Exif, ImageMagick and Exiv2 put it into a chunk of text, which may be packed: a keyword,
/// lines with a name and a size, and then lines of hexadecimal digits. Empty for any other text.
std::string exif_in_text(std::string_view chunk, bool packed) {
  const std::string_view keyword = chunk.substr(0, chunk.find('\0'));
  if (keyword != "Raw profile type exif" && keyword != "Raw profile type APP1") return "";
  chunk.remove_prefix(std::min(chunk.size(), keyword.size() + (packed ? 2 : 1)));
  std::string text(chunk);
  if (packed) {
    text.assign(kMostExifBytes, '\0');
    uLongf size = text.size();
    const int status = uncompress(reinterpret_cast<Bytef*>(text.data()), &size,
                                  reinterpret_cast<const Bytef*>(chunk.data()), chunk.size());
    if (status == Z_MEM_ERROR) throw std::bad_alloc();
    text.resize(size);
  }
  for (int line = 0; line < 3; ++line) text.erase(0, text.find('\n') + 1);
  std::erase(text, '\n');
  std::string block;
  for (std::size_t at = 0; at + 2 <= text.size(); at += 2) {
    unsigned char byte = 0;
    std::from_chars(text.data() + at, text.data() + at + 2, byte, 16);
    block += static_cast<char>(byte);
  }
  return block;
}

/// A chunk is a length, a type, that many bytes, and a checksum. Exif may stand before or after the pixels.
std::size_t orientation_in_png(std::istream& file) {
  std::size_t in_text = 0;
  for (std::string head = take(file, 8); head.size() == 8 && !head.ends_with("IEND"); head = take(file, 8)) {
    const bool is_exif = head.ends_with("eXIf"), is_text = head.ends_with("tEXt") || head.ends_with("zTXt");
    const std::size_t size = number_at(head, 0, 4);
    const std::string chunk = take(file, is_exif || is_text ? std::min(size, kMostExifBytes) : 0);
    file.ignore(static_cast<std::streamsize>(size - chunk.size() + 4));
    if (const std::size_t code = is_exif ? orientation_in_exif(chunk) : 0) return code;
    if (is_text && in_text == 0) in_text = orientation_in_exif(exif_in_text(chunk, head.ends_with("zTXt")));
  }
  return in_text;
}

}  // namespace

Orientation read_orientation(std::istream& file) {
  std::size_t code = 0;
  if (const std::string magic = take(file, 2); magic == "\xff\xd8") {
    code = orientation_in_jpeg(file);
  } else if (magic + take(file, 6) == kPngSignature) {
    code = orientation_in_png(file);
  }
  return {.flip_rows = code == 3 || code == 4 || code == 6 || code == 7,
          .flip_columns = code == 2 || code == 3 || code == 7 || code == 8,
          .transposed = code >= 5 && code <= 8};
}

Levels read_levels(std::istream& file) {
  // After two letters come the width, the height and the maximum, among comments, and then one blank.
  int number = 0;
  file.ignore(2);
  for (int i = 0; i < 3; ++i) {
    while ((file >> std::ws).peek() == '#') {
      while (file && file.peek() != '\n' && file.peek() != '\r') file.get();
    }
    file >> number;
  }
  if (!file.ignore(1)) return {.white = 0};
  return {.start = file.tellg(), .white = number};
}

bool png_unpacks_past(std::istream& file, std::int64_t most) {
  z_stream stream{};
  if (take(file, 8) != kPngSignature || inflateInit(&stream) != Z_OK) return false;
  const std::unique_ptr<z_stream, int (*)(z_stream*)> owner(&stream, inflateEnd);
  std::array<Bytef, 1 << 16> block;
  // The chunks of the type IDAT make one zlib stream.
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
