// norma::kernels, as passes that write to the caller's memory.
#include <algorithm>
#include <norma/kernels.hpp>

#include "core/norm/arguments.hpp"
#include "core/norm/describe.hpp"

// NOLINTBEGIN(performance-unnecessary-value-param): the API takes the tensors that it writes to by value.
namespace norma::kernels {

using namespace detail;
using backend::Array;
using backend::Centre;
using backend::Divisor;
using backend::JobRole;

namespace {

/// Which weights and residuals the workspace has to allow for.
enum class Weight { never, optional, always };
enum class Residual { never, optional };

/// A plain norm converts nothing.
void require_dtypes_of_job(const NormCall& call) {
  const DType dtype = call.in[Role::x].dtype();
  if (!call.is_plain || call.out_dtype == dtype) return;
  const backend::Norm norm = plan_norm(call, dtype);
  if (norm.x_dtype != dtype || norm.y_dtype != call.out_dtype) {
    fail("{}: got x of {} and out_dtype {}, but needs one dtype, or rows of f32 with a 16-bit result", call.name, dtype,
         call.out_dtype);
  }
}

/// Inference keeps its statistics at the start of the workspace.
int64_t room_for_stats(int64_t stats) { return backend::round_up(stats, 256); }

/// The larger workspace of the two passes, with all gradients. Parameters, if there are any, have a dtype that has to
/// be converted. `adds` stands for a residual and for the sum's gradient.
int64_t largest_workspace(NormCall call, bool has_parameters, bool adds) {
  const Tensor x = call.in[Role::x];
  call.in[Role::weight] = has_parameters ? x : Tensor();  // plan_norm asks only whether it is there
  backend::NormJob job(plan_norm(call, x.dtype()));
  alignas(256) static std::uint8_t never_read, never_written;
  const Array somewhere{&never_read}, added = adds ? somewhere : Array();
  if (has_parameters) job.weight = {&never_read, x.dtype() == DType::f64 ? DType::f32 : DType::f64};
  if (job.centred) job.bias = job.weight;
  job.stats = &never_read;
  job.padding = call.in[Role::padding_mask].defined() ? &never_read : nullptr;
  job.derive();
  auto& tensors = job.tensors;
  tensors[JobRole::x] = tensors[JobRole::residual] = added, tensors[JobRole::sum] = tensors[JobRole::y] = somewhere;
  const int64_t forward = room_for_stats(stats_bytes(call)) + backend_of(x).workspace_bytes(job);

  job.from_output = call.memory_efficient;
  tensors = {}, tensors[JobRole::sum] = tensors[JobRole::dy] = somewhere;
  tensors[JobRole::dx] = {&never_written};  // a device may refuse a dx that is dy
  tensors[JobRole::dsum] = added, tensors[JobRole::dweight] = job.weight, tensors[JobRole::dbias] = job.bias;
  const int64_t backward = backend_of(x).workspace_bytes(job);
  if (job.from_output) job.x_dtype = job.y_dtype;  // as it seems to a call that wants no dx
  return std::max({forward, backward, backend_of(x).workspace_bytes(job)});
}

BufferSizes sizes_of(const NormCall& call, Weight takes_weight, Residual takes_residual = Residual::never) {
  require_dtypes_of_job(call);
  BufferSizes result{stats_bytes(call), 0};
  if (!call.is_plain || result.stats == 0) return result;
  for (const bool has_parameters : {takes_weight == Weight::always, takes_weight != Weight::never}) {
    for (const bool adds : {false, takes_residual == Residual::optional}) {
      result.workspace = std::max(result.workspace, largest_workspace(call, has_parameters, adds));
    }
  }
  return result;
}

void forward(NormCall&& call, Rows rows, const AddNormResult& results, const Tensor& stats, const Tensor& workspace) {
  require_dtypes_of_job(call);
  Arguments arguments(call, rows);
  NormPass pass;
  pass.y = arguments.result_like_x("y", results.out, call.out_dtype);
  if (call.in[Role::residual].defined() && !call.adds_last)
    pass.sum = arguments.result_like_x("sum", results.sum, call.in[Role::x].dtype());
  const int64_t stats_size = stats_bytes(call), reserved = stats.defined() ? 0 : room_for_stats(stats_size);
  if (stats.defined() && stats_size > 0) arguments.bytes("stats", pass.stats = stats, stats_size, true);
  const auto checked_workspace = [&](int64_t bytes) {
    return arguments.bytes("workspace", workspace, reserved + bytes, true).subspan(reserved);
  };
  if (call.is_plain) pass.workspace = std::cref(checked_workspace);
  if (call.is_plain && !stats.defined()) pass.stats = workspace;
  run_unrecorded(std::move(call), std::move(pass));
  arguments.finish();
}

/// The call's x is the pass's source, and stands in for any residual too. `given` has the gradients of the results.
void backward(NormCall&& call, Rows rows, const AddNormResult& given, const Tensor& stats, const RowNormGrads& grads,
              const Tensor& workspace) {
  require_dtypes_of_job(call);
  Arguments arguments(call, rows);
  NormPass pass;
  pass.stats = stats, pass.source = call.in[Role::x], pass.dy = given.out;
  // Under memory_efficient, only dx tells that a 16-bit y has come from f32.
  const bool widens =
      call.memory_efficient && grads.dx.defined() && grads.dx.dtype() == DType::f32 && size_of(call.out_dtype) == 2;
  const DType x_dtype = widens ? DType::f32 : pass.source.dtype();
  arguments.input_like_x("dy", given.out, call.out_dtype);
  if (given.sum.defined() && (grads.dx.defined() || !call.is_plain))
    arguments.input_like_x("dsum", pass.dsum = given.sum, x_dtype);
  if (grads.dbranch_scale.defined() && call.in[Role::branch_scale].defined()) {
    arguments.input_like_x("branch", grads.branch, x_dtype);
    call.in[Role::x] = grads.branch;
  }
  const auto add_gradient = [&](std::string_view name, const Tensor& grad, int role, int needed,
                                std::string_view need) {
    if (!grad.defined()) return;
    const Tensor& input = call.in[role];
    if (!call.in[needed].defined()) fail("{}: got {}, but that needs {}", call.name, name, need);
    pass.grads[role] = role <= Role::residual ? arguments.result_like_x(name, grad, x_dtype)
                                              : arguments.result(name, grad, input.shape(), input.dtype());
  };
  add_gradient("dx", grads.dx, Role::x, Role::x, "x");
  add_gradient("dresidual", grads.dresidual, Role::residual, call.adds_last ? Role::residual : Role::branch_scale,
               "the option branch_scale, or BatchNorm's residual");
  add_gradient("dweight", grads.dweight, Role::weight, Role::weight, "its parameter, which is undefined");
  add_gradient("dbias", grads.dbias, Role::bias, Role::bias, "its parameter, which is undefined");
  add_gradient("dscale", grads.dscale, Role::scale, Role::scale, "the option scale");
  add_gradient("dshift", grads.dshift, Role::shift, Role::shift, "the option shift");
  const Tensor dbranch_scale = call.steps ? as_factor(call, grads.dbranch_scale) : grads.dbranch_scale;
  add_gradient("dbranch_scale", dbranch_scale, Role::branch_scale, Role::branch_scale, "the option branch_scale");
  add_gradient("dgate", grads.dgate, Role::gate, Role::gate, "the option gate");
  if (std::ranges::none_of(pass.grads, &Tensor::defined)) return;
  if (const int64_t needed = stats_bytes(call); needed > 0) arguments.bytes("stats", stats, needed, false);

  if (call.is_plain)
    pass.workspace = [&](int64_t bytes) { return arguments.bytes("workspace", workspace, bytes, true); };
  if (widens) call.in[Role::x] = grads.dx;  // for its dtype alone
  run_unrecorded(std::move(call), std::move(pass));
  arguments.finish();
}

BufferSizes row_sizes(std::string_view op, Centre centre, const Tensor& x, const Shape& normalized_shape,
                      const RowNormOptions& options) {
  const Tensor residual = options.branch_scale.defined() ? x : Tensor();
  return sizes_of(describe_row_norm(op, centre, {.x = x, .residual = residual}, normalized_shape, options),
                  Weight::optional, Residual::optional);
}

void row_forward(std::string_view op, Centre centre, const NormInputs& inputs, const Shape& normalized_shape,
                 const AddNormResult& results, const Tensor& stats, const Tensor& workspace,
                 const RowNormOptions& options) {
  forward(describe_row_norm(op, centre, inputs, normalized_shape, options), Rows::strided, results, stats, workspace);
}

/// With neither a dsum nor a step, it makes no difference that x is a sum.
void row_backward(std::string_view op, Centre centre, const NormInputs& inputs, const Shape& normalized_shape,
                  const AddNormResult& given, const Tensor& stats, const RowNormGrads& grads, const Tensor& workspace,
                  const RowNormOptions& options) {
  const Tensor residual = given.sum.defined() || has_steps(options) ? inputs.residual : Tensor();
  backward(describe_row_norm(op, centre, {inputs.x, inputs.weight, inputs.bias, residual}, normalized_shape, options),
           Rows::strided, given, stats, grads, workspace);
}

}  // namespace

BufferSizes layer_norm_sizes(const Tensor& x, const Shape& normalized_shape, const RowNormOptions& options) {
  return row_sizes("layer_norm_sizes", Centre::mean, x, normalized_shape, options);
}

void layer_norm_forward(const Tensor& x, const Shape& normalized_shape, const Tensor& weight, const Tensor& bias,
                        Tensor y, Tensor stats, Tensor workspace, const RowNormOptions& options) {
  row_forward("layer_norm_forward", Centre::mean, {x, weight, bias}, normalized_shape, {y, {}}, stats, workspace,
              options);
}

void layer_norm_backward(const Tensor& dy, const Tensor& x, const Shape& normalized_shape, const Tensor& weight,
                         const Tensor& bias, const Tensor& stats, const RowNormGrads& grads, Tensor workspace,
                         const RowNormOptions& options) {
  row_backward("layer_norm_backward", Centre::mean, {x, weight, bias}, normalized_shape, {dy, {}}, stats, grads,
               workspace, options);
}

void add_layer_norm_forward(const Tensor& x, const Tensor& residual, const Shape& normalized_shape,
                            const Tensor& weight, const Tensor& bias, Tensor y, Tensor sum, Tensor stats,
                            Tensor workspace, const RowNormOptions& options) {
  require_defined("add_layer_norm_forward", "residual", residual);
  row_forward("add_layer_norm_forward", Centre::mean, {x, weight, bias, residual}, normalized_shape, {y, sum}, stats,
              workspace, options);
}

void add_layer_norm_backward(const Tensor& dy, const Tensor& dsum, const Tensor& sum, const Shape& normalized_shape,
                             const Tensor& weight, const Tensor& bias, const Tensor& stats, const RowNormGrads& grads,
                             Tensor workspace, const RowNormOptions& options) {
  row_backward("add_layer_norm_backward", Centre::mean, {sum, weight, bias, sum}, normalized_shape, {dy, dsum}, stats,
               grads, workspace, options);
}

BufferSizes rms_norm_sizes(const Tensor& x, const Shape& normalized_shape, const RowNormOptions& options) {
  return row_sizes("rms_norm_sizes", Centre::zero, x, normalized_shape, options);
}

void rms_norm_forward(const Tensor& x, const Shape& normalized_shape, const Tensor& weight, Tensor y, Tensor stats,
                      Tensor workspace, const RowNormOptions& options) {
  row_forward("rms_norm_forward", Centre::zero, {x, weight}, normalized_shape, {y, {}}, stats, workspace, options);
}

void rms_norm_backward(const Tensor& dy, const Tensor& x, const Shape& normalized_shape, const Tensor& weight,
                       const Tensor& stats, const RowNormGrads& grads, Tensor workspace,
                       const RowNormOptions& options) {
  row_backward("rms_norm_backward", Centre::zero, {x, weight}, normalized_shape, {dy, {}}, stats, grads, workspace,
               options);
}

void add_rms_norm_forward(const Tensor& x, const Tensor& residual, const Shape& normalized_shape, const Tensor& weight,
                          Tensor y, Tensor sum, Tensor stats, Tensor workspace, const RowNormOptions& options) {
  require_defined("add_rms_norm_forward", "residual", residual);
  row_forward("add_rms_norm_forward", Centre::zero, {x, weight, {}, residual}, normalized_shape, {y, sum}, stats,
              workspace, options);
}

void add_rms_norm_backward(const Tensor& dy, const Tensor& dsum, const Tensor& sum, const Shape& normalized_shape,
                           const Tensor& weight, const Tensor& stats, const RowNormGrads& grads, Tensor workspace,
                           const RowNormOptions& options) {
  row_backward("add_rms_norm_backward", Centre::zero, {sum, weight, {}, sum}, normalized_shape, {dy, dsum}, stats,
               grads, workspace, options);
}

BufferSizes l2_norm_sizes(const Tensor& x, const L2NormOptions& options) {
  return sizes_of(describe_l2_norm("l2_norm_sizes", Divisor::length, x, options), Weight::never);
}

void l2_norm_forward(const Tensor& x, Tensor y, Tensor stats, Tensor workspace, const L2NormOptions& options) {
  forward(describe_l2_norm("l2_norm_forward", Divisor::length, x, options), Rows::contiguous, {y}, stats, workspace);
}

void l2_norm_backward(const Tensor& dy, const Tensor& x, const Tensor& stats, Tensor dx, Tensor workspace,
                      const L2NormOptions& options) {
  backward(describe_l2_norm("l2_norm_backward", Divisor::length, x, options), Rows::contiguous, {dy}, stats, {dx},
           workspace);
}

void normalize_forward(const Tensor& x, Tensor y, Tensor stats, Tensor workspace, const L2NormOptions& options) {
  forward(describe_l2_norm("normalize_forward", Divisor::clamped_length, x, options), Rows::contiguous, {y}, stats,
          workspace);
}

void normalize_backward(const Tensor& dy, const Tensor& x, const Tensor& stats, Tensor dx, Tensor workspace,
                        const L2NormOptions& options) {
  backward(describe_l2_norm("normalize_backward", Divisor::clamped_length, x, options), Rows::contiguous, {dy}, stats,
           {dx}, workspace);
}

BufferSizes weight_norm_sizes(const Tensor& v, const WeightNormOptions& options) {
  return sizes_of(describe_weight_norm("weight_norm_sizes", v, {}, options), Weight::always);
}

void weight_norm_forward(const Tensor& v, const Tensor& g, Tensor w, Tensor stats, Tensor workspace,
                         const WeightNormOptions& options) {
  require_defined("weight_norm_forward", "g", g);
  forward(describe_weight_norm("weight_norm_forward", v, g, options), Rows::contiguous, {w}, stats, workspace);
}

void weight_norm_backward(const Tensor& dw, const Tensor& v, const Tensor& g, const Tensor& stats,
                          const WeightNormGrads& grads, Tensor workspace, const WeightNormOptions& options) {
  require_defined("weight_norm_backward", "g", g);
  backward(describe_weight_norm("weight_norm_backward", v, g, options), Rows::contiguous, {dw}, stats,
           {grads.dv, grads.dg}, workspace);
}

BufferSizes group_norm_sizes(const Tensor& x, int64_t groups, const GroupNormOptions& options) {
  NormCall call = describe_group_norm("group_norm_sizes", {x}, groups, options);
  call.norm.channels_last = options.channels_last;  // a plain norm's x will be contiguous, whatever this one is
  return sizes_of(call, Weight::optional);
}

void group_norm_forward(const Tensor& x, int64_t groups, const Tensor& weight, const Tensor& bias, Tensor y,
                        Tensor stats, Tensor workspace, const GroupNormOptions& options) {
  forward(describe_group_norm("group_norm_forward", {x, weight, bias}, groups, options), Rows::contiguous, {y}, stats,
          workspace);
}

void group_norm_backward(const Tensor& dy, const Tensor& x, int64_t groups, const Tensor& weight, const Tensor& bias,
                         const Tensor& stats, const GroupNormGrads& grads, Tensor workspace,
                         const GroupNormOptions& options) {
  backward(describe_group_norm("group_norm_backward", {x, weight, bias}, groups, options), Rows::contiguous, {dy},
           stats, grads, workspace);
}

void group_norm_moments(const Tensor& x, int64_t groups, const Tensor& stats, Tensor mean, Tensor variance,
                        const GroupNormOptions& options) {
  const NormCall call = describe_group_norm("group_norm_moments", {x}, groups, options);
  if (!call.is_plain) fail("{}: got a scale, a shift or ReLU, but needs options with no step", call.name);
  backend::NormJob job(plan_norm(call, x.dtype()));
  Arguments arguments(call, Rows::contiguous);
  const auto moment = [&](std::string_view name, const Tensor& tensor) {
    require_floating(call.name, name, tensor);
    return array_of(arguments.result(name, tensor, {call.norm.samples, call.norm.groups}, tensor.dtype()));
  };
  job.moments = {moment("mean", mean), moment("variance", variance)};
  if (x.numel() == 0) return;
  job.padding = array_of(call.in[Role::padding_mask]).as<std::uint8_t>();
  job.derive();
  job.stats = arguments.bytes("stats", stats, stats_bytes(call), false).data();
  backend_of(x).norm(job, {});
  arguments.finish();
}

BufferSizes batch_norm_sizes(const Tensor& x, const BatchNormOptions& options) {
  if (!options.training) return {0, 0};
  return sizes_of(describe_batch_norm("batch_norm_sizes", {x}, {}, {}, options), Weight::optional);
}

void batch_norm_forward(const Tensor& x, Tensor running_mean, Tensor running_var, const Tensor& weight,
                        const Tensor& bias, Tensor y, Tensor stats, Tensor workspace, const BatchNormOptions& options) {
  forward(describe_batch_norm("batch_norm_forward", {x, weight, bias}, running_mean, running_var, options),
          Rows::strided, {y}, stats, workspace);
}

void batch_norm_backward(const Tensor& dy, const Tensor& x, const Tensor& running_mean, const Tensor& running_var,
                         const Tensor& weight, const Tensor& bias, const Tensor& stats, const GroupNormGrads& grads,
                         Tensor workspace, const BatchNormOptions& options) {
  // In training, the running statistics have had their update.
  const Tensor mean = options.training ? Tensor() : running_mean, variance = options.training ? Tensor() : running_var;
  backward(describe_batch_norm("batch_norm_backward", {x, weight, bias}, mean, variance, options), Rows::strided, {dy},
           stats, grads, workspace);
}

}  // namespace norma::kernels
// NOLINTEND(performance-unnecessary-value-param)
