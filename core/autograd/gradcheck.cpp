// Compares u·(J v) from backward with central differences. A small problem takes every pair of unit vectors for
// u and v, which is the whole Jacobian. A large one takes Gaussian directions of unit length.
#include <algorithm>
#include <cmath>
#include <limits>
#include <norma/autograd.hpp>
#include <norma/create.hpp>
#include <norma/gradcheck.hpp>
#include <numeric>
#include <ostream>
#include <random>

#include "core/tensor/tensor_impl.hpp"

namespace norma {
namespace {

using std::int64_t;
using Values = std::vector<double>;

constexpr int64_t kFullJacobianLimit = 256;  // elements, of the output and of all inputs together
constexpr int kProbes = 4;

struct Variable {
  std::string name;
  Tensor tensor;
  Values values;
};

struct Comparison {
  double analytic = 0, numeric = 0;
  double share = 0;  // of the tolerance
};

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
    output_ = output.to_vector<double>();
    int64_t elements = 0;
    for (const Variable& variable : variables_) elements += std::ssize(variable.values);
    if (std::max(elements, std::ssize(output_)) <= kFullJacobianLimit) {
      check_jacobian();
    } else {
      for (int probe = 0; probe < kProbes; ++probe) check_probe();
    }
    rewind_random_states();
    return report_;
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

  /// The gradient of u·output for each variable. One that gets none counts as zero.
  std::vector<Values> backward(const Values& u) {
    std::vector<Tensor> leaves;
    for (const Variable& variable : variables_) leaves.push_back(variable.tensor);
    Tape tape(leaves);
    const Tensor output = call();
    if (output.requires_grad()) tape.backward(output, from_vector(u, output.shape()).to(output.device()));
    std::vector<Values> grads;
    for (Tensor& leaf : leaves) {
      grads.push_back(leaf.grad().defined() ? leaf.grad().to_vector<double>() : Values(leaf.numel()));
      leaf.zero_grad();
    }
    return grads;
  }

  /// J v, by central differences.
  Values slope(Variable& variable, const Values& v) const {
    const auto assign = [&](double step) {
      Values moved = variable.values;
      for (std::size_t i = 0; i < v.size(); ++i) moved[i] += step * v[i];
      variable.tensor.copy_from(from_vector(moved, variable.tensor.shape()));
    };
    assign(options_.step);
    Values result = call().to_vector<double>();
    assign(-options_.step);
    const Values below = call().to_vector<double>();
    assign(0);
    for (std::size_t i = 0; i < result.size(); ++i) result[i] = (result[i] - below.at(i)) / (2 * options_.step);
    return result;
  }

  /// `output_size` is |u ⊙ y|. The rounding of y is the only allowance for a problem's size.
  Comparison compare(double analytic, double numeric, double output_size) const {
    const double rounding = 8 * std::numeric_limits<double>::epsilon() * output_size / options_.step;
    const double error = std::abs(analytic - numeric);
    const double share = error == 0 ? 0 : error / (options_.atol + options_.rtol * std::abs(numeric) + rounding);
    return {analytic, numeric, std::isnan(share) ? std::numeric_limits<double>::infinity() : share};
  }

  bool is_worst(const Comparison& comparison) const {
    return report_.message.empty() || comparison.share > report_.worst;
  }

  void report(double share, const std::string& place, const Comparison& shown) {
    report_ = {share, fmt::format("{}: analytic {:.9g}, numeric {:.9g}", place, shown.analytic, shown.numeric)};
  }

  static Values unit_vector(std::size_t size, std::size_t index) {
    Values values(size);
    values[index] = 1;
    return values;
  }

  void check_jacobian() {
    std::vector<std::vector<Values>> rows;
    for (std::size_t out = 0; out < output_.size(); ++out) rows.push_back(backward(unit_vector(output_.size(), out)));
    for (std::size_t k = 0; k < variables_.size(); ++k) {
      Variable& variable = variables_[k];
      for (int64_t in = 0; in < std::ssize(variable.values); ++in) {
        const Values column = slope(variable, unit_vector(variable.values.size(), in));
        for (int64_t out = 0; out < std::ssize(output_); ++out) {
          const Comparison comparison = compare(rows[out][k][in], column[out], std::abs(output_[out]));
          if (!is_worst(comparison)) continue;
          report(comparison.share,
                 fmt::format("{}, element {}, for output element {}", variable.name,
                             index_text(in, variable.tensor.shape()), index_text(out, output_shape_)),
                 comparison);
        }
      }
    }
  }

  Values direction(std::size_t size) {
    Values values(size);
    std::normal_distribution<double> normal;
    for (double& value : values) value = normal(random_);
    const double length = std::sqrt(dot(values, values));
    for (double& value : values) value /= length;
    return values;
  }

  static double dot(const Values& a, const Values& b) { return std::inner_product(a.begin(), a.end(), b.begin(), 0.0); }

  void check_probe() {
    const Values u = direction(output_.size());
    Values weighted(u.size());
    std::transform(u.begin(), u.end(), output_.begin(), weighted.begin(), std::multiplies<>());
    const double output_size = std::sqrt(dot(weighted, weighted));
    const std::vector<Values> grads = backward(u);
    for (std::size_t k = 0; k < variables_.size(); ++k) {
      Variable& variable = variables_[k];
      const auto along = [&](const Values& v) {
        return compare(dot(grads[k], v), dot(u, slope(variable, v)), output_size);
      };
      const Values v = direction(variable.values.size());
      const Comparison whole = along(v);
      if (v.empty() || !is_worst(whole)) continue;
      if (whole.share <= 1) {
        report(whole.share, variable.name + ", along a random direction", whole);
        continue;
      }
      const int64_t element = locate(v, along);
      report(whole.share,
             fmt::format("{}, element {}, for a random mix of the outputs", variable.name,
                         index_text(element, variable.tensor.shape())),
             along(unit_vector(v.size(), element)));
    }
  }

  /// Narrows a direction that fails down to one element, by keeping the half that fails more.
  static int64_t locate(const Values& v, const std::function<Comparison(const Values&)>& along) {
    const auto error_in = [&](int64_t first, int64_t last) {
      Values part(v.size());
      std::copy(v.begin() + first, v.begin() + last, part.begin() + first);
      return along(part).share;
    };
    int64_t first = 0;
    int64_t last = std::ssize(v);
    while (last - first > 1) {
      const int64_t middle = (first + last) / 2;
      (error_in(first, middle) >= error_in(middle, last) ? last : first) = middle;
    }
    return first;
  }

  const detail::TensorFunction& function_;
  std::vector<Tensor> inputs_;
  std::vector<Variable> variables_;
  GradcheckOptions options_;
  std::vector<std::pair<Device, Tensor>> random_states_;
  std::mt19937_64 random_;  // its own, with a fixed seed: a check repeats, and moves no state of the user's
  Shape output_shape_;
  Values output_;
  GradcheckReport report_;
};

}  // namespace

GradcheckReport detail::check_gradients(const TensorFunction& function, const std::vector<Tensor>& inputs,
                                        const StateDict& parameters, const GradcheckOptions& options) {
  if (!(options.step > 0 && options.atol >= 0 && options.rtol >= 0)) {
    fail("gradcheck: got step {}, atol {} and rtol {}, but needs a step above 0 and tolerances of 0 or more",
         options.step, options.atol, options.rtol);
  }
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
  return Checker(function, std::move(copies), std::move(variables), options).run();
}

std::ostream& operator<<(std::ostream& out, const GradcheckReport& report) {
  return out << fmt::format("gradcheck {} at {:.3g} of its tolerance{}{}", report ? "passed" : "failed", report.worst,
                            report.message.empty() ? "" : "; ", report.message);
}

}  // namespace norma
