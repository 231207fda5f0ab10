#include <libexif/exif-data.h>
#include <zlib.h>

#include <algorithm>
#include <charconv>
#include <istream>
#include <limits>
#include <memory>

#include "examples/apps/data/image.hpp"

namespace example {
namespace {

constexpr std::string_view kExifPrefix("Exif\0\0", 6);
constexpr std::size_t kMostExifBytes = 1 << 18;  // libexif reads 64 KiB, which take over twice that as text

std::string take(std::istream& file, std::size_t count) {
  std::string bytes(count, '\0');
  bytes.resize(file.read(bytes.data(), std::ssize(bytes)).gcount());
  return bytes;
}

std::size_t big_endian(std::string_view bytes) {
  std::size_t number = 0;
  for (const unsigned char byte : bytes) number = number << 8 | byte;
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
void read_jpeg_facts(std::istream& file, ImageFacts& facts) {
  constexpr int kFirstFrame = 0xc0, kLastFrame = 0xc2, kExif = 0xe1, kPixels = 0xda;
  while (file.ignore(std::numeric_limits<std::streamsize>::max(), 0xff)) {
    if (file.peek() == 0xff) continue;
    const int marker = file.get();
    if (marker == 0) continue;
    const std::size_t length = big_endian(take(file, 2));
    if (marker == kPixels || length < 2) break;
    const std::string segment = take(file, length - 2);
    if (marker >= kFirstFrame && marker <= kLastFrame) facts.is_cmyk = segment.size() > 5 && segment[5] == 4;
    if (marker == kExif && segment.starts_with("Exif") && facts.orientation == 0)
      facts.orientation = orientation_in_exif(segment);
  }
}

/// Before PNG had a chunk for Exif, ImageMagick and Exiv2 put it into a chunk of text, which may be packed: a keyword,
/// lines with a name and a size, and then lines of hexadecimal digits. Empty for any other text.
std::string exif_in_text(std::string_view chunk, bool packed) {
  const std::string_view keyword = chunk.substr(0, chunk.find('\0'));
  if (keyword != "Raw profile type exif" && keyword != "Raw profile type APP1") return "";
  chunk.remove_prefix(std::min(chunk.size(), keyword.size() + (packed ? 2 : 1)));
  std::string text = packed ? unpack(chunk, kMostExifBytes) : std::string(chunk.substr(0, kMostExifBytes));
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
void read_png_facts(std::istream& file, std::size_t file_size, ImageFacts& facts) {
  std::size_t in_text = 0;
  for (std::string head; (head = take(file, 8)).size() == 8 && !head.ends_with("IEND"); file.ignore(4)) {
    const std::string type = head.substr(4), chunk = take(file, std::min(big_endian(head.substr(0, 4)), file_size));
    if (type == "IDAT") facts.packed_pixels += chunk;
    if (type == "eXIf" && facts.orientation == 0) facts.orientation = orientation_in_exif(chunk);
    if ((type == "tEXt" || type == "zTXt") && in_text == 0)
      in_text = orientation_in_exif(exif_in_text(chunk, type == "zTXt"));
  }
  if (facts.orientation == 0) facts.orientation = in_text;
}

/// After two letters come the width, the height and the maximum, among comments, and then one blank.
void read_pnm_facts(std::istream& file, ImageFacts& facts) {
  for (int i = 0; i < 3; ++i) {
    while ((file >> std::ws).peek() == '#') {
      while (file && file.peek() != '\n' && file.peek() != '\r') file.get();
    }
    file >> facts.white;
  }
  if (!file.ignore(1)) facts.white = 0;
  facts.first_pixel = file.tellg();
}

}  // namespace

ImageFacts read_image_facts(std::istream& file, std::size_t size) {
  ImageFacts facts;
  const std::string magic = take(file, 2);
  if (magic == "\xff\xd8") read_jpeg_facts(file, facts);
  if (magic == "\x89P") read_png_facts(file.ignore(6), size, facts);
  if (magic.starts_with('P')) read_pnm_facts(file, facts);
  return facts;
}

std::string unpack(std::string_view packed, std::size_t most) {
  std::string bytes(most, '\0');
  const int status = uncompress(reinterpret_cast<Bytef*>(bytes.data()), &most,
                                reinterpret_cast<const Bytef*>(packed.data()), packed.size());
  if (status == Z_MEM_ERROR) throw std::bad_alloc();
  bytes.resize(most);
  return bytes;
}

}  // namespace example
