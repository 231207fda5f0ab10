#include "core/ops/norm/user_steps.hpp"

#include <norma/autograd.hpp>
#include <norma/create.hpp>
#include <norma/ops.hpp>

#include "core/ops/norm/user_arguments.hpp"

// NOLINTBEGIN(performance-unnecessary-value-param): the API takes the tensors that it writes to by value.
namespace norma::kernels {

using namespace detail;

namespace {

/// An input of a norm, and the buffer for its gradient, which may be undefined.
struct Gradient {
  std::string_view name;
  Tensor& input;
  const Tensor& buffer;
};

/// Runs `norm` again on a tape of its own, with a leaf in the place of each input whose gradient is wanted.
void write_gradients(Arguments& arguments, std::initializer_list<Gradient> gradients, const AddNormResult& given,
                     const std::function<AddNormResult()>& norm) {
  std::vector<Tensor> leaves, buffers;
  for (const auto& [name, input, buffer] : gradients) {
    arguments.gradient(name, buffer, input);
    if (!buffer.defined()) continue;
    leaves.push_back(input = input.detach().set_requires_grad());
    buffers.push_back(buffer);
  }
  if (leaves.empty()) return;
  Tape tape(leaves);
  const AddNormResult results = norm();
  const Tensor root = record("results", zeros({}), {results.out, results.sum}, [&](const Tensor& /*one*/) {
    return std::vector{given.out, given.sum};
  });
  const std::vector<Tensor> found = tape.gradients(root, leaves, {.loss_scale = 1});  // whatever the Autocast
  for (std::size_t i = 0; i < found.size(); ++i) buffers[i].copy_from(found[i]);
}

AddNormResult recorded_row_norm(backend::Centre centre, const RowNormInputs& inputs, const Shape& normalized_shape,
                                const RowNormOptions& options) {
  const auto& [x, weight, bias, residual] = inputs;
  if (centre == backend::Centre::mean) {
    return residual.defined() ? add_layer_norm(x, residual, normalized_shape, weight, bias, options)
                              : AddNormResult{layer_norm(x, normalized_shape, weight, bias, options), {}};
  }
  return residual.defined() ? add_rms_norm(x, residual, normalized_shape, weight, options)
                            : AddNormResult{rms_norm(x, normalized_shape, weight, options), {}};
}

Arguments row_arguments(std::string_view op, const RowNormInputs& inputs, const RowNormOptions& options) {
  if (options.memory_efficient) fail("{}: got memory_efficient, but the backward pass of a step needs x", op);
  Arguments arguments(op, inputs.x);
  arguments.add("weight", inputs.weight);
  arguments.add("bias", inputs.bias);
  arguments.add("scale", options.scale);
  arguments.add("shift", options.shift);
  arguments.add("gate", options.gate);
  arguments.add("branch_scale", options.branch_scale);
  return arguments;
}

}  // namespace

void row_steps_forward(std::string_view op, backend::Centre centre, const RowNormInputs& inputs,
                       const Shape& normalized_shape, const AddNormResult& results, const RowNormOptions& options) {
  Arguments arguments = row_arguments(op, inputs, options);
  auto [y, sum] = results;
  const DType dtype = inputs.x.dtype();
  const bool adds = inputs.residual.defined();
  if (adds) arguments.like_x("residual", inputs.residual, dtype, false);
  arguments.like_x("y", y, options.out_dtype.value_or(dtype), true);
  if (adds) arguments.like_x("sum", sum, dtype, true);
  const NoGrad constant;
  const AddNormResult found = recorded_row_norm(centre, inputs, normalized_shape, options);
  y.copy_from(found.out);
  if (adds) sum.copy_from(found.sum);
}

void row_steps_backward(std::string_view op, backend::Centre centre, const RowNormInputs& inputs, bool adds,
                        const Shape& normalized_shape, const AddNormResult& given, const RowNormGrads& grads,
                        RowNormOptions options) {
  refuse_unused_gradients(op, grads, options);
  Arguments arguments = row_arguments(op, inputs, options);
  Tensor x = inputs.x, weight = inputs.weight, bias = inputs.bias, dx = grads.dx;
  arguments.like_x("dy", given.out, options.out_dtype.value_or(x.dtype()), false);
  if (given.sum.defined()) arguments.like_x("dsum", given.sum, x.dtype(), false);
  if (grads.dbranch_scale.defined()) arguments.like_x("branch", grads.branch, x.dtype(), false);

  // The sum is made again as sum + 0 · branch. That leaves every gradient as it was, but the branch's own.
  const NoGrad constant;
  const Tensor branch_scale = adds ? options.branch_scale : Tensor();
  const bool scales = branch_scale.defined();
  Tensor branch, dtotal = scales ? grads.dresidual : dx;
  if (scales || given.sum.defined()) {
    branch = grads.dbranch_scale.defined() ? grads.branch : zeros({}, x.options()).expand(x.shape());
  }
  if (scales) {
    options.branch_scale = zeros(branch_scale.shape(), branch_scale.options());
    arguments.gradient("dx", dx, x);
    if (dx.defined() && !dtotal.defined()) dtotal = empty(x.shape(), x.options());
  }
  write_gradients(arguments,
                  {{scales ? "dresidual" : "dx", x, dtotal},
                   {"dweight", weight, grads.dweight},
                   {"dbias", bias, grads.dbias},
                   {"dscale", options.scale, grads.dscale},
                   {"dshift", options.shift, grads.dshift},
                   {"dgate", options.gate, grads.dgate},
                   {"dbranch_scale", options.branch_scale, grads.dbranch_scale}},
                  given, [&] {
                    return branch.defined()
                               ? recorded_row_norm(centre, {branch, weight, bias, x}, normalized_shape, options)
                               : recorded_row_norm(centre, {x, weight, bias}, normalized_shape, options);
                  });
  if (scales && dx.defined()) dx.copy_from(dtotal * branch_scale);
}

void group_steps_forward(std::string_view op, const Tensor& x, int64_t groups, const Tensor& weight, const Tensor& bias,
                         Tensor y, const GroupNormOptions& options) {
  Arguments arguments(op, x);
  arguments.add("weight", weight);
  arguments.add("bias", bias);
  arguments.add("scale", options.scale);
  arguments.add("shift", options.shift);
  arguments.like_x("y", y, x.dtype(), true);
  const NoGrad constant;
  y.copy_from(group_norm(x, groups, weight, bias, options));
}

void group_steps_backward(std::string_view op, const Tensor& dy, Tensor x, int64_t groups, Tensor weight, Tensor bias,
                          const GroupNormGrads& grads, GroupNormOptions options) {
  refuse_unused_gradients(op, grads, {.scale = options.scale, .shift = options.shift});
  Arguments arguments(op, x);
  arguments.like_x("dy", dy, x.dtype(), false);
  write_gradients(arguments,
                  {{"dx", x, grads.dx},
                   {"dweight", weight, grads.dweight},
                   {"dbias", bias, grads.dbias},
                   {"dscale", options.scale, grads.dscale},
                   {"dshift", options.shift, grads.dshift}},
                  {dy, {}}, [&] {
                    return AddNormResult{group_norm(x, groups, weight, bias, options), {}};
                  });
}

BufferSizes batch_norm_sizes(const Tensor& x, const BatchNormOptions& options) {
  describe_group_norm("batch_norm_sizes", x, 1, {}, {}, {.eps = options.eps});
  return {0, 0};
}

void batch_norm_forward(const Tensor& x, Tensor running_mean, Tensor running_var, const Tensor& weight,
                        const Tensor& bias, Tensor y, Tensor /*stats*/, Tensor /*workspace*/,
                        const BatchNormOptions& options) {
  Arguments arguments("batch_norm_forward", x);
  arguments.add("running_mean", running_mean);
  arguments.add("running_var", running_var);
  arguments.add("weight", weight);
  arguments.add("bias", bias);
  arguments.like_x("y", y, x.dtype(), true);
  const NoGrad constant;
  y.copy_from(ops::batch_norm(x, running_mean, running_var, weight, bias, options));
}

void batch_norm_backward(const Tensor& dy, const Tensor& x, const Tensor& running_mean, const Tensor& running_var,
                         const Tensor& weight, const Tensor& bias, const Tensor& /*stats*/, const GroupNormGrads& grads,
                         Tensor /*workspace*/, const BatchNormOptions& options) {
  constexpr std::string_view kName = "batch_norm_backward";
  refuse_unused_gradients(kName, grads, {});
  Arguments arguments(kName, x);
  arguments.like_x("dy", dy, x.dtype(), false);
  std::array in = {x, weight, bias};
  // In training, the running statistics have had their update.
  const Tensor mean = options.training ? Tensor() : running_mean, variance = options.training ? Tensor() : running_var;
  write_gradients(arguments,
                  {{"dx", in[0], grads.dx}, {"dweight", in[1], grads.dweight}, {"dbias", in[2], grads.dbias}}, {dy, {}},
                  [&] {
                    return AddNormResult{ops::batch_norm(in[0], mean, variance, in[1], in[2], options), {}};
                  });
}

}  // namespace norma::kernels
// NOLINTEND(performance-unnecessary-value-param)
