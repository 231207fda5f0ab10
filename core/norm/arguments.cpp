#include "core/norm/arguments.hpp"

#include <norma/create.hpp>

namespace norma::kernels {

using namespace detail;

Arguments::Arguments(const NormCall& call, Rows rows)
    : op_(call.name), x_(call.in[Role::x]), rows_(rows), is_plain_(call.is_plain) {
  static constexpr std::array<std::string_view, Role::kCount> kNames = {
      "x",    "residual",     "weight", "bias", "scale",        "shift",       "branch_scale",
      "gate", "padding_mask", "cos",    "sin",  "running_mean", "running_var", "counter"};
  const Tensor &weight = call.in[Role::weight], &bias = call.in[Role::bias];
  if (is_plain_ && weight.defined() && bias.defined() && bias.dtype() != weight.dtype()) {
    fail("{}: bias is {}, but needs its weight's {}", op_, bias.dtype(), weight.dtype());
  }
  if (!is_plain_ && call.memory_efficient)
    fail("{}: got memory_efficient, but the backward pass of a step needs x", op_);
  for (int role = 0; role < Role::kCount; ++role) {
    if (!call.in[role].defined()) continue;
    if (role == Role::residual) require_like(kNames[role], call.in[role], x_.shape(), x_.dtype());
    add(kNames[role], call.in[role], role <= Role::residual ? Kind::like_x : Kind::parameter, false);
  }
}

void Arguments::input_like_x(std::string_view name, const Tensor& tensor, DType dtype) {
  require_like(name, tensor, x_.shape(), dtype);
  add(name, tensor, Kind::like_x, false);
}

const Tensor& Arguments::result_like_x(std::string_view name, const Tensor& tensor, DType dtype) {
  require_like(name, tensor, x_.shape(), dtype);
  return add_result(name, tensor, Kind::like_x);
}

const Tensor& Arguments::result(std::string_view name, const Tensor& tensor, const Shape& shape, DType dtype) {
  require_like(name, tensor, shape, dtype);
  return add_result(name, tensor, Kind::parameter);
}

std::span<std::byte> Arguments::bytes(std::string_view name, const Tensor& tensor, int64_t needed, bool written) {
  if (!tensor.defined() && needed == 0) return {};
  if (!tensor.defined()) fail("{}: {} is undefined, but needs {} bytes", op_, name, needed);
  if (tensor.dtype() != DType::u8 || tensor.numel() < needed) {
    fail("{}: {} is {} {}, but needs {} or more of u8", op_, name, tensor.dtype(), tensor.shape(), needed);
  }
  add(name, tensor, Kind::bytes, written);
  return {array_of(tensor).as<std::byte>(), static_cast<std::size_t>(needed)};
}

const Tensor& Arguments::add_result(std::string_view name, const Tensor& tensor, Kind kind) {
  const View& view = tensor.impl();
  for (int axis = 0; axis < view.shape.rank(); ++axis) {
    if (view.strides[axis] == 0 && view.size(axis) > 1 && tensor.numel() > 0) {
      fail("{}: axis {} of {} is expanded, but each element needs a place of its own", op_, axis, name);
    }
  }
  if (add(name, tensor, kind, true)) return tensor;
  return temporaries_.emplace_front(empty(tensor.shape(), tensor.options()), tensor).first;
}

bool Arguments::add(std::string_view name, const Tensor& tensor, Kind kind, bool written) {
  require_same_device(op_, name, tensor, x_);
  if (tensor.numel() == 0) return true;
  const bool is_contiguous = tensor.is_contiguous(), is_strict = is_plain_ || kind == Kind::bytes;
  if (is_strict && !is_contiguous && (kind != Kind::like_x || rows_ == Rows::contiguous)) {
    fail("{}: {} is strided, but needs to be contiguous", op_, name);
  }
  if (is_strict && is_contiguous && kind != Kind::parameter && !is_aligned(tensor)) {
    fail("{}: {} is at address {}, but needs a multiple of {}", op_, name, tensor.data_ptr(), kNormAlignment);
  }
  const AddressRange range = address_range(tensor.impl());
  for (const Known& other : std::span(known_).first(count_)) {
    if (!(written || other.written) || !range.meets(other.range)) continue;
    // Slices of one packed projection lie between one another, so their ranges say nothing about an overlap.
    if (kind != Kind::bytes && !(is_contiguous && other.is_contiguous)) return false;
    fail("{}: {} overlaps {}, but a result needs memory of its own", op_, name, other.name);
  }
  known_.at(count_++) = {name.data(), tensor.impl().storage.get(), range, written, is_contiguous};
  tensor.impl().storage->is_exposed.store(true, std::memory_order_relaxed);  // these jobs leave no fingerprints
  return true;
}

void Arguments::finish() {
  for (auto& [temporary, place] : temporaries_) place.copy_from(temporary);
  for (const Known& known : std::span(known_).first(count_)) {
    if (known.written) ++known.storage->version;
  }
}

void Arguments::require_like(std::string_view name, const Tensor& tensor, const Shape& shape, DType dtype) const {
  require_defined(op_, name, tensor);
  if (tensor.shape() != shape || tensor.dtype() != dtype) {
    fail("{}: {} is {} {}, but needs to be {} {}", op_, name, tensor.dtype(), tensor.shape(), dtype, shape);
  }
}

}  // namespace norma::kernels
