// The parts of the CPU norms that need no vectors: parameters in, and their gradients out.
#pragma once

#include "core/cpu/kernels.hpp"

namespace norma::cpu {

/// The weight plus its offset, and the bias, as wide values with each one repeated `repeat` times.
/// A missing one reads as ones or zeros. An uncentred norm has no bias.
template <class A>
class WideParameters {
 public:
  WideParameters(const Norm& norm, int64_t count, int64_t repeat);
  const A* weight() const { return weight_; }
  const A* bias() const { return bias_; }

 private:
  Scratch<A> weight_copy_, bias_copy_;
  const A* weight_;
  const A* bias_ = nullptr;
};

/// out[c] = Σ partials[r, c, k], over r below `rows` and k below `run`, in a fixed order. `out` may be null.
template <class A>
void sum_partials(const A* partials, int64_t rows, int64_t count, int64_t run, Array out);

/// Throws if the backward pass would divide by a weight of zero.
template <class A>
void require_invertible(const A* weight, int64_t count);

template <class A, bool Centred>
Stats<A, Centred> merge_parts(const Moments<A>* parts, int64_t count, const Norm& norm) {
  Alone team;
  return Stats<A, Centred>::of(measure<A, Centred>(Parts<A, double, Alone>{parts, count, team}, norm), norm);
}

}  // namespace norma::cpu
