#include <algorithm>
#include <cmath>
#include <set>

#include "examples/apps/trainer/reports.hpp"
#include "examples/apps/trainer/svg.hpp"

namespace example {
namespace {

constexpr std::size_t kMostClasses = 40, kMostCharacters = 27;

struct Label {
  std::string text;
  double width = 0;  // a generous guess, as the viewer chooses the font
};

/// Long names often share their start or their end, so it is the middle that goes.
Label label_of(const std::string& name) {
  std::vector<std::string> characters = printable_characters(name);
  if (characters.size() > kMostCharacters) {
    characters.erase(characters.begin() + kMostCharacters / 2 + 1, characters.end() - kMostCharacters / 2);
    characters[kMostCharacters / 2] = "…";
  }
  Label label;
  for (const std::string& character : characters) {
    label.text += character;
    const bool is_wide = character.size() > 2 || character == "m" || character == "w" || character < "a";
    label.width += character.starts_with("\\x") ? 28 : is_wide ? 12 : 8;
  }
  return label;
}

}  // namespace

Confusion::Confusion(const std::vector<int>& labels, const std::vector<int>& predicted,
                     std::vector<std::string> class_names)
    : names_(std::move(class_names)), totals_(names_.size()) {
  for (std::size_t i = 0; i < labels.size(); ++i) {
    ++counts_[{labels[i], predicted.at(i)}];
    ++totals_.at(labels[i]);
  }
}

std::string Confusion::csv() const {
  std::string csv = "true,predicted,count\n";
  for (const auto& [pair, count] : counts_) {
    csv += fmt::format("{},{},{}\n", csv_cell(names_.at(pair.first)), csv_cell(names_.at(pair.second)), count);
  }
  return csv;
}

std::vector<int> Confusion::shown_classes() const {
  std::multimap<std::int64_t, std::pair<int, int>, std::greater<>> mistakes;
  for (const auto& [pair, count] : counts_) {
    if (pair.first != pair.second) mistakes.emplace(count, pair);
  }
  std::set<int> shown;
  for (const auto& [count, pair] : mistakes) {
    if (shown.size() + 2 <= kMostClasses) shown.insert({pair.first, pair.second});
  }
  for (int next = 0; shown.size() < std::min(names_.size(), kMostClasses); ++next) shown.insert(next);
  return {shown.begin(), shown.end()};
}

std::string Confusion::svg() const {
  const std::vector<int> shown = shown_classes();
  std::vector<Label> labels;
  double label_width = 0;
  for (const int index : shown) {
    label_width = std::max(label_width, labels.emplace_back(label_of(names_.at(index))).width);
  }
  const auto digits = static_cast<double>(std::to_string(std::ranges::max(totals_)).size());
  const auto classes = static_cast<double>(shown.size());
  const double cell = std::max({std::min(400 / classes, 80.0), 8 * digits + 6, 22.0});
  const double left = label_width + 44, top = 60, side = cell * classes;
  const double slant = label_width * 0.71;  // the names of the columns are at 45 degrees

  Svg svg;
  svg.text(12, 24, "Confusion matrix of the test data", Svg::kHeading);
  svg.text(12, 44,
           shown.size() == names_.size()
               ? "Darker: a larger share of the true class"
               : fmt::format("The {} most confused of {} classes; confusion.csv has all", shown.size(), names_.size()));
  svg.text(-top - side / 2, 22, "true class", R"svg(text-anchor="middle" transform="rotate(-90)")svg");
  svg.text(left + side / 2, top + side + slant + 40, "predicted class", Svg::kCentred);
  for (int row = 0; row < std::ssize(shown); ++row) {
    const double x = left + (row + 0.5) * cell, y = top + (row + 0.5) * cell;
    svg.add(fmt::format("<g><title>{}</title>", xml_text(names_[shown[row]])));
    svg.text(left - 8, y + 4, labels[row].text, Svg::kRightAligned);
    svg.text(0, 0, labels[row].text,
             fmt::format(R"svg(text-anchor="end" transform="translate({:.1f} {:.1f}) rotate(-45)")svg", x + 4,
                         top + side + 14));
    svg.add("</g>");
    for (int column = 0; column < std::ssize(shown); ++column) {
      const auto found = counts_.find({shown[row], shown[column]});
      if (found == counts_.end()) continue;
      // The root keeps rare mistakes visible.
      const double ink = std::sqrt(static_cast<double>(found->second) / static_cast<double>(totals_[shown[row]]));
      svg.add(fmt::format(
          R"(<rect x="{0:.1f}" y="{1:.1f}" width="{2:.1f}" height="{2:.1f}" fill="{3}" opacity="{4:.2f}"/>)",
          left + column * cell, top + row * cell, cell, row == column ? "#14508c" : "#b4231e", ink));
      svg.text(left + (column + 0.5) * cell, y + 4, std::to_string(found->second),
               ink > 0.65 ? R"(text-anchor="middle" fill="white")" : Svg::kCentred);
    }
  }
  for (int i = 0; i <= std::ssize(shown); ++i) {
    svg.line(left, top + i * cell, left + side, top + i * cell);
    svg.line(left + i * cell, top, left + i * cell, top + side);
  }
  return svg.finish(std::max(left + side + 20, 300.0), top + side + slant + 54);
}

}  // namespace example
