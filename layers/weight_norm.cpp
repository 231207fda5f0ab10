#include <norma/nn/weight_norm.hpp>
#include <norma/ops.hpp>

#include "core/tensor/tensor_impl.hpp"

namespace norma {

Tensor detail::lengths_of(const Tensor& v, const WeightNormOptions& options) {
  require_floating("WeightNorm", "the layer's weight", v);
  const int kept = options.dim ? checked_axis("WeightNorm", *options.dim, v.shape()) : -1;
  std::vector<int> others;
  for (int axis = 0; axis < v.rank(); ++axis) {
    if (axis != kept) others.push_back(axis);
  }
  const Tensor wide = v.detach().to(DType::f64);
  return sqrt(sum(wide * wide, others, options.dim.has_value())).to(v.dtype()).set_requires_grad(v.requires_grad());
}

}  // namespace norma
