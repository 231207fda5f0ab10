#pragma once

#include "tests/bench/clock.hpp"
#include "tests/support/norm_check.hpp"

namespace bench {

/// Times one case through the public API, in microseconds for each call. Calls rotate over enough sets of inputs
/// and outputs that none is in a cache.
class Passes {
 public:
  Passes(const checks::NormCase& c, norma::Device device, Clock& clock, int rounds);

  checks::Verdict verify() const;
  double forward();
  double backward();
  double stream_forward() { return stream(false) * (case_.residual ? 2 : 1); }  // four tensors move in a fused form
  double stream_backward() { return stream(true) * (case_.residual ? 4.0 / 3 : 1); }

 private:
  double stream(bool two_inputs);
  /// Calls call(index, inputs) for each of the timed calls. What it returns is kept until its inputs come again.
  double time(const std::function<void()>& prepare,
              const std::function<std::vector<norma::Tensor>(std::size_t, const checks::NormInputs&)>& call);

  checks::NormCase case_;
  Clock& clock_;
  int rounds_;
  std::vector<checks::NormInputs> sets_;
  std::size_t calls_;
};

/// Prints the fastest launches of a grid of candidates, beside the one that the plan chooses. GPU only.
void tune(const std::string& key, const checks::NormCase& c, Passes& passes);

}  // namespace bench
