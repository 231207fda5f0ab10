// Copies between layouts, dtypes and devices, and changes in place.
#include <norma/create.hpp>
#include <utility>

#include "core/autograd/tape.hpp"
#include "core/base/trace.hpp"
#include "core/tensor/fingerprint.hpp"
#include "core/tensor/layout.hpp"
#include "core/tensor/map.hpp"
#include "core/tensor/unloaded.hpp"

namespace norma {
namespace detail {
namespace {

/// The source's wide dtype holds its values exactly, so they are rounded once, when they are stored.
void copy_on_device(const View& out, const Tensor& source) { map_into(out, MapOp::copy, source.dtype(), {source}); }

Tensor transfer(const Tensor& source, Device device) {
  Tensor from = packed(source);
  if (from.device().is_cuda() && device.is_cuda()) from = transfer(from, Device::cpu());
  Tensor to = empty(from.shape(), {from.dtype(), device});
  const std::size_t bytes = from.numel() * size_of(from.dtype());
  if (device.is_cuda()) {
    backend_of(to).upload(array_of(to).data, array_of(from).data, bytes);
  } else {
    backend_of(from).download(array_of(to).data, array_of(from).data, bytes);
  }
  note_work(to.impl(), from);
  return to;
}

/// Counts a change in place. `pass` is the pass of a tape that the new values come from, or 0.
void note_write(const Tensor& target, std::uint64_t pass) {
  Storage& storage = *target.impl().storage;
  const std::uint64_t version = ++storage.version;
  if (pass != 0) {
    storage.copy_version = version;
    storage.copy_pass = pass;
  } else if (storage.copy_pass != 0 && storage.block && has_layout(target, layout_of(target)) &&
             std::cmp_equal(target.numel() * size_of(target.dtype()), storage.block->bytes)) {
    storage.copy_pass = 0;  // nothing is left of the copy
  }
}

}  // namespace

AddressRange address_range(const View& view) {
  auto first = reinterpret_cast<std::intptr_t>(view.storage->data) + view.offset * size_of(view.dtype);
  std::intptr_t last = first + size_of(view.dtype);
  for (int axis = 0; axis < view.shape.rank(); ++axis) {
    last += (view.size(axis) - 1) * view.strides[axis] * size_of(view.dtype);
  }
  return {first, last};
}

Tensor copy_of(const Tensor& tensor, const TensorOptions& options) {
  if (tensor.device() != options.device) return packed(transfer(tensor, options.device), options.dtype);
  Tensor copy = empty(tensor.shape(), options);
  copy_on_device(copy.impl(), tensor);
  return copy;
}

Tensor packed(const Tensor& tensor, DType dtype) {
  if (!tensor.defined() || (tensor.dtype() == dtype && tensor.is_contiguous())) return tensor;
  return copy_of(tensor, {dtype, tensor.device()});
}

Tensor packed(const Tensor& tensor) { return tensor.defined() ? packed(tensor, tensor.dtype()) : tensor; }

}  // namespace detail

void Tensor::copy_from(const Tensor& source) {
  const backend::Trace trace("copy_from");
  detail::require_defined("copy_from", "the target", *this);
  detail::require_defined("copy_from", "the source", source);
  detail::broadcast_view("copy_from", source, shape());
  for (int axis = 0; axis < rank(); ++axis) {
    if (size(axis) > 1 && stride(axis) == 0) {
      fail("copy_from: axis {} of the target is expanded, but each element needs a place of its own", axis);
    }
  }
  if (detail::is_changed_already(impl().storage->maker)) return;
  const bool direct = source.device() == device() && !detail::may_overlap(impl(), source.impl());
  const detail::TapeImpl* tape = detail::recording_tape();
  const std::uint64_t pass = tape != nullptr && is_floating(dtype()) ? tape->pass_of(source) : 0;
  const Tensor values = direct ? source : detail::copy_of(source, {source.dtype(), device()});
  detail::overwrite(*this, [&] { detail::copy_on_device(impl(), values); });
  detail::inherit_unloaded(*this);
  detail::note_write(*this, pass);
}

void Tensor::fill(double value) {
  const backend::Trace trace("fill");
  detail::require_defined("fill", "the target", *this);
  if (detail::is_changed_already(impl().storage->maker)) return;
  // Where the value is exact in f32, the narrower arithmetic does.
  const DType compute = static_cast<float>(value) == value && dtype() != DType::f64 ? DType::f32 : DType::f64;
  detail::overwrite(*this, [&] { detail::map_into(impl(), detail::MapOp::copy, compute, {value}); });
  detail::note_write(*this, 0);
}

}  // namespace norma
