// A short step drowns in rounding, and a long one feels the curve. Which step is best shows in how the slopes of
// neighbouring steps differ. The analytic gradient has no say in that choice, so a wrong one cannot find a step to suit
// it.
#include "core/autograd/differences.hpp"

#include <algorithm>
#include <cmath>
#include <exception>

namespace norma::detail {
namespace {

constexpr double kRoundings = 8;  // the allowance for an output whose noise has not been measured
constexpr double kOutputRounding = kRoundings * std::numeric_limits<double>::epsilon();
constexpr double kRungRatio = 3.3;  // not a whole number, or the steps' rounding errors would repeat
constexpr int kShorterRungs = 8, kLongerRungs = 12;

/// The best of one sum's slopes, which are in the order of their steps.
Slope best_rung(std::vector<Slope> rungs) {
  // Richardson's extrapolation: the curve's error goes as the square of the step, so two rungs can cancel it.
  for (std::size_t k = 0; k + 1 < rungs.size(); ++k) {
    rungs[k].value += (rungs[k].value - rungs[k + 1].value) / (kRungRatio * kRungRatio - 1);
  }
  const bool has_full_step = std::ssize(rungs) > kShorterRungs + 2 && std::isfinite(rungs[kShorterRungs + 1].value);
  Slope best;
  double noise = 0;  // in the sum itself, so it is the same at every step
  for (int k = 0; k + 2 < std::ssize(rungs); ++k) {
    Slope rung = rungs[k];
    const double gap = std::abs(rung.value - rungs[k + 1].value);
    if (!std::isfinite(gap)) break;
    noise = std::max(noise, gap * rung.step);
    rung.uncertainty = rung.uncertainty / kRoundings + 2 * noise / rung.step;
    // The first gaps are too few to measure the noise. And a short step may be lost whole inside the function.
    if (k < 2 || (k < kShorterRungs && rung.value == 0 && has_full_step)) continue;
    // The step has crossed a kink or a peak, which still longer steps would smooth away.
    if (rung.uncertainty > 1000 * best.uncertainty) break;
    if (rung.uncertainty < best.uncertainty) best = rung;
  }
  // A curve's bend shrinks with the step, and that of noise with a longer one. A kink's stays.
  best.bend = rungs[kShorterRungs].bend;
  for (const Slope& rung : rungs) {
    if (rung.step == best.step || (rung.step > rungs[kShorterRungs].step && rung.step < best.step)) {
      best.bend = std::fmin(best.bend, rung.bend);
    }
  }
  return best;
}

}  // namespace

double Direction::dot(const std::vector<double>& values) const {
  double sum = 0;
  for (std::size_t i = 0; i < weights.size(); ++i) sum += weights[i] == 0 ? 0 : weights[i] * values[first + i];
  return sum;
}

double Direction::spread(const std::vector<double>& values) const {
  std::vector<double> terms = weights;
  for (std::size_t i = 0; i < terms.size(); ++i) terms[i] *= weights[i] == 0 ? 0 : values[first + i];
  return length_of(terms);
}

double length_of(const std::vector<double>& values) {
  double largest = 0, squares = 0;
  for (const double value : values) largest = std::max(largest, std::abs(value));
  if (largest == 0) return 0;
  for (const double value : values) squares += (value / largest) * (value / largest);
  return largest * std::sqrt(squares);
}

std::vector<Slope> Differences::at(double step) const {
  const std::vector<double> above = function_(step), below = function_(-step);
  std::vector<double> rise(output_.size()), bend(output_.size()), size(output_.size());
  for (std::size_t i = 0; i < output_.size(); ++i) {
    const bool still = above[i] == output_[i] && below[i] == output_[i];
    if (still && (constant_[i] || std::isinf(output_[i]))) continue;
    rise[i] = above[i] - below[i];
    // A pole, or the edge of the domain.
    if (std::isinf(output_[i]) || !std::isfinite(rise[i])) return std::vector<Slope>(mixes_.size());
    bend[i] = (above[i] - output_[i]) + (below[i] - output_[i]);
    size[i] = output_[i];
  }
  std::vector<Slope> slopes;
  slopes.reserve(mixes_.size());
  for (const Direction& mix : mixes_) {
    const double value = mix.dot(rise) / (2 * step);
    slopes.push_back({.value = value,
                      .uncertainty = kOutputRounding * mix.spread(size) / step,
                      .step = step,
                      .bend = mix.spread(bend) / (2 * step),
                      .unseen = value == 0 ? kOutputRounding * mix.spread(output_) / step : 0});
  }
  return slopes;
}

/// An eighth difference cancels every polynomial up to degree 7, and so leaves the noise alone.
double Differences::noise(double step) const {
  static const Direction kEighthDifference{0, {1, -8, 28, -56, 70, -56, 28, -8, 1}};
  std::vector<std::vector<double>> outputs;
  for (int k = 1; k <= 9; ++k) outputs.push_back(function_(k * step));
  double noise = 0, size = 0;
  std::vector<double> line(outputs.size());
  for (std::size_t i = 0; i < output_.size(); ++i) {
    std::ranges::transform(outputs, line.begin(), [&](const std::vector<double>& output) { return output[i]; });
    const double difference = kEighthDifference.dot(line);
    if (!std::isfinite(difference) || line.front() == line.back()) continue;
    noise += std::abs(difference);
    size += std::max(std::abs(line.front()), std::abs(line.back()));
  }
  return noise == 0 ? 0 : noise / size / length_of(kEighthDifference.weights);
}

/// A huge output may only seem constant, because it absorbs a short step. So this takes a step that is long enough for
/// a slope of 1e-8 to show in the largest output.
void Differences::find_constant_outputs(double longest_step) {
  double step = longest_step;
  for (const double value : output_) {
    if (std::isfinite(value)) step = std::max(step, std::abs(value) * (kOutputRounding / 1e-8));
  }
  try {
    const std::vector<double> above = function_(step), below = function_(-step);
    for (std::size_t i = 0; i < output_.size(); ++i) constant_[i] = above[i] == output_[i] && below[i] == output_[i];
  } catch (const std::exception&) {
    constant_.assign(output_.size(), false);  // the step has left the function's domain
  }
}

std::vector<Slope> Differences::best_around(double step) {
  find_constant_outputs(step * std::pow(kRungRatio, kLongerRungs));
  std::vector<std::vector<Slope>> ladders(mixes_.size());
  for (int k = -kShorterRungs; k <= kLongerRungs; ++k) {
    try {
      const std::vector<Slope> slopes = at(step * std::pow(kRungRatio, k));
      for (std::size_t m = 0; m < slopes.size(); ++m) ladders[m].push_back(slopes[m]);
    } catch (const std::exception&) {
      if (k <= 0) throw;
      break;  // the step has left the function's domain
    }
  }
  std::vector<Slope> slopes;
  slopes.reserve(ladders.size());
  for (const std::vector<Slope>& ladder : ladders) slopes.push_back(best_rung(ladder));
  return slopes;
}

}  // namespace norma::detail
