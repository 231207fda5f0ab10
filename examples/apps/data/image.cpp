#include "examples/apps/data/image.hpp"

#include <fmt/format.h>
#include <stb_image.h>
#include <stb_image_resize.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstring>
#include <fstream>
#include <memory>

#include "examples/apps/data/file.hpp"
#include "examples/apps/data/image_facts.hpp"
#include "examples/apps/data/limits.hpp"
#include "examples/apps/data/text.hpp"

namespace example {
namespace {

using std::int64_t;
using std::filesystem::path;

class ImageFile {
 public:
  explicit ImageFile(path file) : path_(std::move(file)) {
    require_regular_file(path_);
    stream_.open(path_, std::ios::binary);
    if (!stream_) refuse(path_, fmt::format("cannot be opened: {}", std::strerror(errno)));
    // stb has more decoders, but they are little used, and take almost any bytes for an image.
    std::string magic(2, '\0');
    stream_.read(magic.data(), 2);
    constexpr std::array kMagics = {"\x89P", "\xff\xd8", "BM", "GI", "P5", "P6"};
    if (std::ranges::find(kMagics, magic) == kMagics.end()) {
      refuse(path_, fmt::format("is not a {} image", kImageFormats));
    }
    if (stbi_info_from_callbacks(&kCallbacks, rewound(), &width, &height, &channels) == 0) {
      refuse(path_, "is broken: its header is not valid, or claims too large a size");
    }
    if (magic == "BM" && height < 0 && height >= -kMaxImageSide) height = -height;  // its top row comes first
    if (std::min(width, height) < 1 || std::max(width, height) > kMaxImageSide ||
        int64_t{width} * height > kMaxImagePixels) {
      refuse(path_, fmt::format("claims {} by {} pixels, but needs from 1 to {} on a side and at most {} in all", width,
                                height, kMaxImageSide, kMaxImagePixels));
    }
    // stb 2.27 swaps their bytes, and reads past its buffer.
    if (magic[0] == 'P' && stbi_is_16_bit_from_callbacks(&kCallbacks, rewound()) != 0) {
      refuse(path_, "is a PGM or PPM image of 16 bits, but needs 8. Save it as PNG");
    }
    if (magic[0] == 'P') levels_ = read_levels(rewound()->stream_);
    if (levels_.white < 1) refuse(path_, "is broken: its header needs a maximum value from 1 to 255");
  }

  /// Rows of pixels, each of `colours` bytes and then alpha.
  std::unique_ptr<stbi_uc, void (*)(void*)> decode(int colours) {
    // A pixel has up to 8 bytes, and a row one more. Deflate packs about 1000 to 1, so a small file can do no harm.
    const int64_t most = 9 * int64_t{width} * height + (1 << 20);
    if (file_size(path_) > kGzipAllowance / 1024 && png_unpacks_past(rewound()->stream_, most)) {
      refuse(path_, fmt::format("is broken: it unpacks to more than its {} by {} pixels", width, height));
    }
    errno = 0;
    std::unique_ptr<stbi_uc, void (*)(void*)> pixels(
        stbi_load_from_callbacks(&kCallbacks, rewound(), &width, &height, &channels, colours + 1), stbi_image_free);
    if (!pixels && errno == ENOMEM) throw std::bad_alloc();  // stb does not always give that as its reason
    if (too_bright_) refuse(path_, fmt::format("is broken: it has a value above its maximum of {}", levels_.white));
    if (cut_off_) refuse(path_, "is broken: it is cut off");
    const char* reason = stbi_failure_reason();
    if (!pixels) refuse(path_, fmt::format("is broken: {}", printable(reason != nullptr ? reason : "no cause")));
    return pixels;
  }

  Orientation orientation() { return read_orientation(rewound()->stream_); }

  int width = 0, height = 0, channels = 0;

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
    const int64_t end = std::min(start + count, levels_.start + int64_t{width} * height * channels);
    for (int64_t at = std::max(start, levels_.start); at < end; ++at) {
      const int value = static_cast<unsigned char>(bytes[at - start]);
      too_bright_ |= value > levels_.white;
      bytes[at - start] = static_cast<char>((value * 255 + levels_.white / 2) / levels_.white);
    }
  }

  /// stb makes up zeros past the end of a file. It asks only for bytes that it needs, except to fill its own buffer.
  static int read(void* user, char* bytes, int count) {
    auto& self = *static_cast<ImageFile*>(user);
    if (self.buffer_ == nullptr) self.buffer_ = bytes;
    const bool rescales = self.levels_.white != 255;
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
  Levels levels_;
  bool cut_off_ = false, too_bright_ = false;
};

/// Drops alpha, in place. On grey, both black and white drawings stay visible.
void flatten(stbi_uc* pixels, int64_t count, int colours) {
  for (int64_t i = 0; i < count; ++i) {
    const stbi_uc* pixel = pixels + i * (colours + 1);
    const int alpha = pixel[colours];
    for (int c = 0; c < colours; ++c) pixels[i * colours + c] = (pixel[c] * alpha + 128 * (255 - alpha) + 127) / 255;
  }
}

}  // namespace

bool has_image_extension(const path& file) {
  constexpr std::array kExtensions = {".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".bmp", ".gif", ".pgm", ".ppm", ".pnm"};
  return std::ranges::find(kExtensions, name_key(file.extension().native())) != kExtensions.end();
}

bool is_colour_image(const path& file) { return ImageFile(file).channels >= 3; }

void read_image(const path& file, const ImageRecipe& recipe, std::uint8_t* planes) {
  ImageFile image(file);
  const auto colours = static_cast<int>(recipe.channels);
  const auto pixels = image.decode(colours);
  flatten(pixels.get(), int64_t{image.width} * image.height, colours);

  const Orientation turn = image.orientation();
  const auto width = static_cast<int>(turn.transposed ? recipe.height : recipe.width);
  const auto height = static_cast<int>(turn.transposed ? recipe.width : recipe.height);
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
        const int64_t row = turn.transposed ? x : y, column = turn.transposed ? y : x;
        const int64_t from =
            (turn.flip_rows ? height - 1 - row : row) * width + (turn.flip_columns ? width - 1 - column : column);
        *planes++ = resized[from * colours + c];
      }
    }
  }
}

}  // namespace example
