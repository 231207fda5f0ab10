#pragma once

#include "tests/support/norm_case.hpp"

namespace checks {

/// One case through norma::kernels. All its memory is made beforehand, at the sizes that the kernels ask for.
class KernelCall {
 public:
  /// Whether norma::kernels has this case.
  static bool covers(const NormCase& c);
  KernelCall(const NormCase& c, NormInputs inputs);

  void forward(bool inference = false) const;
  void backward() const;
  const NormOutputs& outputs() const { return out_; }

 private:
  NormCase case_;
  NormInputs in_;
  Shape normalized_shape_;
  RowNormOptions row_;
  L2NormOptions l2_;
  WeightNormOptions weight_;
  GroupNormOptions group_;
  NormOutputs out_;
  Tensor stats_, workspace_;
};

}  // namespace checks
