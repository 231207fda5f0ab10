#include "core/ops/norm/run.hpp"

#include <norma/create.hpp>
#include <norma/ops.hpp>
#include <utility>

#include "core/autograd/tape.hpp"
#include "core/base/trace.hpp"
#include "core/ops/broadcast.hpp"
#include "core/ops/norm/composed.hpp"
#include "core/tensor/map.hpp"

namespace norma::detail {
namespace {

/// Restates the problem in the simplest sizes that mean the same, so that the kernels see fewer cases.
void simplify(backend::Norm& norm, const NormCall& call) {
  const bool modulated = call.sample_scale.defined() || call.sample_shift.defined();
  const bool has_parameters = call.weight.defined() || call.bias.defined() || modulated;
  const bool one_scale_per_group = norm.weight_per_group || !has_parameters;
  const bool masked = call.padding_mask.defined();
  if (masked && modulated) return;  // only the kernels for columns take both
  if (norm.positions == 1 || norm.all_channels() == 1) norm.channels_last = false;
  if (norm.groups == 1 && one_scale_per_group && !masked) norm.channels_last = false;
  if (!norm.channels_last && one_scale_per_group && !masked) {
    norm.positions *= std::exchange(norm.channels, 1);
    norm.weight_per_group = false;
  }
}

/// The kernels take one dtype, or f32 rows with a 16-bit result. Other mixes run in a dtype that holds both,
/// so that each result is still rounded once.
void choose_dtypes(backend::Norm& norm, DType in, DType out) {
  norm.x_dtype = promote(in, out);
  norm.y_dtype = norm.x_dtype == DType::f32 && !norm.channels_last ? out : norm.x_dtype;
}

struct NormGradient {
  backend::Norm norm;
  bool from_output;
  Saved source, weight, bias, mask, scale, shift;
  Tensor stats;

  /// Takes the gradients of {out, sum}, and gives those of {x, weight, bias, residual, scale, shift}.
  std::vector<Tensor> operator()(const BackwardContext& context) const {
    const Tensor dsum = context.grads.size() > 1 ? context.grads[1] : Tensor();
    if (!context.grads[0].defined()) return {dsum, {}, {}, dsum, {}, {}};
    return context.is_recorded && stats.defined() ? composed(context) : fused(context, dsum);
  }

  std::vector<Tensor> composed(const BackwardContext& context) const {
    const auto widened = [&](const Saved& saved) {
      const Tensor tensor = saved.get();
      return tensor.defined() ? tensor.detach().to(stats.dtype()) : tensor;
    };
    const NormParameters parameters = {widened(weight), widened(bias), mask.get(), widened(scale), widened(shift)};
    Tensor x = widened(source);
    if (from_output) {
      fused(context, {});  // which reports a scale of zero
      x = rebuilt_norm_input(norm, x, stats, parameters);
    }
    // Only x + residual matters, so the saved sum stands in for x, and zeros for the residual.
    const bool adds = context.grads.size() > 1;
    const Tensor residual = adds ? zeros({}, x.options()).expand(x.shape()) : Tensor();
    return differentiate(context, {x, parameters.weight, parameters.bias, residual, parameters.scale, parameters.shift},
                         [&](const std::vector<Tensor>& in) {
                           const Tensor sum = adds ? in[0] + in[3] : in[0];
                           const Tensor y = composed_norm(
                               norm, sum, {in[1], in[2], parameters.padding_mask, in[4], in[5]}, context.grads[0]);
                           return adds ? std::vector{y, sum} : std::vector{y};
                         });
  }

  std::vector<Tensor> fused(const BackwardContext& context, const Tensor& dsum) const {
    backend::NormBackward job{norm};
    const Tensor x = aligned(source.get(), from_output ? norm.y_dtype : norm.x_dtype);
    const Tensor dy = aligned(context.grads[0], norm.y_dtype);
    const Tensor added = aligned(dsum, norm.x_dtype);
    const bool needs_dx = context.needs(0) || context.needs(3);
    const Tensor dx = needs_dx ? empty(x.shape(), {norm.x_dtype, x.device()}) : Tensor();
    const auto parameter_grad = [&](int input, const Saved& parameter) {
      if (!context.needs(input)) return Tensor();
      const Tensor like = parameter.get();
      return x.numel() > 0 ? empty(like.shape(), like.options()) : zeros(like.shape(), like.options());
    };
    const Tensor dweight = parameter_grad(1, weight);
    const Tensor dbias = parameter_grad(2, bias);
    const Tensor dscale = parameter_grad(4, scale), dshift = parameter_grad(5, shift);
    if (x.numel() > 0) {
      point_to(job, weight.get(), bias.get(), mask.get());
      job.sample_scale = array_of(scale.get());
      job.sample_shift = array_of(shift.get());
      job.x = array_of(x).data;
      job.from_output = from_output;
      job.dy = dy.data_ptr();
      job.stats = stats.data_ptr();
      job.dsum = array_of(added).data;
      job.dx = array_of(dx).data;
      job.dweight = array_of(dweight);
      job.dbias = array_of(dbias);
      job.dsample_scale = array_of(dscale);
      job.dsample_shift = array_of(dshift);
      backend_of(x).norm_backward(job, {});
    }
    // A leaf takes its gradient without a copy only if there is no second handle to it.
    return {context.needs(0) ? dx : Tensor(), dweight, dbias, context.needs(3) ? dx : Tensor(), dscale, dshift};
  }
};

}  // namespace

Tensor aligned(const Tensor& tensor, DType dtype) {
  Tensor result = packed(tensor, dtype);
  const auto address = reinterpret_cast<std::uintptr_t>(array_of(result).data);
  return address % 16 == 0 ? result : copy_of(result, result.options());
}

backend::Norm plan_norm(const NormCall& call, DType in) {
  backend::Norm norm = call.norm;
  simplify(norm, call);
  choose_dtypes(norm, in, call.out_dtype);
  return norm;
}

void point_to(backend::Norm& norm, const Tensor& weight, const Tensor& bias, const Tensor& mask) {
  norm.weight = array_of(weight);
  norm.bias = array_of(bias);
  norm.padding = array_of(mask).as<std::uint8_t>();
  norm.derive();
}

AddNormResult run_norm(const NormCall& call, const backend::MomentTargets& moments) {
  const backend::Trace trace(call.name);
  const bool adds = call.residual.defined();
  const DType in_dtype = adds ? call.residual.dtype() : call.x.dtype();
  backend::NormForward job{plan_norm(call, promote(call.x.dtype(), in_dtype))};
  if (job.relu && !job.channels_last) {  // the kernels for rows lack it
    NormCall plain = call;
    plain.norm.relu = false;
    const AddNormResult result = run_norm(plain, moments);
    return {relu(result.out), result.sum};
  }

  // The kernels add an x and a residual of their own dtype. Any other sum is made first, and normalised as it is.
  const bool fuses_add = adds && job.x_dtype == in_dtype && call.x.dtype() == in_dtype;
  Tensor sum = adds ? empty(call.x.shape(), call.residual.options()) : Tensor();
  if (adds && !fuses_add) {
    const bool is_exact = job.x_dtype == in_dtype && in_dtype == DType::f32;  // in that f32 rounds the sum only once
    map_into(sum.impl(), MapOp::add, is_exact ? DType::f32 : DType::f64, {call.x, call.residual});
  }

  const Tensor x = aligned(adds && !fuses_add ? sum : call.x, job.x_dtype);
  const Tensor residual = fuses_add ? aligned(call.residual, job.x_dtype) : Tensor();
  const Tensor weight = packed(call.weight);
  const Tensor bias = packed(call.bias);
  const Tensor mask = packed(call.padding_mask);
  const Tensor scale = packed(call.sample_scale), shift = packed(call.sample_shift);
  point_to(job, weight, bias, mask);
  job.sample_scale = array_of(scale);
  job.sample_shift = array_of(shift);
  Tensor y = empty(x.shape(), {job.y_dtype, x.device()});
  Tensor stats;
  if (x.numel() > 0) {
    stats = empty({job.rows(), job.stat_fields}, {backend::wide_dtype(job.x_dtype), x.device()});
    job.x = array_of(x).data;
    job.y = array_of(y).data;
    job.stats = stats.data_ptr();
    job.residual = array_of(residual).data;
    job.sum = fuses_add ? array_of(sum).data : nullptr;
    moments.mean ? backend_of(x).norm_moments({job, moments}) : backend_of(x).norm_forward(job, {});
  }
  note_norm(y, call);
  if (fuses_add) note_work(sum.impl(), call.x, call.residual);
  y = packed(y, call.out_dtype);
  if (!is_recorded(call.x, call.weight, call.bias, call.residual, call.sample_scale, call.sample_shift))
    return {y, sum};

  const Tensor& source = call.memory_efficient ? y : (adds ? sum : call.x);
  NormGradient gradient{job,        call.memory_efficient, save(source), save(weight), save(bias),
                        save(mask), save(scale),           save(shift),  stats};
  std::vector<Tensor> results = {y};
  if (adds) results.push_back(sum);
  results = record(call.name, std::move(results),
                   {call.x, call.weight, call.bias, call.residual, call.sample_scale, call.sample_shift},
                   std::move(gradient), kTwiceDifferentiable);
  return {results[0], adds ? results[1] : Tensor()};
}

}  // namespace norma::detail
