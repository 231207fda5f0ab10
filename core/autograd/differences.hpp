// Numeric derivatives that know how far they can be trusted.
#pragma once

#include <cstddef>
#include <functional>
#include <limits>
#include <vector>

namespace norma::detail {

/// A vector that is zero outside `weights`, which start at its element `first`.
struct Direction {
  std::size_t first = 0;
  std::vector<double> weights;

  /// An element whose weight is zero adds nothing, even if it is not finite.
  double dot(const std::vector<double>& values) const;
  /// The length of the vector of the dot product's terms.
  double spread(const std::vector<double>& values) const;
};

/// The Euclidean length, without overflow in the squares.
double length_of(const std::vector<double>& values);

/// A derivative by central differences.
struct Slope {
  double value = std::numeric_limits<double>::quiet_NaN();
  double uncertainty = std::numeric_limits<double>::infinity();
  double step = 0;
  double bend = 0;    // half the gap between the slopes on the two sides, which is large at a kink
  double unseen = 0;  // if no output has moved, the largest slope that their rounding could hide
};

/// The derivatives at t = 0 of several weighted sums of the outputs y(t).
class Differences {
 public:
  using Function = std::function<std::vector<double>(double t)>;

  /// `output` is y(0), and each of `mixes` has the weights of one sum.
  Differences(Function function, const std::vector<double>& output, const std::vector<Direction>& mixes)
      : function_(std::move(function)), output_(output), mixes_(mixes) {}

  /// From two calls. The uncertainty is that of the outputs' rounding alone.
  std::vector<Slope> at(double step) const;
  /// From a ladder of steps around `step`. Each sum gets the step at which it is the least uncertain.
  std::vector<Slope> best_around(double step);
  /// The noise in the finite outputs, as a share of their size. It takes nine steps to one side.
  double noise(double step) const;

 private:
  void find_constant_outputs(double longest_step);

  Function function_;
  const std::vector<double>& output_;
  const std::vector<Direction>& mixes_;
  std::vector<bool> constant_ = std::vector<bool>(output_.size());
};

}  // namespace norma::detail
