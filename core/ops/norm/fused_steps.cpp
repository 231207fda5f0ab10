// Runs and records a row norm with its steps as one job.
#include <norma/create.hpp>
#include <norma/ops.hpp>

#include "core/autograd/pass.hpp"
#include "core/ops/broadcast.hpp"
#include "core/ops/norm/steps.hpp"
#include "core/tensor/layout.hpp"

namespace norma::detail {
namespace {

using backend::RowSteps;

/// The count of consecutive rows that share each row of `factor`, or 0 if they share it in another way.
int64_t run_of(const Shape& factor, const Shape& x, int norm_axis) {
  int64_t run = 1;
  bool is_shared = true;
  for (int axis = x.rank() - 1; axis >= 0; --axis) {
    if (axis == norm_axis || x[axis] == 1) continue;
    if (factor[axis] == 1 && !is_shared) return 0;
    is_shared = factor[axis] == 1;
    if (is_shared) run *= x[axis];
  }
  return factor[norm_axis] == x[norm_axis] ? run : 0;
}

/// The tensor as its device's job reads it. The CPU's reads any, and a GPU's may need a copy.
Tensor as_rows(const Tensor& tensor, std::optional<DType> dtype = {}) {
  return tensor.defined() && tensor.device().is_cuda() ? rows_for_gpu(tensor, dtype.value_or(tensor.dtype())) : tensor;
}
bool is_writable_as_rows(const Tensor& view) { return !view.device().is_cuda() || has_rows_of_packs(view); }
Tensor as_factor(const Tensor& factor, const Tensor& sum) {
  if (!factor.defined() || !factor.device().is_cuda()) return factor;
  return aligned(factor, factor.dtype() == sum.dtype() ? sum.dtype() : backend::wide_dtype(sum.dtype()));
}

RowSteps job_for(const StepsCall& call, const Tensor& weight, const Tensor& bias, const Tensor& stats, int64_t run) {
  RowSteps job{call.norm.norm};
  job.x_dtype = job.y_dtype = call.wide;
  job.gate_first = call.gate_first;
  job.activation = call.activation;
  job.scale_offset = call.scale_offset;
  job.run = run;
  job.stats = stats.data_ptr();
  point_to(job, weight, bias, {});
  return job;
}

struct StepsGradient {
  StepsCall call;  // without its tensors
  int64_t run;
  Layout layout;
  DType x_dtype;
  Tensor stats;
  Saved sum, x, weight, bias, scale, shift, branch_scale, gate, cos, sin;

  /// Takes the gradients of {out, sum}, and gives those of StepsCall::inputs.
  std::vector<Tensor> operator()(const BackwardContext& context) const {
    const Tensor dsum = context.grads.size() > 1 ? context.grads[1] : Tensor();
    if (context.grads[0].defined()) return context.is_recorded ? composed(context) : fused(context, dsum);
    const Tensor factor = branch_scale.get();
    if (!factor.defined()) return {dsum, dsum, {}, {}, {}, {}, {}, {}};
    return {
        dsum * factor.to(call.wide), dsum, {}, {}, {}, {}, sum_to(dsum.to(call.wide) * x.get(), factor.shape()), {}};
  }

  std::vector<Tensor> composed(const BackwardContext& context) const {
    const auto widened = [&](const Saved& saved) {
      const Tensor tensor = saved.get();
      return tensor.defined() ? tensor.detach().to(call.wide) : tensor;
    };
    // Any residual will do that gives the saved sum.
    const Tensor total = widened(sum), factor = widened(branch_scale), branch = factor.defined() ? widened(x) : total;
    const Tensor residual =
        context.grads.size() == 1 ? Tensor() : total - (factor.defined() ? branch * factor : branch);
    StepsCall again = call;
    again.norm.out_dtype = call.wide, again.cos = cos.get(), again.sin = sin.get();
    return differentiate(
        context,
        {branch, residual, widened(weight), widened(bias), widened(scale), widened(shift), factor, widened(gate)},
        [&](const std::vector<Tensor>& inputs) {
          again.inputs = {inputs[0], inputs[1], inputs[2], inputs[3], inputs[4], inputs[5], inputs[6], inputs[7]};
          const AddNormResult result = composed_steps(again);
          return residual.defined() ? std::vector{result.out, result.sum} : std::vector{result.out};
        });
  }

  std::vector<Tensor> fused(const BackwardContext& context, const Tensor& dsum) const {
    const Tensor total = sum.get();
    const Shape shape = total.shape();
    // An input that is a slice of a projection may get its gradient inside the projection's, with no copy.
    std::vector<int> placed;
    const auto like_x = [&](int input, DType dtype) {
      if (!context.needs(input)) return Tensor();
      const bool adds = context.grads.size() > 1;
      Tensor place = adds ? Tensor() : context.pass->claim_place(context.edges[input], is_writable_as_rows);
      if (!place.defined()) return empty_in(layout, shape, {dtype, total.device()});
      placed.push_back(input);
      return place;
    };
    const auto like = [&](int input, const Saved& saved) {
      return context.needs(input) ? empty(saved.get().shape(), saved.get().options()) : Tensor();
    };
    // The job writes a factor's gradient as rows.
    const auto like_factor = [&](int input, const Saved& saved) {
      if (!context.needs(input)) return Tensor();
      const Tensor factor = saved.get();
      return with_axis_moved(empty(with_axis_moved(factor, call.axis, -1).shape(), factor.options()), -1, call.axis);
    };
    const bool shares_dx =
        context.needs(0) && context.needs(1) && !branch_scale.get().defined() && x_dtype == total.dtype();
    std::vector grads = {shares_dx ? Tensor() : like_x(0, x_dtype),
                         like_x(1, total.dtype()),
                         like(2, weight),
                         like(3, bias),
                         like_factor(4, scale),
                         like_factor(5, shift),
                         like_factor(6, branch_scale),
                         context.needs(7) ? like_x(7, gate.get().dtype()) : Tensor()};
    RowSteps job = job_for(call, weight.get(), bias.get(), stats, run);
    job.dweight = array_of(grads[2]), job.dbias = array_of(grads[3]);
    job.dscale = array_of(grads[4]), job.dshift = array_of(grads[5]), job.dbranch_scale = array_of(grads[6]);
    const TensorsByRole operands = {{RowSteps::x, as_rows(x.get())},
                                    {RowSteps::branch_scale, as_factor(branch_scale.get(), total)},
                                    {RowSteps::sum, as_rows(total)},
                                    {RowSteps::gate, as_rows(gate.get())},
                                    {RowSteps::scale, as_factor(scale.get(), total)},
                                    {RowSteps::shift, as_factor(shift.get(), total)},
                                    {RowSteps::cos, cos.get()},
                                    {RowSteps::sin, sin.get()},
                                    {RowSteps::dy, as_rows(context.grads[0], call.norm.out_dtype)},
                                    {RowSteps::dsum, as_rows(dsum, total.dtype())},
                                    {RowSteps::dx, grads[0]},
                                    {RowSteps::dresidual, grads[1]},
                                    {RowSteps::dgate, grads[7]}};
    point_to_rows(job, shape, call.axis, operands);
    if (!backend_of(total).row_steps(job))
      fail("{}: the device has fused the steps forward, but not backward", call.norm.name);
    if (shares_dx) grads[0] = grads[1];
    for (const int input : placed) grads[input] = {};
    return grads;
  }
};

/// The run that all the factors have, or 0 if there is none.
int64_t common_run(const StepsCall& call) {
  const StepsCall::Inputs& in = call.inputs;
  std::optional<int64_t> common;
  for (const Tensor& factor : {in.scale, in.shift, in.branch_scale}) {
    if (!factor.defined()) continue;
    const int64_t run = run_of(factor.shape(), in.x.shape(), call.axis);
    if (common.value_or(run) != run) return 0;
    common = run;
  }
  return common.value_or(1);
}

}  // namespace

void point_to_rows(RowSteps& job, const Shape& shape, int norm_axis, const TensorsByRole& tensors) {
  std::array<Strides, RowSteps::roles> strides = {};
  for (const auto& [role, tensor] : tensors) {
    if (!tensor.defined()) continue;
    const bool is_half = role == RowSteps::cos || role == RowSteps::sin;
    strides[role] = broadcast_view("norm", tensor, is_half ? shape.with(-1, shape[-1] / 2) : shape).strides;
    job.tensors[role] = {array_of(tensor), {strides[role][norm_axis]}};
  }
  job.sizes = {shape[norm_axis], 1};
  job.rank = 1;
  for (int axis = shape.rank() - 1; axis >= 0; --axis) {
    if (axis == norm_axis || shape[axis] == 1) continue;
    bool joins = job.rank > 1;
    for (int role = 0; role < RowSteps::roles; ++role) {
      auto& found = job.tensors[role].strides;
      found[job.rank] = strides[role][axis];
      joins = joins && found[job.rank] == found[job.rank - 1] * job.sizes[job.rank - 1];
    }
    joins ? job.sizes[job.rank - 1] *= shape[axis] : job.sizes[job.rank++] = shape[axis];
  }
  job.rank = std::max(job.rank, 2);
}

std::optional<AddNormResult> fused_steps(const StepsCall& call) {
  const StepsCall::Inputs& in = call.inputs;
  const Shape shape = in.x.shape();
  const bool is_rare = call.round_before_weight || call.norm.memory_efficient ||
                       call.norm.norm.channels != shape[call.axis] ||
                       (call.cos.defined() && call.axis != shape.rank() - 1);
  if (is_rare || shape.numel() == 0) return {};
  const int64_t run = common_run(call);
  if (run == 0) return {};
  return in.x.device().is_cuda() ? fused_steps_on_gpu(call, run)
                                 : run_steps_job(with_wide_factors(call), run, layout_of(in.x));
}

std::optional<AddNormResult> run_steps_job(const StepsCall& call, int64_t run, Layout layout) {
  const StepsCall::Inputs& in = call.inputs;
  const Shape shape = in.x.shape();
  const bool adds = in.residual.defined();
  const Tensor weight = packed(in.weight), bias = packed(in.bias);
  const Tensor y = empty_in(layout, shape, {call.norm.out_dtype, in.x.device()});
  const Tensor sum = adds ? empty_in(layout, shape, in.residual.options()) : in.x;
  const Tensor stats = empty({call.norm.norm.rows(), backend::kMaxStatFields}, {call.wide, in.x.device()});
  RowSteps job = job_for(call, weight, bias, stats, run);
  const TensorsByRole operands = {{RowSteps::x, adds ? as_rows(in.x) : Tensor()},
                                  {RowSteps::residual, as_rows(in.residual)},
                                  {RowSteps::branch_scale, as_factor(in.branch_scale, sum)},
                                  {RowSteps::sum, as_rows(sum)},
                                  {RowSteps::gate, as_rows(in.gate)},
                                  {RowSteps::scale, as_factor(in.scale, sum)},
                                  {RowSteps::shift, as_factor(in.shift, sum)},
                                  {RowSteps::cos, call.cos},
                                  {RowSteps::sin, call.sin},
                                  {RowSteps::y, y}};
  point_to_rows(job, shape, call.axis, operands);
  if (!backend_of(y).row_steps(job)) return {};

  std::vector<Tensor> results = {y};
  if (adds) results.push_back(sum);
  for (const Tensor& result : results) {
    note_norm(result, call.norm, in.x, in.residual, in.weight, in.bias, in.scale, in.shift, in.branch_scale, in.gate,
              call.cos, call.sin, call.gate_first, call.activation, call.scale_offset);
  }
  if (is_recorded(in.x, in.residual, in.weight, in.bias, in.scale, in.shift, in.branch_scale, in.gate)) {
    StepsCall bare = call;
    bare.inputs = {};
    bare.norm.x = bare.norm.weight = bare.norm.bias = bare.cos = bare.sin = {};
    StepsGradient gradient{std::move(bare),
                           run,
                           layout,
                           in.x.dtype(),
                           stats,
                           save(sum),
                           save(in.branch_scale.defined() ? in.x : Tensor()),
                           save(weight),
                           save(bias),
                           save(in.scale),
                           save(in.shift),
                           save(in.branch_scale),
                           save(in.gate),
                           save(call.cos),
                           save(call.sin)};
    results = record(call.norm.name, std::move(results),
                     {in.x, in.residual, in.weight, in.bias, in.scale, in.shift, in.branch_scale, in.gate},
                     std::move(gradient), kTwiceDifferentiable);
  }
  return AddNormResult{results[0], adds ? results[1] : Tensor()};
}

}  // namespace norma::detail
