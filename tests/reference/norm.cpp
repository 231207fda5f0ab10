#include "tests/reference/norm.hpp"

#include <algorithm>
#include <cmath>

namespace reference {
namespace {

// Sums are wider than f64, so that they are a reference for f64 too, and squares of 1e300 do not overflow.
using Real = long double;

struct Statistics {
  Real count = 0, mean = 0, r = 0;
  bool at_clamp = false;
};

Statistics measure(const Formula& formula, const std::vector<Element>& group) {
  Statistics s;
  const auto first = std::find_if(group.begin(), group.end(), [](const Element& e) { return !e.padded; });
  if (first == group.end()) return s;
  Real offsets = 0;
  for (const Element& e : group) {
    if (e.padded) continue;
    s.count += 1;
    offsets += Real(e.x) - first->x;
  }
  if (formula.centred) s.mean = first->x + offsets / s.count;
  Real squares = 0;
  for (const Element& e : group) squares += e.padded ? 0 : (e.x - s.mean) * (e.x - s.mean);
  s.at_clamp = formula.clamped && std::sqrt(squares) < formula.eps;
  const Real divisor = formula.clamped ? std::max<Real>(std::sqrt(squares), formula.eps)
                                       : std::sqrt(squares / (formula.averaged ? s.count : 1) + formula.eps);
  s.r = divisor == 0 ? 0 : 1 / divisor;
  return s;
}

}  // namespace

void normalise(const Formula& formula, std::vector<Element>& group) {
  const Statistics s = measure(formula, group);
  const auto count = static_cast<double>(std::max<Real>(s.count, 1));
  const double unit = formula.averaged ? 1 : 1 / std::sqrt(count);  // the usual size of x̂
  const auto normal_of = [&](const Element& e) {
    return s.count == 0 || (e.padded && formula.zero_padding) ? 0 : static_cast<double>((e.x - s.mean) * s.r);
  };
  const auto backward_normal_of = [&](const Element& e) {
    if (e.padded && e.dy == 0) return 0.0;  // whatever the padding holds
    return formula.from_output ? (e.rounded_y - e.bias) / e.weight : normal_of(e);
  };

  Real sum_g = 0, sum_g_normal = 0, valid_g_squares = 0, padded_g = 0;
  for (Element& e : group) {
    const double z = normal_of(e) * e.weight + e.bias;
    const double z_size = std::abs(e.weight) * (unit + std::abs(normal_of(e))) + std::abs(e.bias);
    Value dy{e.dy, std::abs(e.dy)};
    e.y = {z, z_size};
    if (formula.silu) {
      const double sigmoid = 1 / (1 + std::exp(-z));
      e.y.value = z * sigmoid;
      // Below z = -87 the sigmoid is not a normal f32, so its error there is absolute: 1e-5 of this size.
      const double sigmoid_size = std::max(sigmoid, 0x1p-126 / 1e-5);
      dy = {e.dy * sigmoid * (1 + z * (1 - sigmoid)), dy.size * sigmoid_size * (1 + z_size * (1 - sigmoid))};
    }
    if (e.padded && formula.zero_padding) e.y = {};
    if (e.padded && (formula.zero_padding || e.dy == 0)) dy = {};

    const double normal = backward_normal_of(e);
    e.dbias = dy;
    e.dweight = {dy.value * normal, dy.size * std::sqrt(unit * unit + normal * normal)};
    const double g_size = dy.size * std::abs(e.weight);
    sum_g += dy.value * e.weight;
    sum_g_normal += dy.value * e.weight * normal;
    valid_g_squares += e.padded ? 0 : Real(g_size) * g_size;
    padded_g += e.padded ? g_size * (1 + std::abs(normal)) : 0;
  }

  const auto along_ones = static_cast<double>(formula.centred ? sum_g / count : 0);
  const auto along_normal = static_cast<double>(s.at_clamp ? 0 : sum_g_normal / (formula.averaged ? count : 1));
  const auto rms_g = static_cast<double>(std::sqrt(valid_g_squares / count) + padded_g / count);
  for (Element& e : group) {
    const double normal = backward_normal_of(e);
    const Value g{e.dbias.value * e.weight, e.dbias.size * std::abs(e.weight)};
    const Value inner =
        e.padded ? g
                 : Value{g.value - along_ones - normal * along_normal, g.size + (1 + std::abs(normal) / unit) * rms_g};
    e.dx =
        s.count == 0 ? Value{} : Value{static_cast<double>(s.r * inner.value), static_cast<double>(s.r * inner.size)};
  }
}

}  // namespace reference
