// The one node that a norm puts into PyTorch's graph.
#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/zeros.h>
#include <ATen/record_function.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/csrc/jit/python/pybind_utils.h>

#include <algorithm>
#include <utility>

#include "python/call.hpp"

namespace norma::pytorch {
namespace {

using torch::autograd::AutogradContext;
using Input = std::optional<at::Tensor>;

Tensors call_operator(const c10::OperatorHandle& op, torch::jit::Stack stack, const Call& call) {
  stack.insert(stack.end(), call.values.begin(), call.values.begin() + Call::kOfOperator);
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  op.callBoxed(stack);
  return stack.back().toTensorVector();
}

Tensors run_forward(const Call& call, bool is_direct) {
  static const auto op = c10::Dispatcher::singleton().findSchemaOrThrow("norma::norm_forward", "");
  if (!is_direct) return call_operator(op, {}, call);
  RECORD_FUNCTION("norma::norm_forward", std::vector<c10::IValue>());
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  return forward(call);
}

Tensors run_backward(const Backward& given, Call& call) {
  static const auto op = c10::Dispatcher::singleton().findSchemaOrThrow("norma::norm_backward", "");
  const auto is_plain = [](const c10::IValue& value) {
    return !value.isTensor() || !at::isTensorSubclassLike(value.toTensor());
  };
  const Input dsum = given.dsum.defined() ? Input(given.dsum) : Input();
  if (!is_plain(given.dy) || !is_plain(dsum) || !is_plain(given.stats) || !std::ranges::all_of(call.values, is_plain)) {
    c10::impl::GenericList sizes(c10::SymIntType::get());
    for (const c10::IValue& size : call.each_size()) sizes.push_back(size);
    call.values[Call::sizes] = sizes;
    return call_operator(op, {given.dy, dsum, given.source, given.stats, given.x_dtype, given.sum_dtype, given.needs},
                         call);
  }
  RECORD_FUNCTION("norma::norm_backward", std::vector<c10::IValue>());
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  return backward(given, call);
}

/// `_formulas.gradients`, for a pass that is recorded or that takes many gradients at once.
Tensors formula_backward(const Backward& given, const Call& call, const at::Tensor& stand_in) {
  const py::gil_scoped_acquire gil;
  const py::dict keywords;
  for (int index = 0; index < Call::kOfOperator; ++index) {
    keywords[arguments()[index].name().c_str()] = torch::jit::toPyObject(call[index]);
  }
  const py::object gradients = py::module_::import("norma_torch._formulas").attr("gradients");
  return gradients(given.dy, given.dsum, given.source, given.stats, stand_in, given.needs, keywords).cast<Tensors>();
}

bool is_batched(const at::Tensor& grad) {
  return grad.defined() && (grad.key_set().has(c10::DispatchKey::Batched) ||
                            c10::impl::tls_is_dispatch_key_included(c10::DispatchKey::FuncTorchDynamicLayerFrontMode));
}

/// Its inputs are the differentiable roles. Its results are y, any sum, and under memory_efficient a stand-in for x.
struct Norm : torch::autograd::Function<Norm> {
  static constexpr bool is_traceable = true;  // NOLINT(readability-identifier-naming): PyTorch asks for this name

  /// Whether the backward pass reads the input itself.
  static bool is_saved(const Call& call, int role) {
    return role == Role::x ? call.has(Role::branch_scale) : role != Role::residual;
  }

  template <class... Inputs>
  static Tensors forward(AutogradContext* context, Call& call, bool is_direct, const Inputs&... /*inputs*/) {
    Tensors results = run_forward(call, is_direct), saved;
    const at::Tensor &x = call.input(Role::x).toTensor(), &sum = call.has(Role::residual) ? results[1] : x;
    const bool from_output = call[Call::memory_efficient].toBool();
    saved.reserve(Role::kSaved);
    saved.push_back(std::move(results.back())), results.pop_back();
    saved.push_back(from_output ? results[0] : sum);

    // The values, with true for each tensor. Compiled autograd can hash and convert tuples, but not lists.
    std::vector<c10::IValue> values(Call::kOfOperator + 2);
    for (int index = 0; index < Call::kOfOperator; ++index) values[index] = call[index].isTensor() ? true : call[index];
    values[Call::sizes] = c10::ivalue::Tuple::create(call.each_size());
    values[Call::out_dtype] = results[0].scalar_type();
    values[Call::kOfOperator] = x.scalar_type(), values.back() = sum.scalar_type();
    context->saved_data["call"] = c10::ivalue::Tuple::create(std::move(values));
    for (int role = 0; role < Role::kSaved; ++role) {
      if (call.has(role) && is_saved(call, role)) saved.push_back(call.input(role).toTensor());
    }
    // Double backward needs a way to the sum's gradient. This result, which holds one element, passes its own on.
    if (from_output) saved.push_back(results.emplace_back(at::zeros({}, sum.options()).expand_symint(sum.sym_sizes())));
    context->save_for_backward(std::move(saved));
    context->set_materialize_grads(false);
    return results;
  }

  static Tensors backward(AutogradContext* context, const Tensors& grads) {
    const Tensors saved = context->get_saved_variables();
    const auto values = context->saved_data["call"].toTupleRef().elements().asArrayRef();
    Backward given{
        grads[0], {}, saved[1], saved[0], values[Call::kOfOperator].toScalarType(), values.back().toScalarType(), 0};
    Call call;
    std::copy_n(values.begin(), Call::kOfOperator, call.values.begin());
    for (int role = 0, edge = 0, next = 2; role < Role::kSaved; ++role) {
      if (!call.has(role)) continue;
      call.input(role) = is_saved(call, role) ? saved[next++] : given.source;
      if (role < Role::kDifferentiable && context->needs_input_grad(edge++)) given.needs |= 1 << role;
    }
    for (const at::Tensor& grad : std::span(grads).subspan(1)) {
      if (grad.defined()) given.dsum = given.dsum.defined() ? given.dsum.add(grad) : grad;
    }

    Tensors result(2 + Role::kDifferentiable);
    const auto by_role = std::span(result).subspan(2);
    const bool shares_dx = call.has(Role::residual) && !call.has(Role::branch_scale);
    if (shares_dx && (given.needs & 1) != 0) given.needs = (given.needs ^ 1) | 1 << Role::residual;
    if (!given.dy.defined() && (!call.has(Role::branch_scale) || !given.dsum.defined())) {
      by_role[call.has(Role::residual) ? Role::residual : Role::x] = given.dsum;
    } else {
      if (!given.dy.defined())
        given.dy = at::zeros_symint(given.source.sym_sizes(),
                                    given.source.options().dtype(call[Call::out_dtype].toScalarType()));
      const bool needs_formula = at::GradMode::is_enabled() || is_batched(given.dy) || is_batched(given.dsum);
      const Tensors found =
          needs_formula
              ? formula_backward(given, call, call[Call::memory_efficient].toBool() ? saved.back() : at::Tensor())
              : run_backward(given, call);
      for (int role = 0, next = 0; role < Role::kDifferentiable; ++role) {
        if ((given.needs >> role & 1) != 0) by_role[role] = found[next++];
      }
    }
    if (shares_dx) by_role[Role::x] = by_role[Role::residual];
    return result;
  }
};

}  // namespace

Tensors differentiable(Call&& call, bool is_direct) {
  const auto needs_grad = [&](int role) { return call.has(role) && call.input(role).toTensor().requires_grad(); };
  const auto roles = std::make_integer_sequence<int, Role::kDifferentiable>();
  return [&]<int... Roles>(std::integer_sequence<int, Roles...> /*roles*/) {
    if (!at::GradMode::is_enabled() || !(needs_grad(Roles) || ...)) {
      Tensors results = run_forward(call, is_direct);
      results.pop_back();
      return results;
    }
    Tensors results = Norm::apply(call, is_direct, call.input(Roles).toOptional<at::Tensor>()...);
    if (call[Call::memory_efficient].toBool()) results.pop_back();
    return results;
  }
  (roles);
}

}  // namespace norma::pytorch
