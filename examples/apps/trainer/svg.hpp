#pragma once

#include <fmt/core.h>

#include <string>

#include "examples/apps/trainer/escape.hpp"

namespace example {

/// A drawing on white paper. `style` is a list of attributes, and never holds users' text.
class Svg {
 public:
  void add(std::string_view element) { body_.append(element).push_back('\n'); }

  void text(double x, double y, std::string_view text, std::string_view style = "") {
    add(fmt::format(R"(<text x="{:.1f}" y="{:.1f}" {}>{}</text>)", x, y, style, xml_text(text)));
  }

  void line(double x1, double y1, double x2, double y2, std::string_view style = R"(stroke="#e2e2e2")") {
    add(fmt::format(R"(<path d="M{:.1f} {:.1f}L{:.1f} {:.1f}" {}/>)", x1, y1, x2, y2, style));
  }

  std::string finish(double width, double height) const {
    return fmt::format(
        R"(<svg xmlns="http://www.w3.org/2000/svg" width="{0:.0f}" height="{1:.0f}" viewBox="0 0 {0:.0f} {1:.0f}" )"
        R"(font-family="sans-serif" font-size="12" fill="#282828">)"
        "\n"
        R"(<rect width="100%" height="100%" fill="white"/>)"
        "\n{2}</svg>\n",
        width, height, body_);
  }

  static constexpr const char* kCentred = R"(text-anchor="middle")";
  static constexpr const char* kRightAligned = R"(text-anchor="end")";
  static constexpr const char* kHeading = R"(font-size="14" font-weight="bold")";

 private:
  std::string body_;
};

}  // namespace example
