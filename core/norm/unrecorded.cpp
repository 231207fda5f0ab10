// Either pass of any call, into tensors that the caller owns.
#include <norma/create.hpp>

#include "core/autograd/tape.hpp"
#include "core/base/trace.hpp"
#include "core/norm/call.hpp"

namespace norma::detail {
namespace {

bool is_same_handle(const Tensor& a, const Tensor& b) {
  return a.defined() ? b.defined() && &a.impl() == &b.impl() : !b.defined();
}

/// The backward pass of a call whose parameters may be folded, or which may be composed. A tape of its own takes the
/// gradients through those operations. The job writes all others in place.
void backward_with_tape(NormCall& call, NormPass& pass) {
  const auto buffers = pass.grads;
  std::vector<Tensor> leaves;
  for (int role = 0; role < Role::kDifferentiable; ++role) {
    if (buffers[role].defined()) leaves.push_back(call.in[role] = call.in[role].detach().set_requires_grad());
  }
  Tape tape(leaves);
  std::vector<Tensor> ends, grads_of_ends;
  NormCall job = call;
  const bool has_job = restate(job);
  for (int role = 0; role < Role::kDifferentiable; ++role) {
    const Tensor& folded = job.in[role];
    if (is_same_handle(folded, call.in[role])) continue;
    pass.grads[role] = recording_tape()->needs_grad(folded) ? empty(folded.shape(), folded.options()) : Tensor();
    ends.push_back(folded), grads_of_ends.push_back(pass.grads[role]);
  }
  if (!has_job || !run_norm(job, pass)) {
    const AddNormResult results = composed_norm(call, {}, pass.source);
    ends = {results.out, results.sum}, grads_of_ends = {pass.dy, pass.dsum}, pass.grads = {};
  }
  std::vector<Tensor> unwritten;
  leaves.clear();
  for (int role = 0; role < Role::kDifferentiable; ++role) {
    if (!buffers[role].defined() || is_same_handle(buffers[role], pass.grads[role])) continue;
    leaves.push_back(call.in[role]), unwritten.push_back(buffers[role]);
  }
  if (leaves.empty()) return;
  const Tensor root = record("results", zeros({}), ends, [&](const Tensor& /*one*/) { return grads_of_ends; });
  const std::vector<Tensor> found = tape.gradients(root, leaves, {.loss_scale = 1});  // whatever the Autocast
  for (std::size_t i = 0; i < found.size(); ++i) unwritten[i].copy_from(found[i]);
}

}  // namespace

void run_unrecorded(NormCall&& call, NormPass&& pass) {
  if (call.is_plain || pass.dy.defined()) {
    const backend::Trace trace(call.name);
    if (!call.is_plain) return backward_with_tape(call, pass);
    if (!restate(call) || !run_norm(call, pass)) fail("{}: the device has refused strided rows", call.name);
    return;
  }
  const NoGrad constant;
  Tensor y = pass.y, sum = pass.sum;
  const AddNormResult found = record_norm(std::move(call), std::move(pass));
  if (!is_same_handle(found.out, y)) y.copy_from(found.out);
  if (!is_same_handle(found.sum, sum)) sum.copy_from(found.sum);
}

int64_t stats_bytes(const NormCall& call) {
  const Tensor &x = call.in[Role::x], &residual = call.in[Role::residual];
  if (x.numel() == 0 || call.uses_running_statistics) return 0;
  const DType dtype = promote(promote(x.dtype(), (residual.defined() ? residual : x).dtype()), call.out_dtype);
  const int fields = backend::stat_fields_of(call.norm.centred, call.in[Role::padding_mask].defined());
  return call.norm.rows() * fields * size_of(backend::wide_dtype(dtype));
}

}  // namespace norma::detail
