// The one node that a norm puts on the tape.
#include <algorithm>
#include <norma/create.hpp>
#include <norma/ops.hpp>

#include "core/autograd/pass.hpp"
#include "core/base/trace.hpp"
#include "core/norm/call.hpp"
#include "core/ops/broadcast.hpp"
#include "core/ops/elementwise.hpp"
#include "core/tensor/by_products.hpp"
#include "core/tensor/layout.hpp"

namespace norma::detail {
namespace {

struct NormGradient {
  static constexpr int64_t kLargeCall = 1 << 20;  // elements; a smaller call has a kernel that needs no second launch
  NormForm form;
  DType x_dtype;
  Tensor stats;
  Saved source;
  std::vector<Saved> inputs;  // by Role, up to the last one that the call has

  /// Takes the gradients of {out, sum}, and gives those of the inputs by Role.
  std::vector<Tensor> operator()(const BackwardContext& context) const {
    const Tensor dsum = context.grads.size() > 1 ? context.grads[1] : Tensor();
    if (!context.grads[0].defined()) return through_sum(context, dsum);
    const bool spares_dy = is_spare(context, context.grads[0]);
    NormCall call = saved_call();
    NormPass pass;
    pass.stats = stats, pass.source = source.get(), pass.dy = context.grads[0], pass.dsum = dsum;
    if (pass.dy.dtype() != form.out_dtype) call.out_dtype = call.norm.y_dtype = pass.dy.dtype();  // of a rounded copy
    if (const auto slope = context.pass->take_slope()) {
      call.norm.silu = slope == MapOp::silu_grad;
      call.norm.relu = slope == MapOp::relu_grad;
      pass.through_gelu = slope == MapOp::gelu_grad;
    }
    if (!context.is_recorded || !stats.defined()) return fused(context, call, pass, spares_dy);
    if (form.memory_efficient) fused(context, call, pass, false);  // which reports a scale of zero
    return composed(context, call, pass.source);
  }

  /// Whether the job may write a result over dy. A step's memory often peaks in the backward pass of its last norm.
  bool is_spare(const BackwardContext& context, const Tensor& dy) const {
    return form.may_round && !context.is_recorded && dy.numel() >= kLargeCall && dy.is_sole_owner() &&
           takes_by_products(dy);
  }

  NormCall saved_call() const {
    NormCall call{form};
    std::ranges::transform(inputs, call.in.begin(), &Saved::get);
    return call;
  }

  /// Whether the backward job can find the result again in its registers, and apply this slope at it.
  bool takes_slope(MapOp slope, const Tensor& y) const {
    const backend::Norm& norm = form.norm;
    const bool is_bare = !form.steps && !form.memory_efficient && !norm.silu && !norm.relu && !norm.weight_per_position;
    if (!is_bare || !norm.centred || norm.x_dtype != y.dtype() || x_dtype != y.dtype() || y.numel() == 0) return false;
    if (slope == MapOp::gelu_grad)
      return form.takes_dsum && y.device().is_cuda() && y.dtype() != DType::f64 && y.numel() >= kLargeCall;
    return slope == MapOp::silu_grad ? !form.takes_dsum : slope == MapOp::relu_grad && norm.channels_last;
  }

  /// The result of a norm that `takes_slope`, for a pass in which its job cannot.
  Tensor result_again() const {
    NormCall call = saved_call();
    call.in[Role::x] = source.get();
    NormPass pass;
    (void)run_norm(call, pass);  // only steps are refused
    return pass.y;
  }

  std::vector<Tensor> through_sum(const BackwardContext& context, const Tensor& dsum) const {
    std::vector<Tensor> grads(context.edges.size());
    grads[Role::x] = grads[Role::residual] = dsum;
    const Tensor factor = inputs.size() > Role::branch_scale ? inputs[Role::branch_scale].get() : Tensor();
    if (factor.defined()) {
      grads[Role::x] = dsum * factor.to(form.steps->wide);
      grads[Role::branch_scale] = sum_to(dsum.to(form.steps->wide) * inputs[Role::x].get(), factor.shape());
    }
    return grads;
  }

  std::vector<Tensor> composed(const BackwardContext& context, NormCall& call, const Tensor& saved_source) const {
    const auto widened = [&](const Tensor& saved) {
      return saved.defined() ? saved.detach().to(stats.dtype()) : saved;
    };
    auto& in = call.in;
    const auto differentiable = std::span(in).first(context.edges.size());
    std::ranges::transform(differentiable, in.begin(), widened);
    const Tensor sum =
        form.memory_efficient ? rebuilt_norm_input(call, widened(saved_source), stats) : widened(saved_source);
    // Any x and residual will do that give the saved sum.
    const bool adds = context.grads.size() > 1;
    if (in[Role::branch_scale].defined()) {
      in[Role::residual] = sum - in[Role::x] * in[Role::branch_scale];
    } else {
      in[Role::x] = sum;
      if (adds) in[Role::residual] = zeros({}, sum.options()).expand(sum.shape());
    }
    call.out_dtype = stats.dtype();
    return differentiate(context, {differentiable.begin(), differentiable.end()}, [&](const std::vector<Tensor>& tied) {
      std::ranges::copy(tied, in.begin());
      const AddNormResult result = form.steps ? composed_norm(call) : norm_formula(call, context.grads[0]);
      return adds ? std::vector{result.out, result.sum} : std::vector{result.out};
    });
  }

  std::vector<Tensor> fused(const BackwardContext& context, const NormCall& call, NormPass& pass,
                            bool spares_dy) const {
    const bool shares_dx = context.needs(Role::x) && context.needs(Role::residual) &&
                           !call.in[Role::branch_scale].defined() && (!form.steps || x_dtype == pass.source.dtype());
    const bool may_place = form.steps && context.grads.size() == 1;
    const auto suits_job = [](const Tensor& place) { return !place.device().is_cuda() || has_rows_of_packs(place); };
    std::vector<Tensor> grads(context.edges.size());
    const int first = shares_dx ? Role::residual : Role::x;
    Tensor& dx = grads[first];
    bool in_place = spares_dy && !form.steps && context.needs(first) && pass.dy.dtype() == form.norm.x_dtype;
    if (in_place) pass.grads[first] = dx = pass.dy;
    if (spares_dy) ++pass.dy.impl().storage->version;
    for (int role = first; role < std::ssize(grads); ++role) {
      if (!context.needs(role)) continue;
      // An input that is a slice of a projection may get its gradient inside the projection's, with no copy.
      if (may_place && (role == Role::x || role == Role::gate)) {
        pass.grads[role] = context.pass->claim_place(context.edges[role], suits_job);
      }
      if (!pass.grads[role].defined()) pass.grads[role] = grads[role] = empty_gradient(role, call, pass.source);
    }
    if (form.takes_dsum && grads[Role::x].defined() && !pass.through_gelu) {
      pass.dsum = context.pass->claim_gradient(context.edges[Role::x], grads[Role::x].dtype());
    }
    if (form.may_round && dx.defined() && takes_by_products(dx))
      ask_for_by_products(context, call, pass, dx, spares_dy);
    while (!run_norm(call, pass)) {
      if (std::exchange(in_place, false)) {
        pass.grads[first] = dx = empty_gradient(first, call, pass.source);
        continue;
      }
      if (!pass.through_gelu) fail("{}: the device has fused the steps forward, but not backward", form.name);
      pass.dy = times_slope("gelu", MapOp::gelu_grad, pass.dy, result_again());
      pass.through_gelu = false;
    }
    if (pass.branch_sums.defined()) leave_by_products(pass.rounded.defined() ? pass.rounded : dx, {}, pass.branch_sums);
    if (pass.rounded.defined()) leave_by_products(dx, pass.rounded);
    if (shares_dx) grads[Role::x] = dx;
    return grads;
  }

  /// If dx goes on to a 16-bit branch, the job writes that branch's gradient, and sums it for the branch's bias.
  void ask_for_by_products(const BackwardContext& context, const NormCall& call, NormPass& pass, const Tensor& dx,
                           bool spares_dy) const {
    constexpr int64_t kShortestRun = 16;  // whose sums are worth their memory
    const DType narrow = pass.dy.dtype();
    const Edge& edge = context.edges[Role::x];
    if (size_of(narrow) != 2 || edge.slot < 0 || (x_dtype != narrow && !context.pass->goes_on_as(edge, narrow))) return;
    if (dx.dtype() != narrow) pass.rounded = spares_dy ? pass.dy : empty(dx.shape(), {narrow, dx.device()});
    const bool has_runs =
        call.in[Role::scale].defined() || call.in[Role::shift].defined() || call.in[Role::branch_scale].defined();
    const int64_t rows = form.norm.rows(), run = has_runs ? form.steps->run : rows;
    if (run >= kShortestRun) pass.branch_sums = empty({rows / run, form.norm.width()}, {DType::f32, dx.device()});
  }

  Tensor empty_gradient(int role, const NormCall& call, const Tensor& sum) const {
    const Tensor& like = role == Role::x || role == Role::residual ? sum : call.in[role];
    if (&like != &sum && role != Role::gate) return empty(like.shape(), like.options());
    if (!form.steps) return empty_in(form.job_layout, sum.shape(), {form.norm.x_dtype, sum.device()});
    return empty_in(form.layout, sum.shape(), {role == Role::x ? x_dtype : like.dtype(), sum.device()});
  }
};

/// Under an Autocast, the next product would round y. A small one does that on its way.
void ask_for_rounded_copy(const NormCall& call, NormPass& pass) {
  constexpr int64_t kFewestElements = 1 << 18;
  const Tensor& x = call.in[Role::x];
  const DType dtype = product_dtype(DType::f32);
  if (size_of(dtype) != 2 || call.out_dtype != DType::f32 || x.dtype() != DType::f32 || call.memory_efficient) return;
  if (x.numel() >= kFewestElements && !pass.y.defined() && checkpoint_run() == 0)
    pass.rounded = empty(x.shape(), {dtype, x.device()});
}

/// `note_work` for the results. The running statistics, which differ in a checkpoint's second run, have no part in
/// them.
void note_results(const NormCall& call, const NormPass& pass) {
  if (checkpoint_run() == 0) return;
  const backend::Norm& n = call.norm;
  std::uint64_t given = fingerprint(n.samples, n.groups, n.channels, n.channels_last, n.centred, n.divisor, n.eps,
                                    n.weight_offset, n.zero_padding, n.silu, n.relu);
  if (const auto& s = call.steps)
    given = fingerprint(given, s->axis, s->gate_first, s->round_before_weight, s->activation, s->scale_offset);
  for (const Tensor& input : std::span(call.in).first<Role::kSaved>()) given = fingerprint(given, input);
  note_work(pass.y.impl(), given, pass.addend, pass.then_relu);
  if (pass.sum.defined()) note_work(pass.sum.impl(), given);
}

}  // namespace

FullBackward backward_after_norm(std::string_view name, const Tensor& x, MapOp grad_op) {
  const FullBackward* last = recording_tape() != nullptr ? recording_tape()->last_backward_of(x) : nullptr;
  const NormGradient* norm = last != nullptr ? last->target<NormGradient>() : nullptr;
  // Through `data_ptr()`, x may have got other values than the norm gave it.
  if (norm == nullptr || !norm->takes_slope(grad_op, x) || x.impl().storage->is_exposed) return {};
  return [name, grad_op, norm = *norm](const BackwardContext& context) {
    if (context.pass->hand_on(context.edges[0], grad_op)) return std::vector{context.grads[0]};
    const Tensor y = norm.result_again();
    return std::vector{
        input_gradient(name, grad_op, context, context.is_recorded ? recording_tape()->stand_in(0, y) : y)};
  };
}

AddNormResult record_norm(NormCall&& call, NormPass&& pass) {
  const backend::Trace trace(call.name);
  const auto is_followed = [](const Tensor& input) { return input.defined() && is_recorded(input); };
  for (const auto& [name, role] : {std::pair("cos", Role::cos), std::pair("sin", Role::sin)}) {
    if (is_followed(call.in[role]))
      fail("{}: {} needs a gradient, but gets none here; use ops::rotary", call.name, name);
  }
  // Steps that a GPU refuses are composed as they were given, and not from folded parameters.
  const auto given = call.steps && call.in[Role::x].device().is_cuda() ? std::make_unique<NormCall>(call) : nullptr;
  if (call.may_round) ask_for_rounded_copy(call, pass);
  pass.may_have_backward = recording_tape() != nullptr;
  if (!restate(call) || !run_norm(call, pass)) return composed_norm(given ? *given : call, pass.stats);
  note_results(call, pass);
  if (pass.rounded.defined()) leave_by_products(pass.y, pass.rounded);
  const auto& in = call.in;
  // Most calls have only the first roles, and each role of a node takes time.
  int count = Role::kSaved;
  while (count > Role::weight && !in[count - 1].defined()) --count;
  const auto inputs = std::span(in).first(std::min(count, Role::kDifferentiable));
  if (std::ranges::none_of(inputs, is_followed)) return {std::move(pass.y), std::move(pass.sum)};

  const bool adds = pass.sum.defined();
  NormGradient gradient{call, in[Role::x].dtype(), std::move(pass.stats),
                        save(call.memory_efficient ? pass.y : (adds ? pass.sum : in[Role::x])),
                        std::vector<Saved>(count)};
  if (in[Role::branch_scale].defined()) gradient.inputs[Role::x] = save(in[Role::x]);
  for (int role = Role::weight; role < count; ++role) gradient.inputs[role] = save(in[role]);
  std::array results = {std::move(pass.y), std::move(pass.sum)};
  record_all(call.name, std::span(results).first(adds ? 2 : 1), inputs, std::move(gradient), kTwiceDifferentiable);
  if (pass.rounded.defined() && recording_tape() != nullptr) recording_tape()->note_takes_narrow(results[0]);
  return {std::move(results[0]), std::move(results[1])};
}

}  // namespace norma::detail
