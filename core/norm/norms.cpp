#include "core/norm/describe.hpp"
#include "core/tensor/tensor_impl.hpp"

namespace norma {

using namespace detail;
using backend::Centre;
using backend::Divisor;

Tensor layer_norm(const Tensor& x, const Shape& normalized_shape, const Tensor& weight, const Tensor& bias,
                  const RowNormOptions& options) {
  return record_norm(describe_row_norm("layer_norm", Centre::mean, {x, weight, bias}, normalized_shape, options)).out;
}

Tensor rms_norm(const Tensor& x, const Shape& normalized_shape, const Tensor& weight, const RowNormOptions& options) {
  return record_norm(describe_row_norm("rms_norm", Centre::zero, {x, weight}, normalized_shape, options)).out;
}

AddNormResult add_layer_norm(const Tensor& x, const Tensor& residual, const Shape& normalized_shape,
                             const Tensor& weight, const Tensor& bias, const RowNormOptions& options) {
  require_defined("add_layer_norm", "residual", residual);
  return record_norm(
      describe_row_norm("add_layer_norm", Centre::mean, {x, weight, bias, residual}, normalized_shape, options));
}

AddNormResult add_rms_norm(const Tensor& x, const Tensor& residual, const Shape& normalized_shape, const Tensor& weight,
                           const RowNormOptions& options) {
  require_defined("add_rms_norm", "residual", residual);
  return record_norm(
      describe_row_norm("add_rms_norm", Centre::zero, {x, weight, {}, residual}, normalized_shape, options));
}

Tensor l2_norm(const Tensor& x, const L2NormOptions& options) {
  return record_norm(describe_l2_norm("l2_norm", Divisor::length, x, options)).out;
}

Tensor normalize(const Tensor& x, const L2NormOptions& options) {
  return record_norm(describe_l2_norm("normalize", Divisor::clamped_length, x, options)).out;
}

Tensor weight_norm(const Tensor& v, const Tensor& g, const WeightNormOptions& options) {
  require_defined("weight_norm", "v", v);
  require_defined("weight_norm", "g", g);
  return record_norm(describe_weight_norm("weight_norm", v, g, options)).out;
}

Tensor group_norm(const Tensor& x, int64_t groups, const Tensor& weight, const Tensor& bias,
                  const GroupNormOptions& options) {
  return record_norm(describe_group_norm("group_norm", {x, weight, bias}, groups, options)).out;
}

// NOLINTBEGIN(performance-unnecessary-value-param): a handle that is not const says that its tensor changes.
Tensor batch_norm(const Tensor& x, Tensor running_mean, Tensor running_var, const Tensor& weight, const Tensor& bias,
                  const BatchNormOptions& options) {
  return record_norm(describe_batch_norm("batch_norm", {x, weight, bias}, running_mean, running_var, options)).out;
}
// NOLINTEND(performance-unnecessary-value-param)

}  // namespace norma
