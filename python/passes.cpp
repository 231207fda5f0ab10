// The two passes of a call, into PyTorch's memory. norma_torch/_operator.py repeats the shapes of their results.
#include <torch/library.h>

#include <algorithm>
#include <norma/create.hpp>

#include "core/norm/describe.hpp"
#include "python/call.hpp"
#include "python/tensors.hpp"

namespace norma::pytorch {
namespace {

using detail::NormCall;
using Inputs = std::array<Tensor, Role::kCount>;

enum class Kind { layer_norm, rms_norm, l2_norm, normalize, weight_norm, group_norm, batch_norm };
constexpr std::array<std::string_view, 7> kNames = {"layer_norm",  "rms_norm",   "l2_norm",   "normalize",
                                                    "weight_norm", "group_norm", "batch_norm"};

Kind kind_of(const Call& call) {
  const auto* found = std::ranges::find(kNames, call[Call::kind].toStringView());
  if (found == kNames.end())
    throw Refusal(c10::str("norma::norm: got ", call[Call::kind], ", but needs a norm's name"));
  return static_cast<Kind>(found - kNames.begin());
}

Activation activation_of(const Call& call) {
  const c10::IValue& name = call[Call::activation];
  if (name.isNone()) return Activation::none;
  if (name.toStringView() == "silu") return Activation::silu;
  if (name.toStringView() == "relu") return Activation::relu;
  throw Error(c10::str(call[Call::kind], ": activation is '", name, "', but needs to be None, 'silu' or 'relu'"));
}

/// Of the results that have x's shape.
at::MemoryFormat format_of(const Call& call, const at::Tensor& x) {
  const Kind kind = kind_of(call);
  const bool has_channels = kind >= Kind::group_norm || (kind <= Kind::rms_norm && !call[Call::dim].isNone());
  if (!has_channels || (x.dim() != 4 && x.dim() != 5) || x.is_contiguous()) return at::MemoryFormat::Contiguous;
  const auto last = x.dim() == 4 ? at::MemoryFormat::ChannelsLast : at::MemoryFormat::ChannelsLast3d;
  return x.is_contiguous(last) ? last : at::MemoryFormat::Contiguous;
}

NormCall describe_kind(const Call& call, const Inputs& in) {
  const Kind kind = kind_of(call);
  const std::string_view name = kNames.at(static_cast<int>(kind));
  const detail::NormInputs inputs{in[Role::x], in[Role::weight], in[Role::bias], in[Role::residual]};
  const auto eps = call[Call::eps].toOptional<double>();
  const std::optional<int> dim = call[Call::dim].toOptional<int64_t>();
  std::optional<DType> out_dtype;
  if (!call[Call::out_dtype].isNone()) out_dtype = dtype_of(call[Call::out_dtype].toScalarType());
  Shape sizes;
  for (const c10::IValue& size : call.each_size()) sizes.push_back(size.toInt());
  if (kind <= Kind::rms_norm) {
    return describe_row_norm(
        name, kind == Kind::layer_norm ? backend::Centre::mean : backend::Centre::zero, inputs, sizes,
        {eps, call[Call::weight_offset].toDouble(), out_dtype, call[Call::memory_efficient].toBool(), in[Role::scale],
         in[Role::shift], in[Role::gate], call[Call::gate_first].toBool(), activation_of(call), in[Role::branch_scale],
         call[Call::round_before_weight].toBool(), dim, in[Role::cos], in[Role::sin]});
  }
  if (kind <= Kind::normalize) {
    const auto divisor = kind == Kind::l2_norm ? backend::Divisor::length : backend::Divisor::clamped_length;
    return detail::describe_l2_norm(name, divisor, inputs.x, {dim.value_or(-1), eps, out_dtype});
  }
  if (kind == Kind::weight_norm) {
    if (!inputs.weight.defined()) throw Error("weight_norm: g is undefined, but needs to be a tensor");
    return detail::describe_weight_norm(name, inputs.x, inputs.weight, {dim});
  }
  const bool tracks = in[Role::running_mean].defined();
  NormCall result = kind == Kind::group_norm
                        ? describe_group_norm(name, inputs, sizes.numel(),
                                              {eps.value_or(GroupNormOptions().eps), in[Role::padding_mask],
                                               call[Call::zero_padding].toBool(), false, activation_of(call),
                                               in[Role::scale], in[Role::shift]})
                        : describe_batch_norm(name, inputs, in[Role::running_mean], in[Role::running_var],
                                              {true, tracks ? call[Call::momentum].toDouble() : 0,
                                               eps.value_or(BatchNormOptions().eps), activation_of(call)});
  result.out_dtype = detail::checked_out_dtype(name, out_dtype, inputs.x);  // which autocast needs
  if (const Tensor& counter = in[Role::counter]; tracks && counter.defined() && counter.numel() == 1 &&
                                                 counter.dtype() == DType::i64 &&
                                                 counter.device() == inputs.x.device()) {
    result.in[Role::counter] = counter;
  }
  return result;
}

NormCall describe(const Call& call, const Inputs& in) try {
  NormCall result = describe_kind(call, in);
  for (int role = 0; role < Role::kCount; ++role) {
    const bool is_extra = role == Role::bias && !result.norm.centred;
    if (in[role].defined() && (is_extra || !result.in[role].defined())) {
      throw Error(c10::str(result.name, ": got ", arguments()[Call::index_of(role)].name(), ", but cannot take it"));
    }
  }
  if (call[Call::memory_efficient].toBool() && !(result.memory_efficient && result.is_plain))
    throw Error(c10::str(result.name, ": got memory_efficient, but the backward pass of this call needs x"));
  return result;
} catch (const Error& error) {
  throw Refusal(error.what());
}

Inputs borrow_inputs(const Call& call, DeviceScope& scope, at::MemoryFormat format) {
  Inputs in;
  for (int role = 0; role < Role::kCount; ++role) {
    if (call.has(role)) in[role] = scope.borrow(call.input(role).toTensor());
  }
  if (format != at::MemoryFormat::Contiguous) in[Role::x] = in[Role::x].channels_last();
  return in;
}

/// Pops an operator's last arguments.
Call call_in(torch::jit::Stack& stack) {
  Call call;
  std::move(stack.end() - Call::kOfOperator, stack.end(), call.values.begin());
  stack.resize(stack.size() - Call::kOfOperator);
  return call;
}

void boxed_forward(const c10::OperatorHandle& /*op*/, torch::jit::Stack* stack) {
  const Call call = call_in(*stack);
  stack->emplace_back(forward(call));
}

void boxed_backward(const c10::OperatorHandle& /*op*/, torch::jit::Stack* stack) {
  const Call call = call_in(*stack);
  Backward given;
  std::optional<at::Tensor> dsum;
  torch::jit::pop(*stack, given.dy, dsum, given.source, given.stats, given.x_dtype, given.sum_dtype, given.needs);
  given.dsum = dsum.value_or(at::Tensor());
  stack->emplace_back(backward(given, call));
}

void boxed_differentiable(const c10::OperatorHandle& /*op*/, torch::jit::Stack* stack) {
  Call call = call_in(*stack);
  stack->emplace_back(differentiable(std::move(call), false));
}

void implement(torch::Library& library) {
  library.impl("norm_forward", torch::CppFunction::makeFromBoxedFunction<boxed_forward>());
  library.impl("norm_backward", torch::CppFunction::makeFromBoxedFunction<boxed_backward>());
}

}  // namespace

Tensors forward(const Call& call) {
  const at::Tensor& x = call.input(Role::x).toTensor();
  DeviceScope scope(x);
  const at::MemoryFormat format = format_of(call, x);
  NormCall described = describe(call, borrow_inputs(call, scope, format));
  Tensors results;
  results.reserve(3);
  const auto result = [&](at::IntArrayRef sizes, at::ScalarType dtype, at::MemoryFormat layout) {
    return scope.borrow(results.emplace_back(scope.empty(sizes, dtype, layout)));
  };
  detail::NormPass pass;
  pass.y = result(x.sizes(), call[Call::out_dtype].toOptional<at::ScalarType>().value_or(x.scalar_type()), format);
  if (call.has(Role::residual))
    pass.sum = result(x.sizes(), call.input(Role::residual).toTensor().scalar_type(), format);
  pass.stats = result({detail::stats_bytes(described)}, at::kByte, at::MemoryFormat::Contiguous);
  detail::run_unrecorded(std::move(described), std::move(pass));
  return results;
}

Tensors backward(const Backward& given, const Call& call) {
  const at::Tensor& source = given.source;
  DeviceScope scope(source);
  const at::MemoryFormat format = format_of(call, call.input(Role::x).toTensor());
  Inputs in = borrow_inputs(call, scope, format);
  detail::NormPass pass;
  pass.source = call.has(Role::branch_scale) ? scope.borrow(source) : in[Role::x];
  pass.dy = scope.borrow(given.dy), pass.dsum = scope.borrow(given.dsum);
  pass.stats = scope.borrow(given.stats);
  // One element stands for a tensor of which only the shape and the dtype matter. The statistics have room for it.
  const auto unread = [&](at::ScalarType dtype) {
    return from_blob(given.stats.const_data_ptr(), pass.source.shape(), {dtype_of(dtype), pass.source.device()},
                     std::vector<int64_t>(source.dim()));
  };
  if (given.x_dtype != call.input(Role::x).toTensor().scalar_type()) in[Role::x] = unread(given.x_dtype);
  if (call.has(Role::residual) && given.sum_dtype != source.scalar_type()) in[Role::residual] = unread(given.sum_dtype);
  NormCall described = describe(call, in);
  const auto is_like_x = [&](const at::Tensor& other) {
    return other.sizes() == source.sizes() && other.device() == source.device();
  };
  TORCH_CHECK(is_like_x(given.dy) && is_like_x(call.input(Role::x).toTensor()) &&
                  (!given.dsum.defined() || is_like_x(given.dsum)) && given.stats.device() == source.device() &&
                  given.stats.is_contiguous() &&
                  static_cast<int64_t>(given.stats.nbytes()) == detail::stats_bytes(described),
              "norma::norm_backward: got other gradients or statistics, but needs those of its forward pass");

  Tensors grads;
  for (int role = 0; role < Role::kDifferentiable; ++role) {
    if ((given.needs >> role & 1) == 0) continue;
    const at::Tensor& input = call.input(role).toTensor();
    const auto dtype =
        role == Role::x ? given.x_dtype : (role == Role::residual ? given.sum_dtype : input.scalar_type());
    const bool has_format = role <= Role::residual || role == Role::gate;
    pass.grads[role] = scope.borrow(
        grads.emplace_back(scope.empty(input.sizes(), dtype, has_format ? format : at::MemoryFormat::Contiguous)));
  }
  detail::run_unrecorded(std::move(described), std::move(pass));
  return grads;
}

TORCH_LIBRARY(norma, library) {
  const std::vector<at::Tag> tags = {at::Tag::pt2_compliant_tag};
  library.def(c10::str("norm(", kArguments, ") -> Tensor[]").c_str(), tags);
  library.def(c10::str("norm_forward(", kArguments, ") -> Tensor[]").c_str(), tags);
  library.def(c10::str("norm_backward(", kBackward, ", ", kArguments, ") -> Tensor[]").c_str(), tags);
  library.impl("norm", torch::dispatch(c10::DispatchKey::CompositeImplicitAutograd,
                                       torch::CppFunction::makeFromBoxedFunction<boxed_differentiable>()));
}
TORCH_LIBRARY_IMPL(norma, CPU, library) { implement(library); }
#if NORMA_HAS_CUDA
TORCH_LIBRARY_IMPL(norma, CUDA, library) { implement(library); }
#endif

}  // namespace norma::pytorch
