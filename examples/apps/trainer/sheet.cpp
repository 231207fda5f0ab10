#include "examples/apps/trainer/sheet.hpp"

#include <fmt/core.h>
#include <stb_easy_font.h>
#include <stb_image_write.h>

#include <algorithm>
#include <array>

#include "examples/apps/trainer/escape.hpp"

namespace example {
namespace {

using Colour = std::array<std::uint8_t, 3>;
constexpr Colour kPaper = {255, 255, 255}, kInk = {40, 40, 40}, kRed = {215, 25, 28};
constexpr int kAcross = 12, kDown = 8;
constexpr int kImage = 56, kFrame = 3, kGap = 6, kLine = 11;
constexpr int kCellWidth = kImage + 2 * kGap, kCellHeight = kImage + 2 * kGap + 2 * kLine;

class Canvas {
 public:
  Canvas(int width, int height) : width_(width), height_(height), pixels_(std::size_t(width) * height, kPaper) {}

  void fill(int left, int top, int right, int bottom, Colour colour) {
    for (int y = top; y < std::min(bottom, height_); ++y) {
      for (int x = left; x < std::min(right, width_); ++x) pixels_[y * width_ + x] = colour;
    }
  }

  /// stb draws each letter as a few rectangles, of four corners each.
  void write(int left, int top, std::string text, Colour colour) {
    struct Corner {
      float x, y, z;
      std::uint32_t colour;
    };
    while (stb_easy_font_width(text.data()) > kCellWidth - kFrame) text.pop_back();
    std::array<std::array<Corner, 4>, 256> boxes{};
    const int count = stb_easy_font_print(0, 0, text.data(), nullptr, boxes.data(), sizeof boxes);
    for (int i = 0; i < count; ++i) {
      const auto& box = boxes[i];
      fill(left + int(box[0].x), top + int(box[0].y), left + int(box[2].x), top + int(box[2].y), colour);
    }
  }

  std::string png() const {
    std::string bytes;
    const auto append = [](void* out, void* data, int size) {
      static_cast<std::string*>(out)->append(static_cast<const char*>(data), size);
    };
    if (stbi_write_png_to_func(append, &bytes, width_, height_, 3, pixels_.data(), 0) == 0) throw std::bad_alloc();
    return bytes;
  }

 private:
  int width_, height_;
  std::vector<Colour> pixels_;
};

/// The font has only ASCII. A name that is mostly something else gives way to the number of its class.
std::string caption(const std::vector<std::string>& class_names, int index) {
  std::string text;
  for (const std::string& character : printable_characters(class_names.at(index))) {
    if (text.size() < kCellWidth) text += character.size() == 1 ? character : "?";
  }
  return 2 * std::ranges::count(text, '?') > std::ssize(text) ? fmt::format("#{}", index) : text;
}

}  // namespace

std::string sheet_png(const Samples& images, const std::vector<int>& predicted,
                      const std::vector<std::string>& class_names) {
  const int count = static_cast<int>(std::min(images.size(), std::int64_t{kAcross} * kDown));
  const auto pixels = images.x.slice(0, 0, count).to_vector<std::uint8_t>();
  const auto labels = images.labels.slice(0, 0, count).to_vector<int>();
  const std::int64_t channels = images.x.size(1);
  const std::int64_t height = images.x.size(2);
  const std::int64_t width = images.x.size(3);

  Canvas canvas(kAcross * kCellWidth, (count + kAcross - 1) / kAcross * kCellHeight);
  for (int i = 0; i < count; ++i) {
    const int left = i % kAcross * kCellWidth + kGap;
    const int top = i / kAcross * kCellHeight + kGap;
    const bool wrong = predicted[i] != labels[i];
    if (wrong) canvas.fill(left - kFrame, top - kFrame, left + kImage + kFrame, top + kImage + kFrame, kRed);
    for (int y = 0; y < kImage; ++y) {
      for (int x = 0; x < kImage; ++x) {
        const auto level = [&](int colour) {
          const std::int64_t plane = i * channels + (channels < 3 ? 0 : colour);
          return pixels[(plane * height + y * height / kImage) * width + x * width / kImage];
        };
        canvas.fill(left + x, top + y, left + x + 1, top + y + 1, {level(0), level(1), level(2)});
      }
    }
    canvas.write(left, top + kImage + kGap, caption(class_names, predicted[i]), wrong ? kRed : kInk);
    if (wrong) canvas.write(left, top + kImage + kGap + kLine, "is " + caption(class_names, labels[i]), kInk);
  }
  return canvas.png();
}

}  // namespace example
