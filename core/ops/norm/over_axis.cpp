#include "core/ops/norm/over_axis.hpp"

#include "core/ops/norm/steps.hpp"
#include "core/ops/views.hpp"

namespace norma::detail {

std::optional<Tensor> layer_norm_over_axis(const RowNormInputs& inputs, const Shape& normalized_shape,
                                           const RowNormOptions& options) {
  constexpr std::string_view kName = "layer_norm";
  const Tensor& x = inputs.x;
  if (!options.dim || options.memory_efficient || !x.defined() || !x.device().is_cuda()) return {};
  RowNormOptions plain = options;
  plain.dim = {};
  const int axis = checked_axis(kName, *options.dim, x.shape());
  const backend::Around sizes = around(x.shape(), axis, axis);
  const bool is_columns =
      sizes.inner > 1 && sizes.length > 1 && x.stride(axis) != 1 && layout_of(x) == Layout::row_major;
  if (has_steps(plain) || !is_columns || normalized_shape != Shape(sizes.length)) return {};

  NormCall call =
      describe_row_norm(kName, backend::Centre::mean, {with_axis_moved(x, axis, -1), inputs.weight, inputs.bias},
                        normalized_shape, plain);
  call.x = x;
  call.norm.samples = sizes.outer;
  call.norm.groups = sizes.inner;
  call.norm.channels = 1;
  call.norm.positions = sizes.length;
  call.norm.channels_last = call.norm.weight_per_position = true;
  return run_norm(call).out;
}

}  // namespace norma::detail
