// The norms for one group, as plain loops that read like docs/guide/norms.md. It shares no code with the library.
#pragma once

#include <vector>

namespace reference {

struct Formula {
  bool centred = false;
  bool averaged = false;  // divides by the root of the mean square, and not by the length
  bool clamped = false;   // max(length, eps)
  double eps = 0;
  bool silu = false, zero_padding = false;
  bool from_output = false;  // backward rebuilds x̂ from the rounded y
};

/// A result, and the size of the terms that were added up to make it, which its tolerance is relative to.
struct Value {
  double value = 0, size = 0;
};

struct Element {
  double x = 0, dy = 0, weight = 1, bias = 0;
  double rounded_y = 0;
  bool padded = false;
  // Results. The last two are this element's terms of the parameters' gradients.
  Value y, dx, dweight, dbias;
};

void normalise(const Formula& formula, std::vector<Element>& group);

}  // namespace reference
