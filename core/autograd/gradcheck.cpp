// Compares u·(J v) from backward with central differences, for each pair of a mix u of the outputs and a direction v of
// one variable. A small problem takes every unit vector for u and v, which is the whole Jacobian. A large one takes
// Gaussian directions.
#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <norma/autograd.hpp>
#include <norma/create.hpp>
#include <norma/gradcheck.hpp>
#include <norma/ops.hpp>
#include <ostream>
#include <random>
#include <tuple>

#include "core/autograd/differences.hpp"
#include "core/autograd/tape.hpp"

namespace norma {
namespace {

using detail::Direction;
using detail::length_of;
using detail::Slope;
using std::int64_t;
using Values = std::vector<double>;

constexpr int64_t kFullJacobianLimit = 256;  // elements, of the output and of all inputs together
constexpr int kProbes = 4;
/// The lengths of the random mixes. They have both signs and are not 1, which a backward that ignores dy would survive.
constexpr std::array kMixLengths = {-1.7, 0.6, 1.3, -0.8};
/// The step grows with an element that is larger than this, whose rounding would swallow it.
constexpr double kLargeElement = 1e5;
/// A numeric value says nothing if its uncertainty is above this many tolerances of a typical derivative.
constexpr double kMostUncertainty = 30;

struct Variable {
  std::string name;
  Tensor tensor;
  Values values;
  std::vector<Values> grads;  // for each mix
  Values typical_grads;       // their root mean squares
};

/// From the best to the worst.
enum class Verdict { agrees, too_uncertain, not_smooth, not_finite, differs };

struct Comparison {
  Verdict verdict = Verdict::agrees;
  double share = 0;  // of the tolerance
  double analytic = 0;
  Slope numeric;
  std::size_t mix = 0;
};

double root_mean_square(const Values& values) {
  return values.empty() ? 0 : length_of(values) / std::sqrt(static_cast<double>(values.size()));
}

std::string index_text(int64_t flat, const Shape& shape) {
  std::vector<int64_t> index(shape.rank());
  for (int axis = shape.rank() - 1; axis >= 0; flat /= shape[axis--]) index[axis] = flat % shape[axis];
  return fmt::format("{}", index);
}

class Checker {
 public:
  Checker(const detail::TensorFunction& function, std::vector<Tensor> inputs, std::vector<Variable> variables,
          const GradcheckOptions& options)
      : function_(function), inputs_(std::move(inputs)), variables_(std::move(variables)), options_(options) {
    for (const Device device : {Device::cpu(), variables_[0].tensor.device()}) {
      random_states_.emplace_back(device, rng_state(device));
    }
  }

  GradcheckReport run() {
    const NoGrad paused;
    const Tensor output = call();
    output_shape_ = output.shape();
    output_device_ = output.device();
    output_ = output.to_vector<double>();
    GradcheckReport report = check();
    rewind_random_states();
    return report;
  }

  /// A Gaussian tensor like the output that `run` has seen.
  Tensor random_dy() {
    Values dy(output_.size());
    std::normal_distribution<double> normal;
    for (double& value : dy) value = normal(random_);
    return from_vector(dy, output_shape_).to(output_device_);
  }

 private:
  void rewind_random_states() const {
    for (const auto& [device, state] : random_states_) set_rng_state(device, state);
  }

  /// Every call draws the same random numbers, so a function such as dropout can be checked.
  Tensor call() const {
    rewind_random_states();
    Tensor output = function_(inputs_);
    detail::require_defined("gradcheck", "the result", output);
    if (output.dtype() != DType::f64) fail("gradcheck: the result is {} for f64 input, but needs f64", output.dtype());
    return output;
  }

  GradcheckReport check() {
    if (output_.empty()) return {};
    const auto refusal = [](const std::string& cause) {
      return GradcheckReport{std::numeric_limits<double>::infinity(), "cannot tell, because " + cause};
    };
    const auto nan = std::find_if(output_.begin(), output_.end(), [](double y) { return std::isnan(y); });
    if (nan != output_.end()) {
      return refusal(fmt::format("output element {} is NaN; choose inputs in the function's domain",
                                 index_text(nan - output_.begin(), output_shape_)));
    }
    if (std::all_of(output_.begin(), output_.end(), [](double y) { return std::isinf(y); })) {
      return refusal("every output is infinite; choose inputs that give a finite one");
    }

    int64_t elements = 0;
    for (const Variable& variable : variables_) elements += std::ssize(variable.values);
    const bool whole_jacobian = std::max(elements, std::ssize(output_)) <= kFullJacobianLimit;
    choose_mixes(whole_jacobian);
    for (const Direction& mix : mixes_) backward(mix);
    for (Variable& variable : variables_) {
      const std::size_t size = variable.values.size();
      for (std::size_t i = 0; size > 0 && i < (whole_jacobian ? size : kProbes); ++i) {
        check_along(variable, whole_jacobian ? Direction{i, {1}} : Direction{0, gaussian(Values(size, 1), 1)});
      }
    }
    return worst_variable_ != nullptr ? describe_worst() : GradcheckReport();
  }

  /// A vector of the given length, whose elements are normal with deviations in the proportions of `spreads`.
  Values gaussian(Values spreads, double length) {
    std::normal_distribution<double> normal;
    for (double& value : spreads) value *= normal(random_);
    // The first element has the sign of `length`, so that a scalar gets each sign.
    const double factor = length / std::copysign(length_of(spreads), spreads[0]);
    for (double& value : spreads) value *= factor;
    return spreads;
  }

  /// An infinite output, such as a masked logit, has no derivative and gets no weight. Every other random mix gives
  /// large outputs less weight, so that they do not hide the errors of small ones.
  void choose_mixes(bool each_output) {
    double smallest = std::numeric_limits<double>::infinity();
    for (const double y : output_) smallest = std::min(smallest, std::max(1.0, std::abs(y)));
    Values even(output_.size()), balanced(output_.size());
    for (std::size_t i = 0; i < output_.size(); ++i) {
      if (std::isinf(output_[i])) continue;
      even[i] = 1;
      balanced[i] = smallest / std::max(1.0, std::abs(output_[i]));
      if (each_output) mixes_.push_back({i, {1}});
    }
    single_outputs_ = mixes_.size();
    for (std::size_t i = 0; i < kMixLengths.size(); ++i) {
      mixes_.push_back({0, gaussian(i % 2 == 0 ? even : balanced, kMixLengths[i])});
    }
  }

  /// Gives each variable its gradient of mix·output. One that gets none counts as zero.
  void backward(const Direction& mix) {
    Values dy(output_.size());
    for (std::size_t i = 0; i < mix.weights.size(); ++i) dy[mix.first + i] = mix.weights[i];
    std::vector<Tensor> leaves;
    leaves.reserve(variables_.size());
    for (const Variable& variable : variables_) leaves.push_back(variable.tensor);
    Tape tape(leaves);
    const Tensor output = call();
    if (output.requires_grad()) tape.backward(output, from_vector(dy, output.shape()).to(output.device()));
    for (Variable& variable : variables_) {
      const Tensor grad = variable.tensor.grad();
      variable.grads.push_back(grad.defined() ? grad.to_vector<double>() : Values(variable.values.size()));
      variable.typical_grads.push_back(root_mean_square(variable.grads.back()));
      variable.tensor.zero_grad();
    }
  }

  /// How many steps an element moves by. One that is not finite cannot move.
  static double stride(double element) {
    return std::isfinite(element) ? std::max(1.0, std::abs(element) / kLargeElement) : 0;
  }

  static void move(Variable& variable, const Direction& v, double distance) {
    Values moved = variable.values;
    for (std::size_t i = 0; i < v.weights.size(); ++i) moved[v.first + i] += distance * v.weights[i];
    variable.tensor.copy_from(from_vector(moved, variable.tensor.shape()));
  }

  /// One comparison for each mix, at `step` or, if `search`, at the best step around it.
  std::vector<Comparison> compare(Variable& variable, Direction v, double step, bool search) const {
    for (std::size_t i = 0; i < v.weights.size(); ++i) v.weights[i] *= stride(variable.values[v.first + i]);
    const auto output_at = [&](double distance) {
      move(variable, v, distance);
      const Tensor output = call();
      if (output.shape() != output_shape_) {
        fail("gradcheck: the result has shape {} after a step, but needs to keep {}", output.shape(), output_shape_);
      }
      return output.to_vector<double>();
    };
    detail::Differences differences(output_at, output_, mixes_);
    const std::vector<Slope> slopes = search ? differences.best_around(step) : differences.at(step);
    move(variable, {}, 0);

    Values analytic(mixes_.size());
    for (std::size_t m = 0; m < mixes_.size(); ++m) analytic[m] = v.dot(variable.grads[m]);
    // A derivative may be small by chance, so its row and its column of the Jacobian say what is typical.
    const double column = root_mean_square(analytic), length = length_of(v.weights);
    std::vector<Comparison> comparisons(mixes_.size());
    for (std::size_t m = 0; m < mixes_.size(); ++m) {
      comparisons[m] = judge(analytic[m], slopes[m], std::min(column, variable.typical_grads[m] * length));
      comparisons[m].mix = m;
    }
    return comparisons;
  }

  Comparison judge(double analytic, const Slope& numeric, double typical) const {
    constexpr double kInfinity = std::numeric_limits<double>::infinity();
    if (!std::isfinite(numeric.value)) return {Verdict::not_finite, kInfinity, analytic, numeric};
    if (!std::isfinite(analytic)) return {Verdict::differs, kInfinity, analytic, numeric};
    const double error = std::abs(analytic - numeric.value);
    const double tolerance = options_.atol + options_.rtol * std::abs(numeric.value) + numeric.uncertainty;
    if (error > tolerance) {
      if (error <= numeric.unseen) return {Verdict::too_uncertain, error / tolerance, analytic, numeric};
      return {error <= 4 * numeric.bend ? Verdict::not_smooth : Verdict::differs, error / tolerance, analytic, numeric};
    }
    // Tolerances below the defaults ask for a closer match, and not for more than differences can give.
    const GradcheckOptions usual;
    const double limit =
        kMostUncertainty * (std::max(options_.atol, usual.atol) +
                            std::max(options_.rtol, usual.rtol) * std::max(std::abs(numeric.value), typical));
    if (numeric.uncertainty > limit) return {Verdict::too_uncertain, numeric.uncertainty / limit, analytic, numeric};
    return {Verdict::agrees, error == 0 ? 0 : error / tolerance, analytic, numeric};
  }

  /// Among failures of one kind, that of a single output says more than that of a mix.
  bool is_worse(const Comparison& a, const Comparison& b) const {
    const auto rank = [&](const Comparison& c) {
      return std::tuple(c.verdict, c.verdict != Verdict::agrees && c.mix < single_outputs_, c.share);
    };
    return rank(a) > rank(b);
  }

  Comparison worst_of(const std::vector<Comparison>& comparisons) const {
    return *std::min_element(comparisons.begin(), comparisons.end(),
                             [&](const Comparison& a, const Comparison& b) { return is_worse(a, b); });
  }

  void check_along(Variable& variable, const Direction& v) {
    Comparison found = worst_of(compare(variable, v, options_.step, false));
    // The search is dear, so once the gradient is known to be wrong, it is only for what looks worse still.
    if (found.verdict != Verdict::agrees && (worst_.verdict != Verdict::differs || is_worse(found, worst_))) {
      found = worst_of(compare(variable, v, options_.step, true));
    }
    if (worst_variable_ != nullptr && !is_worse(found, worst_)) return;
    worst_ = found;
    worst_variable_ = &variable;
    worst_direction_ = v;
  }

  /// Narrows the worst direction down to one element, by keeping the half that fails more.
  Direction locate() const {
    const auto share_of = [&](const Direction& part) {
      const Comparison found = compare(*worst_variable_, part, worst_.numeric.step, false)[worst_.mix];
      return found.verdict == Verdict::too_uncertain ? 0 : found.share;
    };
    Direction v = worst_direction_;
    while (v.weights.size() > 1) {
      const auto middle = v.weights.begin() + std::ssize(v.weights) / 2;
      const Direction front{v.first, {v.weights.begin(), middle}};
      const Direction back{v.first + front.weights.size(), {middle, v.weights.end()}};
      v = share_of(front) >= share_of(back) ? front : back;
    }
    return {v.first, {1}};
  }

  std::string mix_text(std::size_t mix) const {
    if (mix < single_outputs_) {
      return "output element " + index_text(static_cast<int64_t>(mixes_[mix].first), output_shape_);
    }
    return output_.size() == 1 ? fmt::format("dy = {:.3g}", mixes_[mix].weights[0]) : "a random mix of the outputs";
  }

  GradcheckReport describe_worst() const {
    Variable& variable = *worst_variable_;
    Direction v = worst_direction_;
    Comparison shown = worst_;
    if (worst_.verdict == Verdict::differs && v.weights.size() > 1) {
      v = locate();
      shown = compare(variable, v, options_.step, true)[worst_.mix];
    }
    std::string place = "along a random direction";
    double unit = 1;
    if (v.weights.size() == 1) {
      place = fmt::format("element {}, for {}", index_text(static_cast<int64_t>(v.first), variable.tensor.shape()),
                          mix_text(shown.mix));
      unit = std::max(1.0, stride(variable.values[v.first]));
    }
    std::string message = fmt::format("{}, {}: analytic {:.9g}, numeric {:.9g}", variable.name, place,
                                      shown.analytic / unit, shown.numeric.value / unit);
    if (worst_.verdict == Verdict::too_uncertain) {
      message += fmt::format(
          "; cannot tell, because the numeric value is uncertain by {:.3g}; take large offsets out of the "
          "function, or raise atol or rtol",
          std::max(shown.numeric.uncertainty, shown.numeric.unseen) / unit);
    } else if (worst_.verdict == Verdict::not_smooth) {
      message += "; cannot tell, because the function has a kink within a step; move the input away from it";
    } else if (worst_.verdict == Verdict::not_finite) {
      message += "; cannot tell, because a step meets an output that is not finite; move the input away from it";
    }
    return {worst_.share, message};
  }

  const detail::TensorFunction& function_;
  std::vector<Tensor> inputs_;
  std::vector<Variable> variables_;
  GradcheckOptions options_;
  std::vector<std::pair<Device, Tensor>> random_states_;
  std::mt19937_64 random_;  // its own, with a fixed seed: a check repeats, and moves no state of the user's
  Shape output_shape_;
  Device output_device_;
  Values output_;
  std::vector<Direction> mixes_;
  std::size_t single_outputs_ = 0;  // the first mixes, which are unit vectors
  Comparison worst_;
  Variable* worst_variable_ = nullptr;
  Direction worst_direction_;
};

/// Checks the function that maps the variables and dy to all their gradients, flattened and joined. Its differences
/// come from the usual backward pass and its derivatives from a recorded one, so the two have to agree as well.
GradcheckReport check_second_order(const detail::TensorFunction& function, const std::vector<Tensor>& inputs,
                                   std::vector<Variable> variables, Tensor dy, const GradcheckOptions& options) {
  std::vector<Tensor> leaves(variables.size());
  std::ranges::transform(variables, leaves.begin(), &Variable::tensor);
  variables.push_back({"dy", dy.set_requires_grad(), dy.to_vector<double>()});
  const detail::TensorFunction gradients = [&](const std::vector<Tensor>& values) {
    std::optional<Tape> own;
    if (detail::recording_tape() == nullptr) own.emplace(leaves);
    detail::TapeImpl& tape = *detail::recording_tape();
    const Tensor output = function(values);
    std::vector<Tensor> grads(leaves.size());
    if (output.requires_grad()) grads = tape.backward(output, dy, {.record = !own}, &leaves);
    for (std::size_t i = 0; i < leaves.size(); ++i) {
      grads[i] = grads[i].defined() ? grads[i].reshape(-1).to(dy.device()) : zeros(leaves[i].numel(), dy.options());
    }
    return cat(grads, 0);
  };
  GradcheckReport report = Checker(gradients, inputs, std::move(variables), options).run();
  report.message = "second order, where the output is all gradients in a row: " + report.message;
  return report;
}

}  // namespace

GradcheckReport detail::check_gradients(const TensorFunction& function, const std::vector<Tensor>& inputs,
                                        const StateDict& parameters, const GradcheckOptions& options) {
  if (!(options.step > 0 && options.atol >= 0 && options.rtol >= 0)) {
    fail("gradcheck: got step {}, atol {} and rtol {}, but needs a step above 0 and tolerances of 0 or more",
         options.step, options.atol, options.rtol);
  }
  if (options.order != 1 && options.order != 2) fail("gradcheck: got order {}, but needs 1 or 2", options.order);
  std::vector<Tensor> copies = inputs;
  std::vector<Variable> variables;
  for (std::size_t i = 0; i < copies.size(); ++i) {
    if (!copies[i].defined() || !is_floating(copies[i].dtype())) continue;
    copies[i] = copy_of(copies[i], {DType::f64, copies[i].device()}).set_requires_grad();
    variables.push_back({fmt::format("input {}", i), copies[i], copies[i].to_vector<double>()});
  }
  for (const auto& [name, parameter] : parameters) {
    variables.push_back({"parameter " + name, parameter, parameter.to_vector<double>()});
  }
  if (variables.empty()) fail("gradcheck: got no floating-point input or parameter, but needs one to check");
  Checker checker(function, copies, variables, options);
  GradcheckReport first = checker.run();
  if (options.order == 1 || !first) return first;
  GradcheckReport second = check_second_order(function, copies, std::move(variables), checker.random_dy(), options);
  return second.worst <= first.worst ? first : second;
}

std::ostream& operator<<(std::ostream& out, const GradcheckReport& report) {
  return out << fmt::format("gradcheck {} at {:.3g} of its tolerance{}{}", report ? "passed" : "failed", report.worst,
                            report.message.empty() ? "" : "; ", report.message);
}

}  // namespace norma
