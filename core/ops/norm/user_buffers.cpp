// norma::kernels, as jobs that point to the caller's memory.
#include <algorithm>
#include <norma/create.hpp>
#include <norma/kernels.hpp>

#include "core/base/trace.hpp"
#include "core/ops/norm/steps.hpp"
#include "core/ops/norm/user_arguments.hpp"
#include "core/ops/norm/user_steps.hpp"

// NOLINTBEGIN(performance-unnecessary-value-param): the API takes the tensors that it writes to by value.
namespace norma::kernels {

using namespace detail;
using backend::Array;
using backend::Centre;
using backend::NormBackward;
using backend::NormForward;
using backend::RowSteps;

namespace {

/// The job's sizes and dtypes, which must be the call's own.
backend::Norm direct_norm(const NormCall& call) {
  const backend::Norm norm = plan_norm(call, call.x.dtype());
  if (norm.x_dtype != call.x.dtype() || norm.y_dtype != call.out_dtype) {
    fail("{}: got x of {} and out_dtype {}, but needs one dtype, or rows of f32 with a 16-bit result", call.name,
         call.x.dtype(), call.out_dtype);
  }
  return norm;
}

int64_t stats_bytes(const NormCall& call, const backend::Norm& norm) {
  return call.x.numel() == 0 ? 0 : norm.rows() * norm.stat_fields * size_of(backend::wide_dtype(norm.x_dtype));
}

/// Inference keeps its statistics at the start of the workspace.
int64_t room_for_stats(int64_t stats) { return backend::round_up(stats, 256); }

/// A GPU takes strided rows in its job for steps, which here has none.
void run_on_views(const NormCall& call, void* stats, const TensorsByRole& tensors, Array dweight = {},
                  Array dbias = {}) {
  RowSteps job{call.norm};
  point_to(job, call.weight, call.bias, {});
  point_to_rows(job, call.x.shape(), call.x.rank() - 1, tensors);
  job.stats = stats, job.dweight = dweight, job.dbias = dbias;
  if (!backend_of(call.x).row_steps(job)) fail("{}: the device has refused strided rows", call.name);
}

void forward(const NormCall& call, const Tensor& y, const Tensor& stats, const Tensor& workspace,
             const Tensor& sum = {}, Rows rows = Rows::contiguous) {
  const backend::Trace trace(call.name);
  NormForward job{direct_norm(call)};
  Arguments arguments(call, rows);
  job.y = arguments.like_x("y", y, job.y_dtype, true);
  if (call.residual.defined()) job.sum = arguments.like_x("sum", sum, job.x_dtype, true);
  if (call.x.numel() == 0) return;
  point_to(job, call.weight, call.bias, call.padding_mask);
  job.x = call.x.data_ptr();
  job.residual = array_of(call.residual).data;
  const int64_t stats_size = stats_bytes(call, job);
  // Until the workspace has been checked, any address will do for inference.
  job.stats = stats.defined() ? arguments.bytes("stats", stats, stats_size, true).data() : job.y;

  backend::Backend& device = backend_of(call.x);
  const int64_t reserved = stats.defined() ? 0 : room_for_stats(stats_size);
  const std::span<std::byte> memory =
      arguments.bytes("workspace", workspace, reserved + device.workspace_bytes(job), true);
  if (!stats.defined()) job.stats = memory.data();
  arguments.count_changes();
  if (rows == Rows::strided) return run_on_views(call, job.stats, {{RowSteps::sum, call.x}, {RowSteps::y, y}});
  device.norm_forward(job, memory.subspan(reserved));
}

/// Under memory_efficient, call.x is y.
void backward(const NormCall& call, const Tensor& dy, const Tensor& stats, const RowNormGrads& grads,
              const Tensor& workspace, const Tensor& dsum = {}, Rows rows = Rows::contiguous) {
  const backend::Trace trace(call.name);
  refuse_unused_gradients(call.name, grads, {});
  NormBackward job{direct_norm(call)};
  job.from_output = call.memory_efficient;
  if (job.from_output && grads.dx.defined() && grads.dx.dtype() == DType::f32 && size_of(job.y_dtype) == 2) {
    job.x_dtype = DType::f32;
  }
  Arguments arguments(call, rows);
  job.dy = arguments.like_x("dy", dy, job.y_dtype, false);
  if (grads.dx.defined()) job.dx = arguments.like_x("dx", grads.dx, job.x_dtype, true);
  if (grads.dx.defined() && dsum.defined()) job.dsum = arguments.like_x("dsum", dsum, job.x_dtype, false);
  job.dweight = arguments.gradient("dweight", grads.dweight, call.weight);
  job.dbias = arguments.gradient("dbias", grads.dbias, call.bias);
  if (call.x.numel() == 0) {
    for (Tensor grad : {grads.dweight, grads.dbias}) {
      if (grad.defined()) grad.fill(0);
    }
  }
  if (call.x.numel() == 0 || (job.dx == nullptr && !job.dweight && !job.dbias)) return;
  point_to(job, call.weight, call.bias, call.padding_mask);
  job.x = call.x.data_ptr();
  job.stats = arguments.bytes("stats", stats, stats_bytes(call, job), false).data();

  backend::Backend& device = backend_of(call.x);
  const std::span<std::byte> memory = arguments.bytes("workspace", workspace, device.workspace_bytes(job), true);
  arguments.count_changes();
  if (rows == Rows::contiguous) return device.norm_backward(job, memory);
  run_on_views(call, const_cast<void*>(job.stats),
               {{RowSteps::sum, call.x}, {RowSteps::dy, dy}, {RowSteps::dx, grads.dx}}, job.dweight, job.dbias);
}

/// The largest workspace of the forward pass and of each backward pass, for one choice of parameters. `added` stands
/// for the residual, the sum and its gradient, or is null.
int64_t largest_workspace(NormCall call, Array weight, Array bias, void* added, void* somewhere) {
  // plan_norm asks only whether they are there.
  call.weight = weight ? call.x : Tensor();
  call.bias = bias ? call.x : Tensor();
  backend::Norm norm = direct_norm(call);
  norm.weight = weight;
  norm.bias = bias;
  norm.padding = call.padding_mask.defined() ? static_cast<std::uint8_t*>(somewhere) : nullptr;
  norm.derive();

  backend::Backend& device = backend_of(call.x);
  int64_t largest = room_for_stats(stats_bytes(call, norm)) +
                    device.workspace_bytes(NormForward{norm, somewhere, somewhere, somewhere, added, added});
  enum Wanted { dx = 1, dweight = 2, dbias = 4 };
  for (int wanted = 1; wanted <= (dx | dweight | dbias); ++wanted) {
    if (((wanted & dweight) != 0 && !weight) || ((wanted & dbias) != 0 && !bias)) continue;
    NormBackward job{norm, somewhere, call.memory_efficient, somewhere, somewhere};
    if ((wanted & dx) != 0) job.dx = somewhere, job.dsum = added;
    if ((wanted & dweight) != 0) job.dweight = weight;
    if ((wanted & dbias) != 0) job.dbias = bias;
    if (job.from_output && job.dx == nullptr) job.x_dtype = job.y_dtype;
    largest = std::max(largest, device.workspace_bytes(job));
  }
  return largest;
}

enum class Weight { never, optional, always };

enum class Residual { never, optional };

BufferSizes sizes(const NormCall& call, Weight takes_weight, Residual takes_residual = Residual::never) {
  backend::Norm norm = direct_norm(call);
  if (call.x.numel() == 0) return {0, 0};
  alignas(256) static std::array<std::uint8_t, 16> never_read;
  void* somewhere = never_read.data();
  norm.padding = call.padding_mask.defined() ? never_read.data() : nullptr;
  norm.derive();

  BufferSizes result{stats_bytes(call, norm), 0};
  const auto consider = [&](Array weight, Array bias) {
    result.workspace = std::max(result.workspace, largest_workspace(call, weight, bias, nullptr, somewhere));
    if (takes_residual == Residual::never) return;
    result.workspace = std::max(result.workspace, largest_workspace(call, weight, bias, somewhere, somewhere));
  };
  if (takes_weight != Weight::always) consider({}, {});
  if (takes_weight == Weight::never) return result;
  for (const DType dtype : {DType::f64, DType::f32, DType::f16, DType::bf16}) {
    const Array aligned{somewhere, dtype};
    for (const Array parameter : {aligned, aligned + 1}) {
      consider(parameter, {});
      if (norm.centred) consider(parameter, parameter), consider({}, parameter);
    }
  }
  return result;
}

BufferSizes row_sizes(std::string_view op, Centre centre, const Tensor& x, const Shape& normalized_shape,
                      const RowNormOptions& options) {
  if (has_steps(options)) return {0, 0};
  return sizes(describe_row_norm(op, centre, {.x = x}, normalized_shape, options), Weight::optional,
               Residual::optional);
}

/// The kernels write a strided result to a temporary, which `scatter` then copies to its place.
Tensor dense_for(const Tensor& result) {
  return result.defined() && !result.is_contiguous() ? empty(result.shape(), result.options()) : result;
}
void scatter(const Tensor& dense, Tensor result) {
  if (result.defined() && !result.is_contiguous()) result.copy_from(dense);
}

/// False may be a false alarm, since views can lie between one another. So such a view gets a temporary, not an Error.
bool has_own_memory(const Tensor& view, std::initializer_list<Tensor> others) {
  const auto strides = std::span(view.impl().strides).first(view.rank());
  const auto overlaps = [&](const Tensor& other) { return other.defined() && may_overlap(view.impl(), other.impl()); };
  return std::ranges::count(strides, 0) == 0 && std::ranges::none_of(others, overlaps);
}

void row_forward(std::string_view op, Centre centre, const RowNormInputs& inputs, const Shape& normalized_shape,
                 const AddNormResult& results, const Tensor& stats, const Tensor& workspace,
                 const RowNormOptions& options) {
  if (has_steps(options)) return row_steps_forward(op, centre, inputs, normalized_shape, results, options);
  const Tensor y = dense_for(results.out), sum = dense_for(results.sum);
  const bool is_view = is_read_as_view(inputs, normalized_shape, options);
  const RowNormInputs taken = {is_view ? inputs.x : packed(inputs.x), inputs.weight, inputs.bias,
                               packed(inputs.residual)};
  forward(describe_row_norm(op, centre, taken, normalized_shape, options), y, stats, workspace, sum,
          is_view ? Rows::strided : Rows::contiguous);
  scatter(y, results.out);
  scatter(sum, results.sum);
}

/// `given` has the gradients of the results.
void row_backward(std::string_view op, Centre centre, const RowNormInputs& inputs, Residual residual,
                  const Shape& normalized_shape, const AddNormResult& given, const Tensor& stats,
                  const RowNormGrads& grads, const Tensor& workspace, const RowNormOptions& options) {
  if (has_steps(options)) {
    return row_steps_backward(op, centre, inputs, residual != Residual::never, normalized_shape, given, grads, options);
  }
  const bool is_view = !given.sum.defined() && is_read_as_view(inputs, normalized_shape, options);
  const auto stays = [&](const Tensor& t) { return is_view && t.defined() && has_rows_of_packs(t); };
  const Tensor x = is_view ? inputs.x : packed(inputs.x), dy = stays(given.out) ? given.out : packed(given.out);
  const bool writes_view = stays(grads.dx) && has_own_memory(grads.dx, {x, dy});
  RowNormGrads taken = grads;
  if (!writes_view) taken.dx = dense_for(grads.dx);
  backward(describe_row_norm(op, centre, {x, inputs.weight, inputs.bias}, normalized_shape, options), dy, stats, taken,
           workspace, packed(given.sum), is_view ? Rows::strided : Rows::contiguous);
  if (!writes_view) scatter(taken.dx, grads.dx);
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
  row_backward("layer_norm_backward", Centre::mean, {x, weight, bias}, Residual::never, normalized_shape, {dy, {}},
               stats, grads, workspace, options);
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
  row_backward("add_layer_norm_backward", Centre::mean, {sum, weight, bias}, Residual::optional, normalized_shape,
               {dy, dsum}, stats, grads, workspace, options);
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
  row_backward("rms_norm_backward", Centre::zero, {x, weight}, Residual::never, normalized_shape, {dy, {}}, stats,
               grads, workspace, options);
}

void add_rms_norm_forward(const Tensor& x, const Tensor& residual, const Shape& normalized_shape, const Tensor& weight,
                          Tensor y, Tensor sum, Tensor stats, Tensor workspace, const RowNormOptions& options) {
  require_defined("add_rms_norm_forward", "residual", residual);
  row_forward("add_rms_norm_forward", Centre::zero, {.x = x, .weight = weight, .residual = residual}, normalized_shape,
              {y, sum}, stats, workspace, options);
}

void add_rms_norm_backward(const Tensor& dy, const Tensor& dsum, const Tensor& sum, const Shape& normalized_shape,
                           const Tensor& weight, const Tensor& stats, const RowNormGrads& grads, Tensor workspace,
                           const RowNormOptions& options) {
  row_backward("add_rms_norm_backward", Centre::zero, {sum, weight}, Residual::optional, normalized_shape, {dy, dsum},
               stats, grads, workspace, options);
}

BufferSizes l2_norm_sizes(const Tensor& x, const L2NormOptions& options) {
  return sizes(describe_l2_norm("l2_norm_sizes", backend::Divisor::length, x, options), Weight::never);
}

void l2_norm_forward(const Tensor& x, Tensor y, Tensor stats, Tensor workspace, const L2NormOptions& options) {
  forward(describe_l2_norm("l2_norm_forward", backend::Divisor::length, x, options), y, stats, workspace);
}

void l2_norm_backward(const Tensor& dy, const Tensor& x, const Tensor& stats, Tensor dx, Tensor workspace,
                      const L2NormOptions& options) {
  backward(describe_l2_norm("l2_norm_backward", backend::Divisor::length, x, options), dy, stats, {dx}, workspace);
}

void normalize_forward(const Tensor& x, Tensor y, Tensor stats, Tensor workspace, const L2NormOptions& options) {
  forward(describe_l2_norm("normalize_forward", backend::Divisor::clamped_length, x, options), y, stats, workspace);
}

void normalize_backward(const Tensor& dy, const Tensor& x, const Tensor& stats, Tensor dx, Tensor workspace,
                        const L2NormOptions& options) {
  backward(describe_l2_norm("normalize_backward", backend::Divisor::clamped_length, x, options), dy, stats, {dx},
           workspace);
}

BufferSizes weight_norm_sizes(const Tensor& v, const WeightNormOptions& options) {
  return sizes(describe_weight_norm("weight_norm_sizes", v, {}, options), Weight::always);
}

void weight_norm_forward(const Tensor& v, const Tensor& g, Tensor w, Tensor stats, Tensor workspace,
                         const WeightNormOptions& options) {
  require_defined("weight_norm_forward", "g", g);
  forward(describe_weight_norm("weight_norm_forward", v, g, options), w, stats, workspace);
}

void weight_norm_backward(const Tensor& dw, const Tensor& v, const Tensor& g, const Tensor& stats,
                          const WeightNormGrads& grads, Tensor workspace, const WeightNormOptions& options) {
  require_defined("weight_norm_backward", "g", g);
  backward(describe_weight_norm("weight_norm_backward", v, g, options), dw, stats, {grads.dv, grads.dg}, workspace);
}

BufferSizes group_norm_sizes(const Tensor& x, int64_t groups, const GroupNormOptions& options) {
  if (has_steps(options)) return {0, 0};
  return sizes(describe_group_norm("group_norm_sizes", x, groups, {}, {}, options), Weight::optional);
}

void group_norm_forward(const Tensor& x, int64_t groups, const Tensor& weight, const Tensor& bias, Tensor y,
                        Tensor stats, Tensor workspace, const GroupNormOptions& options) {
  constexpr std::string_view kName = "group_norm_forward";
  if (has_steps(options)) return group_steps_forward(kName, x, groups, weight, bias, y, options);
  forward(describe_group_norm(kName, x, groups, weight, bias, options), y, stats, workspace);
}

void group_norm_backward(const Tensor& dy, const Tensor& x, int64_t groups, const Tensor& weight, const Tensor& bias,
                         const Tensor& stats, const GroupNormGrads& grads, Tensor workspace,
                         const GroupNormOptions& options) {
  constexpr std::string_view kName = "group_norm_backward";
  if (has_steps(options)) return group_steps_backward(kName, dy, x, groups, weight, bias, grads, options);
  backward(describe_group_norm(kName, x, groups, weight, bias, options), dy, stats, grads, workspace);
}

void group_norm_moments(const Tensor& x, int64_t groups, const Tensor& stats, Tensor mean, Tensor variance,
                        const GroupNormOptions& options) {
  const NormCall call = describe_group_norm("group_norm_moments", x, groups, {}, {}, options);
  backend::NormMoments job{{direct_norm(call)}};
  Arguments arguments(call);
  job.targets.mean = arguments.floating_result("mean", mean, {call.norm.samples, groups});
  job.targets.variance = arguments.floating_result("variance", variance, {call.norm.samples, groups});
  if (x.numel() == 0) return;
  point_to(job, {}, {}, call.padding_mask);
  job.stats = arguments.bytes("stats", stats, stats_bytes(call, job), false).data();
  arguments.count_changes();
  backend_of(x).norm_moments(job);
}

}  // namespace norma::kernels
// NOLINTEND(performance-unnecessary-value-param)
