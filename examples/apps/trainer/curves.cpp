#include <algorithm>
#include <cmath>

#include "examples/apps/trainer/reports.hpp"
#include "examples/apps/trainer/svg.hpp"

namespace example {
namespace {

constexpr double kPanel = 440, kLeft = 64, kRight = 24, kTop = 40, kBottom = 280, kHeight = 330;
constexpr std::size_t kMostPoints = 1000, kMostDots = 30;

/// A range that ends on round numbers, with about five steps between them.
struct Axis {
  Axis(double least, double most, double least_step) {
    const double rough = std::max({(most - least) / 5, most / 1000, least_step});
    const double power = std::pow(10, std::floor(std::log10(rough)));
    step = power * (rough <= power ? 1 : rough <= 2 * power ? 2 : rough <= 5 * power ? 5 : 10);
    first = std::floor(least / step);
    steps = std::ceil(most / step) - first;
    if (steps >= 1) return;
    // A flat curve gets room below it, as an accuracy has none above 1.
    steps = 1;
    first = std::max(first - 1, 0.0);
  }
  double tick(int index) const { return (first + index) * step; }
  double share(double value) const { return (value / step - first) / steps; }

  double step, first, steps;
};

struct Curve {
  std::string name;
  double Metrics::*value;
  const char* colour;
};

void draw_panel(Svg& svg, double panel_left, const char* title, const std::vector<Curve>& curves,
                const std::vector<Metrics>& history) {
  double least = HUGE_VAL, most = 0;
  for (const Curve& curve : curves) {
    for (const Metrics& row : history) {
      least = std::min(least, row.*curve.value);
      most = std::max(most, row.*curve.value);
    }
  }
  const Axis across(0, history.back().epoch, history.front().epoch < 1 ? 1e-9 : 1);
  const Axis up(least, most, 1e-4);
  const double left = panel_left + kLeft, right = panel_left + kPanel - kRight;
  const auto x = [&](double epoch) { return std::lerp(left, right, across.share(epoch)); };
  const auto y = [&](double value) { return std::lerp(kBottom, kTop, up.share(value)); };

  svg.text(left, kTop - 16, title, Svg::kHeading);
  svg.text((left + right) / 2, kBottom + 38, "epoch", Svg::kCentred);
  for (int i = 0; i <= across.steps; ++i) {
    svg.line(x(across.tick(i)), kTop, x(across.tick(i)), kBottom);
    svg.text(x(across.tick(i)), kBottom + 18, fmt::format("{:g}", across.tick(i)), Svg::kCentred);
  }
  for (int i = 0; i <= up.steps; ++i) {
    svg.line(left, y(up.tick(i)), right, y(up.tick(i)));
    svg.text(left - 8, y(up.tick(i)) + 4, fmt::format("{:g}", up.tick(i)), Svg::kRightAligned);
  }

  double key = right - 95 * static_cast<double>(curves.size());
  for (const Curve& curve : curves) {
    const std::string stroke = fmt::format(R"(stroke="{}" stroke-width="2")", curve.colour);
    svg.line(key, kTop - 20, key + 18, kTop - 20, stroke);
    svg.text(key + 24, kTop - 16, curve.name);
    key += 95;
    std::string points;
    const std::size_t stride = history.size() / kMostPoints + 1;
    for (std::size_t i = (history.size() - 1) % stride; i < history.size(); i += stride) {
      const double px = x(history[i].epoch), py = y(history[i].*curve.value);
      points += fmt::format("{:.1f},{:.1f} ", px, py);
      if (history.size() > kMostDots) continue;
      svg.add(fmt::format(R"(<circle cx="{:.1f}" cy="{:.1f}" r="2.5" fill="{}"/>)", px, py, curve.colour));
    }
    svg.add(fmt::format(R"(<polyline points="{}" fill="none" {}/>)", points, stroke));
  }
}

}  // namespace

std::string metrics_csv(const std::vector<Metrics>& history, const std::string& held_out) {
  std::string csv = fmt::format("epoch,step,train_loss,{0}_loss,{0}_accuracy\n", held_out);
  for (const Metrics& row : history) {
    csv += fmt::format("{:.7g},{:.0f},{:.7g},{:.7g},{:.7g}\n", row.epoch, row.step, row.loss, row.test_loss,
                       row.test_accuracy);
  }
  return csv;
}

std::string curves_svg(const std::vector<Metrics>& history, const std::string& held_out) {
  constexpr const char *kBlue = "#1f6fb4", *kOrange = "#e07b00";
  Svg svg;
  draw_panel(svg, 0, "Loss", {{"training", &Metrics::loss, kBlue}, {held_out, &Metrics::test_loss, kOrange}}, history);
  draw_panel(svg, kPanel, "Accuracy", {{held_out, &Metrics::test_accuracy, kOrange}}, history);
  return svg.finish(2 * kPanel, kHeight);
}

}  // namespace example
