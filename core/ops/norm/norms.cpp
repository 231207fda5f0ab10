#include "core/ops/norm/over_axis.hpp"
#include "core/ops/norm/steps.hpp"
#include "core/ops/views.hpp"

namespace norma {

using namespace detail;
using backend::Centre;
using backend::Divisor;

namespace {

AddNormResult row_norm(std::string_view op, Centre centre, const RowNormInputs& inputs, const Shape& normalized_shape,
                       const RowNormOptions& options) {
  if (has_steps(options) || is_read_as_view(inputs, normalized_shape, options))
    return row_norm_with_steps(op, centre, inputs, normalized_shape, options);
  return run_norm(describe_row_norm(op, centre, inputs, normalized_shape, options));
}

}  // namespace

Tensor layer_norm(const Tensor& x, const Shape& normalized_shape, const Tensor& weight, const Tensor& bias,
                  const RowNormOptions& options) {
  if (const std::optional<Tensor> y = layer_norm_over_axis({x, weight, bias}, normalized_shape, options)) return *y;
  return row_norm("layer_norm", Centre::mean, {x, weight, bias}, normalized_shape, options).out;
}

Tensor rms_norm(const Tensor& x, const Shape& normalized_shape, const Tensor& weight, const RowNormOptions& options) {
  return row_norm("rms_norm", Centre::zero, {x, weight}, normalized_shape, options).out;
}

AddNormResult add_layer_norm(const Tensor& x, const Tensor& residual, const Shape& normalized_shape,
                             const Tensor& weight, const Tensor& bias, const RowNormOptions& options) {
  require_defined("add_layer_norm", "residual", residual);
  return row_norm("add_layer_norm", Centre::mean, {x, weight, bias, residual}, normalized_shape, options);
}

AddNormResult add_rms_norm(const Tensor& x, const Tensor& residual, const Shape& normalized_shape, const Tensor& weight,
                           const RowNormOptions& options) {
  require_defined("add_rms_norm", "residual", residual);
  return row_norm("add_rms_norm", Centre::zero, {.x = x, .weight = weight, .residual = residual}, normalized_shape,
                  options);
}

Tensor l2_norm(const Tensor& x, const L2NormOptions& options) {
  return run_norm(describe_l2_norm("l2_norm", Divisor::length, x, options)).out;
}

Tensor normalize(const Tensor& x, const L2NormOptions& options) {
  return run_norm(describe_l2_norm("normalize", Divisor::clamped_length, x, options)).out;
}

Tensor weight_norm(const Tensor& v, const Tensor& g, const WeightNormOptions& options) {
  require_defined("weight_norm", "v", v);
  require_defined("weight_norm", "g", g);
  return run_norm(describe_weight_norm("weight_norm", v, g, options)).out;
}

Tensor group_norm(const Tensor& x, int64_t groups, const Tensor& weight, const Tensor& bias,
                  const GroupNormOptions& options) {
  if (has_steps(options)) return group_norm_with_steps(x, groups, weight, bias, options);
  NormCall call = describe_group_norm("group_norm", x, groups, weight, bias, options);
  if (options.channels_last || layout_of(x) != Layout::channels_last) return run_norm(call).out;
  call.x = recorded_channels_to_back(x);
  call.norm.channels_last = true;
  return recorded_channels_to_front(run_norm(call).out);
}

}  // namespace norma
