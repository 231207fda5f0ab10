#include "examples/apps/data/image.hpp"

#include <stb_image.h>
#include <stb_image_resize.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cerrno>
#include <cstring>
#include <fstream>
#include <memory>
#include <utility>

namespace example {
namespace {

using std::int64_t;
using std::filesystem::path;
using Pixels = std::unique_ptr<stbi_uc, void (*)(void*)>;

/// The start of a JPEG file whose four channels are inverted CMYK. Browsers take a file that says nothing for that too,
/// but stb takes it for YCbCr. It gets this start in place of its own, and a segment of its own then overrules it.
constexpr std::string_view kCmykStart(
    "\xff\xd8\xff\xee\0\x0e"
    "Adobe\0\x64\0\0\0\0\0",
    18);

class ImageFile {
 public:
  explicit ImageFile(path file) : path_(std::move(file)) {
    require_regular_file(path_);
    stream_.open(path_, std::ios::binary);
    if (!stream_) refuse(path_, "cannot be opened: {}", std::strerror(errno));
    // stb has more decoders, but they are little used, and take almost any bytes for an image.
    std::string magic(2, '\0');
    stream_.read(magic.data(), 2);
    constexpr std::array kMagics = {"\x89P", "\xff\xd8", "BM", "GI", "P5", "P6"};
    if (std::ranges::find(kMagics, magic) == kMagics.end()) refuse(path_, "is not a {} image", kImageFormats);
    if (stbi_info_from_callbacks(&kCallbacks, rewound(), &width, &height, &channels) == 0) {
      refuse(path_, "is broken: its header is not valid, or claims too large a size");
    }
    if (magic == "BM" && height < 0 && height >= -kMaxImageSide) height = -height;  // its top row comes first
    if (std::min(width, height) < 1 || std::max(width, height) > kMaxImageSide ||
        int64_t{width} * height > kMaxImagePixels) {
      refuse(path_, "claims {} by {} pixels, but needs from 1 to {} on a side and at most {} in all", width, height,
             kMaxImageSide, kMaxImagePixels);
    }
    is_deep = stbi_is_16_bit_from_callbacks(&kCallbacks, rewound()) != 0;
    // stb 2.27 swaps their bytes, and reads past its buffer.
    if (magic[0] == 'P' && is_deep) refuse(path_, "is a PGM or PPM image of 16 bits, but needs 8. Save it as PNG");
  }

  /// Rows of pixels, each of `colours` values and then alpha. A value has 16 bits if the image is deep. Sets `peak`.
  Pixels decode(int colours, int64_t version) {
    facts = read_image_facts(rewound()->stream_, file_size(path_));
    facts.is_cmyk &= version > 1;
    if (facts.white < 1) refuse(path_, "is broken: its header needs a maximum value from 1 to 255");
    // stb would keep all that a PNG file unpacks to. Deflate packs about 1000 to 1, so a small file can do no harm.
    const std::size_t most = int64_t{width} * height * channels * (is_deep ? 2 : 1) + (1 << 20);
    if (facts.packed_pixels.size() > kGzipAllowance / 1024 &&
        unpack(std::exchange(facts.packed_pixels, {}), most).size() == most) {
      refuse(path_, "is broken: it unpacks to more than its {} by {} pixels", width, height);
    }
    errno = 0;
    const auto load = [&](auto function) {
      return reinterpret_cast<stbi_uc*>(function(&kCallbacks, rewound(), &width, &height, &channels, colours + 1));
    };
    Pixels pixels(is_deep ? load(stbi_load_16_from_callbacks) : load(stbi_load_from_callbacks), stbi_image_free);
    if (!pixels && errno == ENOMEM) throw std::bad_alloc();  // stb does not always give that as its reason
    if (too_bright_) refuse(path_, "is broken: it has a value above its maximum of {}", facts.white);
    if (cut_off_) refuse(path_, "is broken: it is cut off");
    const char* reason = stbi_failure_reason();
    if (!pixels) refuse(path_, "is broken: {}", printable(reason != nullptr ? reason : "no cause"));
    for (int64_t i = 0; is_deep && i < int64_t{width} * height * (colours + 1); ++i) {
      if (i % (colours + 1) != colours) peak = std::max<unsigned>(peak, reinterpret_cast<stbi_us*>(pixels.get())[i]);
    }
    return pixels;
  }

  int width = 0, height = 0, channels = 0;
  bool is_deep = false;
  unsigned peak = 0;
  ImageFacts facts;

 private:
  ImageFile* rewound() {
    stream_.clear();
    stream_.seekg(0);
    buffer_ = nullptr;
    cut_off_ = false;
    return this;
  }

  /// Brings the values of a PGM or PPM image to the full range on their way to stb, which mixes colours into grey.
  void rescale(char* bytes, int64_t start, int count) {
    const int64_t end = std::min(start + count, facts.first_pixel + int64_t{width} * height * channels);
    for (int64_t at = std::max(start, facts.first_pixel); at < end; ++at) {
      const int value = static_cast<unsigned char>(bytes[at - start]);
      too_bright_ |= value > facts.white;
      bytes[at - start] = static_cast<char>((value * 255 + facts.white / 2) / facts.white);
    }
  }

  /// stb makes up zeros past the end of a file. It asks only for bytes that it needs, except to fill its own buffer.
  static int read(void* user, char* bytes, int count) {
    auto& self = *static_cast<ImageFile*>(user);
    const bool is_first = self.buffer_ == nullptr;
    if (is_first) self.buffer_ = bytes;
    if (is_first && self.facts.is_cmyk && self.stream_.ignore(2))
      return static_cast<int>(kCmykStart.copy(bytes, count));
    const bool rescales = self.facts.white != 255;
    const int64_t start = rescales ? int64_t{self.stream_.tellg()} : 0;
    const auto got = static_cast<int>(self.stream_.read(bytes, count).gcount());
    if (rescales) self.rescale(bytes, start, got);
    self.cut_off_ |= got < (bytes == self.buffer_ ? 1 : count);
    return got;
  }
  static void skip(void* user, int count) { static_cast<ImageFile*>(user)->stream_.seekg(count, std::ios::cur); }
  static int at_end(void* user) { return static_cast<ImageFile*>(user)->stream_.peek() == EOF ? 1 : 0; }
  static constexpr stbi_io_callbacks kCallbacks = {read, skip, at_end};

  path path_;
  std::ifstream stream_;
  const char* buffer_ = nullptr;
  bool cut_off_ = false, too_bright_ = false;
};

/// Drops alpha, and keeps the highest 8 of `bits`, in place. On grey, both black and white drawings stay visible.
template <class Value>
void flatten(stbi_uc* pixels, int64_t count, int colours, int64_t bits) {
  for (int64_t i = 0; i < count; ++i) {
    const Value* pixel = reinterpret_cast<Value*>(pixels) + i * (colours + 1);
    const int alpha = pixel[colours] >> (8 * sizeof(Value) - 8);
    for (int c = 0; c < colours; ++c) {
      pixels[i * colours + c] = (std::min(pixel[c] >> (bits - 8), 255) * alpha + 128 * (255 - alpha) + 127) / 255;
    }
  }
}

}  // namespace

bool has_image_extension(const path& file) {
  constexpr std::array kExtensions = {".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".bmp", ".gif", ".pgm", ".ppm", ".pnm"};
  return std::ranges::find(kExtensions, name_key(file.extension().native())) != kExtensions.end();
}

ImageSurvey survey_image(const path& file) {
  ImageFile image(file);
  const bool is_colour = image.channels >= 3;
  if (image.is_deep) image.decode(is_colour ? 3 : 1, kRecipeVersion);
  return {is_colour, image.peak};
}

void read_image(const path& file, const Recipe& whole, const Hints& hints, std::uint8_t* planes) {
  const ImageRecipe& recipe = *whole.images;
  ImageFile image(file);
  const auto colours = static_cast<int>(recipe.channels);
  const Pixels pixels = image.decode(colours, whole.version);
  const int64_t bits = !image.is_deep ? 8 : hints.image_bits > 0 ? hints.image_bits : recipe.bits;
  const int64_t used = std::max<int64_t>(std::bit_width(image.peak), 8);
  if (image.peak > 0 && whole.version > 1 && hints.image_bits == 0 && (used > bits || used <= bits - 4)) {
    refuse(file,
           "uses {0} of its 16 bits, and so is too {1} for the scale of {2} bits. Give --image-bits {0} if it has "
           "a scale of its own, or --image-bits {2} if it is that {1}",
           used, used > bits ? "bright" : "dark", bits);
  }
  const int64_t count = int64_t{image.width} * image.height;
  (image.is_deep ? flatten<stbi_us> : flatten<stbi_uc>)(pixels.get(), count, colours, bits);

  // The flips, which reverse the order of rows or columns, come before the transposition.
  const std::size_t turn = image.facts.orientation;
  const bool flip_rows = turn == 3 || turn == 4 || turn == 6 || turn == 7;
  const bool flip_columns = turn == 2 || turn == 3 || turn == 7 || turn == 8, transposed = turn >= 5 && turn <= 8;
  const auto width = static_cast<int>(transposed ? recipe.height : recipe.width);
  const auto height = static_cast<int>(transposed ? recipe.width : recipe.height);
  std::vector<stbi_uc> resized(recipe.channels * width * height);
  if (image.width == width && image.height == height) {  // the filter would blur it
    std::copy_n(pixels.get(), resized.size(), resized.begin());
  } else if (stbir_resize_uint8(pixels.get(), image.width, image.height, 0, resized.data(), width, height, 0,
                                colours) == 0) {
    throw std::bad_alloc();
  }
  for (int c = 0; c < colours; ++c) {
    for (int64_t y = 0; y < recipe.height; ++y) {
      for (int64_t x = 0; x < recipe.width; ++x) {
        const int64_t row = transposed ? x : y, column = transposed ? y : x;
        const int64_t from =
            (flip_rows ? height - 1 - row : row) * width + (flip_columns ? width - 1 - column : column);
        *planes++ = resized[from * colours + c];
      }
    }
  }
}

}  // namespace example
