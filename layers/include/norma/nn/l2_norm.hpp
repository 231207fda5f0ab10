// The L2 norm as a layer.
#pragma once

#include <norma/export.hpp>
#include <norma/nn/module.hpp>
#include <norma/norms.hpp>

namespace norma::nn {

/// Scales the vectors along one axis to unit length, with `l2_norm`.
class NORMA_API L2Norm : public Module {
 public:
  /// By default, it works along the last axis with an eps of 1e-6.
  explicit L2Norm(const L2NormOptions& options = {}) : options_(options) {}
  /// Visits nothing, since there are no parameters.
  void visit(Visitor& /*visitor*/) override {}
  /// Returns `l2_norm(x, options)`.
  [[nodiscard]] Tensor operator()(const Tensor& x) const { return l2_norm(x, options_); }

 private:
  L2NormOptions options_;
};

}  // namespace norma::nn
