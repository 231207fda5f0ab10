#include "core/ops/norm/user_arguments.hpp"

namespace norma::kernels {

using namespace detail;

namespace {

constexpr int kAlignment = 16;

}  // namespace

Arguments::Arguments(const NormCall& call, Rows rows) : op_(call.name), x_(call.x), rows_(rows) {
  if (call.weight.defined() && call.bias.defined() && call.bias.dtype() != call.weight.dtype()) {
    fail("{}: bias is {}, but needs its weight's {}", op_, call.bias.dtype(), call.weight.dtype());
  }
  add_rows("x", x_, false);
  if (call.residual.defined()) like_x("residual", call.residual, x_.dtype(), false);
  add("weight", call.weight);
  add("bias", call.bias);
  add("padding_mask", call.padding_mask);
}

Arguments::Arguments(std::string_view op, const Tensor& x) : op_(op), x_(x), takes_views_(true) {
  require_floating(op, "x", x);
  add("x", x);
}

void* Arguments::like_x(std::string_view name, const Tensor& tensor, DType dtype, bool written) {
  require_like(name, tensor, x_.shape(), dtype);
  return add_rows(name, tensor, written);
}

void* Arguments::add_rows(std::string_view name, const Tensor& tensor, bool written) {
  if (rows_ == Rows::contiguous || tensor.is_contiguous()) return add(name, tensor, kAlignment, written);
  require_same_device(op_, name, tensor, x_);
  return check_overlap(name, tensor, written);
}

backend::Array Arguments::gradient(std::string_view name, const Tensor& grad, const Tensor& parameter) {
  if (!grad.defined()) return {};
  if (!parameter.defined()) fail("{}: got {}, but that needs its parameter, which is undefined", op_, name);
  require_like(name, grad, parameter.shape(), parameter.dtype());
  return {add(name, grad, 1, true), grad.dtype()};
}

backend::Array Arguments::floating_result(std::string_view name, const Tensor& tensor, const Shape& shape) {
  require_floating(op_, name, tensor);
  require_like(name, tensor, shape, tensor.dtype());
  return {add(name, tensor, 1, true), tensor.dtype()};
}

std::span<std::byte> Arguments::bytes(std::string_view name, const Tensor& tensor, int64_t needed, bool written) {
  if (!tensor.defined() && needed == 0) return {};
  if (!tensor.defined()) fail("{}: {} is undefined, but needs {} bytes", op_, name, needed);
  if (tensor.dtype() != DType::u8 || tensor.numel() < needed) {
    fail("{}: {} is {} {}, but needs {} or more of u8", op_, name, tensor.dtype(), tensor.shape(), needed);
  }
  return {static_cast<std::byte*>(add(name, tensor, kAlignment, written)), static_cast<std::size_t>(needed)};
}

void* Arguments::add(std::string_view name, const Tensor& tensor, int alignment, bool written) {
  if (!tensor.defined()) return nullptr;
  require_same_device(op_, name, tensor, x_);
  if (tensor.numel() == 0) return nullptr;
  if (!tensor.is_contiguous()) {
    // Slices of one packed projection lie between one another, so their ranges say nothing about an overlap.
    if (takes_views_) return nullptr;
    fail("{}: {} is strided, but needs to be contiguous", op_, name);
  }
  void* data = tensor.data_ptr();
  if (!takes_views_ && reinterpret_cast<std::uintptr_t>(data) % alignment != 0) {
    fail("{}: {} is at address {}, but needs a multiple of {}", op_, name, data, alignment);
  }
  return check_overlap(name, tensor, written);
}

void* Arguments::check_overlap(std::string_view name, const Tensor& tensor, bool written) {
  for (const Known& other : std::span(known_).first(count_)) {
    if ((written || other.written) && may_overlap(tensor.impl(), other.tensor->impl())) {
      fail("{}: {} overlaps {}, but a result needs memory of its own", op_, name, other.name);
    }
  }
  known_.at(count_++) = {name, &tensor, written};
  return array_of(tensor).data;
}

void Arguments::count_changes() const {
  for (const Known& known : std::span(known_).first(count_)) {
    if (known.written) ++known.tensor->impl().storage->version;
  }
}

void Arguments::require_like(std::string_view name, const Tensor& tensor, const Shape& shape, DType dtype) const {
  require_defined(op_, name, tensor);
  if (tensor.shape() != shape || tensor.dtype() != dtype) {
    fail("{}: {} is {} {}, but needs to be {} {}", op_, name, tensor.dtype(), tensor.shape(), dtype, shape);
  }
}

void refuse_unused_gradients(std::string_view op, const RowNormGrads& grads, const RowNormOptions& options) {
  const auto refuse = [&](std::string_view name, const Tensor& grad, std::string_view needed, const Tensor& option) {
    if (grad.defined() && !option.defined()) fail("{}: got {}, but that needs the option {}", op, name, needed);
  };
  refuse("dscale", grads.dscale, "scale", options.scale);
  refuse("dshift", grads.dshift, "shift", options.shift);
  refuse("dgate", grads.dgate, "gate", options.gate);
  refuse("dbranch_scale", grads.dbranch_scale, "branch_scale", options.branch_scale);
  refuse("dresidual", grads.dresidual, "branch_scale", options.branch_scale);
}

}  // namespace norma::kernels
