// Compares u·(J v) from backward with central differences, for each pair of a mix u of the outputs and a direction v of
// one variable. A small problem takes every unit vector for u and v, which is the whole Jacobian. A large one takes
// Gaussian directions.
#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <map>
#include <norma/autograd.hpp>
#include <norma/create.hpp>
#include <norma/gradcheck.hpp>
#include <norma/ops.hpp>
#include <ostream>
#include <random>
#include <tuple>

#include "core/autograd/differences.hpp"
#include "core/autograd/tape.hpp"
#include "core/tensor/random.hpp"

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
/// A check that meets a kink starts again this many steps away, a few times.
constexpr double kNudge = 100;
constexpr int kMostNudges = 3;
/// Rounding to f32 leaves a noise of about 2e-8 of a value. Less of it reaches the result from a small branch.
constexpr double kLeastNoiseOfF32 = 3e-10, kMostNoiseOfF32 = 1e-4;

struct Variable {
  std::string name;
  Tensor tensor;
  Values values;
  std::vector<Values> grads;  // for each mix
  Values typical_grads;       // their root mean squares
};

std::vector<Tensor> tensors_of(const std::vector<Variable>& variables) {
  std::vector<Tensor> tensors(variables.size());
  std::ranges::transform(variables, tensors.begin(), &Variable::tensor);
  return tensors;
}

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

GradcheckReport failure(std::string message) { return {std::numeric_limits<double>::infinity(), std::move(message)}; }
GradcheckReport refusal(const std::string& cause) { return failure("cannot tell, because " + cause); }

/// Whether the values differ by more than another order of their sums can explain.
bool differ(const Values& a, const Values& b) {
  double largest = 0;
  for (const double value : a) largest = std::isfinite(value) ? std::max(largest, std::abs(value)) : largest;
  return !std::ranges::equal(a, b, [&](double x, double y) { return !(std::abs(x - y) > 1e-13 * largest); });
}

class Checker {
 public:
  Checker(const detail::TensorFunction& function, std::vector<Tensor> inputs, std::vector<Variable> variables,
          const detail::CheckedLayer* layer, const GradcheckOptions& options)
      : function_(function),
        inputs_(std::move(inputs)),
        variables_(std::move(variables)),
        layer_(layer),
        options_(options) {}

  GradcheckReport run() {
    const NoGrad paused;
    if (const Tensor leaf = layer_ != nullptr ? unlisted_leaf() : Tensor(); leaf.defined()) {
      return failure(fmt::format(
          "the result depends on a leaf, {} {}, that visit does not list, so it is neither trained nor saved; list it, "
          "or call set_requires_grad(false) on it",
          leaf.dtype(), leaf.shape()));
    }
    start();
    const std::string drift = cause_of_drift();
    GradcheckReport report = check();
    if (!report && !drift.empty()) return refusal(drift);
    // Of many inputs to a ReLU or a max, one may lie at its kink by chance.
    for (int nudges = 0; nudges < kMostNudges && worst_.verdict == Verdict::not_smooth; ++nudges) {
      for (Variable& variable : variables_) move(variable, in_proportion(variable, 1), kNudge * options_.step);
      start();
      report = check();
    }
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
  /// Every call draws the same random numbers, so a function such as dropout can be checked.
  Tensor call() const {
    const detail::Setting same = draws_.start();
    Tensor output = function_(inputs_);
    detail::require_defined("gradcheck", "the result", output);
    if (output.dtype() != DType::f64) {
      fail("gradcheck: the result is {} for f64 input, but needs f64; compute in the dtype of the input",
           output.dtype());
    }
    return output;
  }

  /// Takes the variables' present values as the point to check at.
  void start() {
    const Tensor output = call();
    output_shape_ = output.shape();
    output_device_ = output.device();
    output_ = output.to_vector<double>();
    for (Variable& each : variables_) each = {each.name, each.tensor, each.tensor.to_vector<double>()};
    mixes_.clear();
    worst_ = {};
    worst_variable_ = nullptr;
  }

  /// A Gaussian direction in which each element's deviation is its own size, up to `most`.
  Direction in_proportion(const Variable& variable, double most = std::numeric_limits<double>::infinity()) {
    Direction v{0, variable.values};
    std::normal_distribution<double> normal;
    for (double& x : v.weights) x = std::isfinite(x) ? std::min(std::abs(x), most) * normal(random_) : 0;
    return v;
  }

  Tensor unlisted_leaf() const {
    const Tape tape;
    const std::vector<Tensor> unlisted = detail::recording_tape()->other_leaves_of(call(), tensors_of(variables_));
    return unlisted.empty() ? Tensor() : unlisted[0];
  }

  /// Why a second call has another result than the first, or nothing if it has the same.
  std::string cause_of_drift() const {
    const auto buffers = [&] { return layer_ != nullptr ? layer_->buffers() : StateDict(); };
    std::map<std::string, Values> before;
    for (const auto& [name, buffer] : buffers()) before[name] = buffer.to_vector<double>();
    if (!differ(output_, call().to_vector<double>())) return {};
    std::vector<std::string> changed;
    for (const auto& [name, buffer] : buffers()) {
      if (differ(before[name], buffer.to_vector<double>())) changed.push_back(fmt::format("{:?}", name));
    }
    if (changed.empty()) return "the result changes between calls with the same input; keep the function's state fixed";
    return fmt::format(
        "the result changes between calls, and so does the buffer {}; keep that fixed, as with train(false)",
        fmt::join(changed, " and "));
  }

  GradcheckReport check() {
    if (output_.empty()) return {};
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
    Tape tape(tensors_of(variables_));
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

  /// It leaves the variable where it has last moved it to.
  detail::Differences differences_along(Variable& variable, const Direction& v) const {
    const auto output_at = [&, this](double distance) {
      move(variable, v, distance);
      const Tensor output = call();
      if (output.shape() != output_shape_) {
        fail("gradcheck: the result has shape {} after a step, but needs to keep {}", output.shape(), output_shape_);
      }
      return output.to_vector<double>();
    };
    return {output_at, output_, mixes_};
  }

  /// One comparison for each mix, at `step` or, if `search`, at the best step around it.
  std::vector<Comparison> compare(Variable& variable, Direction v, double step, bool search) const {
    for (std::size_t i = 0; i < v.weights.size(); ++i) v.weights[i] *= stride(variable.values[v.first + i]);
    detail::Differences differences = differences_along(variable, v);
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
  auto badness(const Comparison& c) const {
    return std::tuple(c.verdict, c.verdict != Verdict::agrees && c.mix < single_outputs_, c.share);
  }

  Comparison worst_of(const std::vector<Comparison>& comparisons) const {
    return std::ranges::max(comparisons, {}, [&](const Comparison& c) { return badness(c); });
  }

  void check_along(Variable& variable, const Direction& v) {
    Comparison found = worst_of(compare(variable, v, options_.step, false));
    // The search is dear, so once the gradient is known to be wrong, it is only for what looks worse still.
    if (found.verdict != Verdict::agrees && (worst_.verdict != Verdict::differs || badness(found) > badness(worst_))) {
      found = worst_of(compare(variable, v, options_.step, true));
    }
    if (worst_variable_ != nullptr && !(badness(found) > badness(worst_))) return;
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

  /// It moves the variable by a few millionths of itself, which is many roundings of f32. A kink looks like noise too,
  /// but not on both sides.
  bool has_noise_of_f32(Variable& variable) {
    const Direction v = in_proportion(variable);
    const detail::Differences differences = differences_along(variable, v);
    const auto on_both_sides = [&](double step) { return std::min(differences.noise(step), differences.noise(-step)); };
    double noise = on_both_sides(1e-6);
    if (noise == 0) noise = on_both_sides(1e-4);  // the rounding of a mean has absorbed the shorter steps
    move(variable, {}, 0);
    return noise > kLeastNoiseOfF32 && noise < kMostNoiseOfF32;
  }

  GradcheckReport describe_worst() {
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
    if (worst_.verdict != Verdict::agrees && has_noise_of_f32(variable)) {
      message +=
          "; cannot tell, because the result has the noise of a function that narrows to f32; compute in the dtype of "
          "the input";
    } else if (worst_.verdict == Verdict::too_uncertain) {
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
  const detail::CheckedLayer* layer_;
  GradcheckOptions options_;
  mutable detail::Draws draws_;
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
  const std::vector<Tensor> leaves = tensors_of(variables);
  variables.push_back({"dy", dy.set_requires_grad()});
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
  GradcheckReport report = Checker(gradients, inputs, std::move(variables), nullptr, options).run();
  report.message = "second order, where the output is all gradients in a row: " + report.message;
  return report;
}

/// Gives each element a value of its own, because a factor of 1 or a term of 0 hides a mistake. Each keeps its sign,
/// and none grows but those near 0, so that a variance or a probability stays one.
void perturb(Tensor parameter, double most, std::mt19937_64& random) {
  constexpr double kNearZero = 1e-3;
  Values values = parameter.to_vector<double>();
  double size = root_mean_square(values);
  // As for a weight that starts at random, the size of one that starts at 0 goes with its number of inputs.
  if (!(size > kNearZero)) size = parameter.rank() < 2 ? 1 : 1 / std::sqrt(parameter.shape().with(0, 1).numel());
  std::uniform_real_distribution<double> shares(most / 5, most);
  for (double& value : values) {
    const double share = shares(random);
    value = std::abs(value) <= kNearZero * size ? std::copysign(share * size, value) : value * (1 - share);
  }
  parameter.copy_from(from_vector(values, parameter.shape()));
}

/// Whether a buffer is all ones or all zeros, as running statistics start. Any other may have a structure to keep.
bool is_untouched(const Tensor& buffer) {
  const Values values = buffer.to_vector<double>();
  return is_floating(buffer.dtype()) && (values == Values(values.size(), 0) || values == Values(values.size(), 1));
}

GradcheckReport worse_of(const GradcheckReport& first, const GradcheckReport& second) {
  return second.worst <= first.worst ? first : second;
}

}  // namespace

GradcheckReport detail::check_gradients(const TensorFunction& function, const std::vector<Tensor>& inputs,
                                        const CheckedLayer* layer, const GradcheckOptions& options) {
  if (!(options.step > 0 && options.atol >= 0 && options.rtol >= 0)) {
    fail("gradcheck: got step {}, atol {} and rtol {}, but needs a step above 0 and tolerances of 0 or more",
         options.step, options.atol, options.rtol);
  }
  if (options.order != 1 && options.order != 2) fail("gradcheck: got order {}, but needs 1 or 2", options.order);
  if (!(options.perturbation >= 0 && options.perturbation < 1)) {
    fail("gradcheck: got perturbation {}, but needs it in [0, 1)", options.perturbation);
  }
  std::vector<Tensor> copies = inputs;
  std::vector<Variable> variables;
  for (std::size_t i = 0; i < copies.size(); ++i) {
    if (!copies[i].defined() || !is_floating(copies[i].dtype())) continue;
    copies[i] = copy_of(copies[i], {DType::f64, copies[i].device()}).set_requires_grad();
    variables.push_back({fmt::format("input {}", i), copies[i]});
  }
  const StateDict parameters = layer != nullptr ? layer->parameters : StateDict();
  for (const auto& [name, parameter] : parameters) variables.push_back({"parameter " + name, parameter});
  if (variables.empty()) fail("gradcheck: got no floating-point input or parameter, but needs one to check");
  const auto check = [&] {
    Checker checker(function, copies, variables, layer, options);
    GradcheckReport first = checker.run();
    if (options.order == 1 || !first) return first;
    return worse_of(first, check_second_order(function, copies, variables, checker.random_dy(), options));
  };
  GradcheckReport as_given = check();
  if (!as_given || layer == nullptr || options.perturbation == 0) return as_given;
  StateDict moved = layer->buffers();
  std::erase_if(moved, [](const auto& entry) { return !is_untouched(entry.second); });
  moved.insert(parameters.begin(), parameters.end());
  if (moved.empty()) return as_given;
  std::mt19937_64 random;
  for (const auto& [name, tensor] : moved) perturb(tensor, options.perturbation, random);
  GradcheckReport perturbed = check();
  perturbed.message = "with perturbed parameters, " + perturbed.message;
  return worse_of(as_given, perturbed);
}

std::ostream& operator<<(std::ostream& out, const GradcheckReport& report) {
  return out << fmt::format("gradcheck {} at {:.3g} of its tolerance{}{}", report ? "passed" : "failed", report.worst,
                            report.message.empty() ? "" : "; ", report.message);
}

}  // namespace norma
