#include <cmath>

#include "core/tensor/capture_record.hpp"
#include "core/tensor/unloaded.hpp"

namespace norma {

detail::TensorImpl& Tensor::impl() const {
  if (!defined()) fail("Tensor: got an undefined tensor, but this use needs a defined one");
  return *impl_;
}

Shape Tensor::shape() const { return impl().shape; }
std::int64_t Tensor::size(int axis) const { return impl().shape[axis]; }
std::int64_t Tensor::stride(int axis) const {
  return impl().strides[detail::checked_axis("stride", axis, impl().shape)];
}
std::int64_t Tensor::numel() const { return impl().shape.numel(); }
int Tensor::rank() const { return impl().shape.rank(); }
DType Tensor::dtype() const { return impl().dtype; }
Device Tensor::device() const { return impl().storage->device; }
TensorOptions Tensor::options() const { return {dtype(), device()}; }

void* Tensor::data_ptr() const {
  impl().storage->is_exposed.store(true, std::memory_order_relaxed);
  void* data = nullptr;
  detail::overwrite(*this, [&] { data = detail::array_of(impl()).data; });  // as the caller may
  return data;
}

Tensor Tensor::detach() const {
  Tensor constant = detail::make_tensor(impl());
  constant.impl().is_frozen = impl().is_leaf || impl().is_frozen;
  return constant;
}

bool Tensor::is_contiguous() const {
  const detail::View& view = impl();
  std::int64_t expected = 1;
  for (int axis = rank() - 1; axis >= 0; --axis) {
    if (view.size(axis) != 1 && view.strides[axis] != expected) return numel() == 0;
    expected *= view.size(axis);
  }
  return true;
}

bool Tensor::is_sole_owner() const {
  return impl_.use_count() == 1 && impl().storage.use_count() == 1 && impl().storage->block != nullptr;
}

void Tensor::require_one_element() const {
  detail::require_defined("item", "the tensor", *this);
  if (numel() != 1) fail("item: got shape {}, but needs one element", shape());
}

void Tensor::read_into(void* host, DType dtype) const {
  const Tensor source = detail::packed(*this, dtype);
  detail::backend_of(source).download(host, detail::array_of(source).data, numel() * size_of(dtype));
}

namespace detail {

Tensor make_tensor(View view) { return Tensor(std::make_shared<TensorImpl>(std::move(view))); }

backend::Array array_of(const View& view) {
  Storage& storage = *view.storage;
  if (storage.data == nullptr) return {nullptr, view.dtype};
  if (storage.unloaded) note_use_of_unloaded(storage);
  CaptureRecord* capture_record = CaptureRecord::current();
  if (capture_record != nullptr) capture_record->note_use(view.storage);
  if (storage.device.is_cuda()) {
    backend::Backend& gpu = backend::backend_of(storage.device);
    const backend::Timeline* timeline = storage.block ? gpu.allocator().note_use(*storage.block) : nullptr;
    if (!storage.block) gpu.follow_default_stream();
    if (capture_record == nullptr && timeline != nullptr && timeline->is_capture()) storage.capture = timeline;
  }
  return backend::Array{storage.data, view.dtype} + view.offset;
}

backend::Array array_of(const Tensor& tensor) { return tensor.defined() ? array_of(tensor.impl()) : backend::Array{}; }

void rebind(Tensor& tensor, const Tensor& replacement) {
  TensorImpl& impl = tensor.impl();
  if (impl.grad.defined()) impl.grad = copy_of(grad_to_read(tensor), replacement.options());
  abandon_buffer(tensor);
  static_cast<View&>(impl) = replacement.impl();
  impl.version = impl.storage->version;
}

void require_defined(std::string_view op, std::string_view name, const Tensor& tensor) {
  if (!tensor.defined()) fail("{}: {} is undefined, but needs to be a tensor", op, name);
}

void require_floating(std::string_view op, std::string_view name, const Tensor& tensor) {
  require_defined(op, name, tensor);
  if (!is_floating(tensor.dtype())) fail("{}: {} is {}, but needs f64, f32, f16 or bf16", op, name, tensor.dtype());
}

void require_floating_dtype(std::string_view op, DType dtype) {
  if (!is_floating(dtype)) fail("{}: got dtype {}, but needs f64, f32, f16 or bf16", op, dtype);
}

void require_same_device(std::string_view op, std::string_view name, const Tensor& tensor, const Tensor& first) {
  require_defined(op, name, tensor);
  if (tensor.device() != first.device()) {
    fail("{}: {} is on {}, but needs to be on {} with the first input", op, name, tensor.device(), first.device());
  }
}

double checked_non_negative(std::string_view op, std::string_view name, double value) {
  if (!(value >= 0) || std::isinf(value)) fail("{}: {} is {}, but needs to be finite and 0 or more", op, name, value);
  return value;
}

}  // namespace detail
}  // namespace norma
