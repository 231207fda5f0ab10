#pragma once

#include <iosfwd>

#include "tests/support/norm_case.hpp"

namespace checks {

/// The largest error of each result, as a share of its tolerance.
struct Verdict {
  double y = 0, sum = 0, dx = 0, dweight = 0, dbias = 0;
  std::string worst_place;

  double worst() const;
  explicit operator bool() const { return worst() <= 1; }
};
std::ostream& operator<<(std::ostream& out, const Verdict& verdict);

/// Compares every result with the reference, at the tolerance of docs/guide/norms.md. A result that is missing, or has
/// the wrong shape or dtype, fails. With `other`, compares the two sets of results, each within its tolerance.
Verdict compare(const NormCase& c, const NormInputs& inputs, const NormOutputs& outputs,
                const NormOutputs* other = nullptr);

inline Verdict verify(const NormCase& c, const NormInputs& inputs) { return compare(c, inputs, run(c, inputs)); }

/// For large input: runs all of it, with dy set to zero outside about `count` samples that include the first and the
/// last, and compares those samples and the parameters' gradients.
Verdict verify_samples(const NormCase& c, NormInputs inputs, int64_t count);

}  // namespace checks
