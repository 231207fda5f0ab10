#include "core/tensor/by_products.hpp"

#include <norma/create.hpp>
#include <norma/ops.hpp>
#include <utility>

#include "core/tensor/capture_record.hpp"

namespace norma::detail {

bool takes_by_products(const Tensor& tensor) {
  const Storage& storage = *tensor.impl().storage;
  return storage.device.is_cuda() && storage.block && !storage.is_exposed && checkpoint_run() == 0 &&
         tensor.is_contiguous() && std::cmp_equal(tensor.numel() * size_of(tensor.dtype()), storage.block->bytes);
}

void leave_by_products(const Tensor& tensor, Tensor rounded, Tensor column_sums) {
  Storage& storage = *tensor.impl().storage;
  storage.by_products = {std::move(rounded), std::move(column_sums), storage.version, storage.capture};
}

Tensor rounded_by_product(const Tensor& tensor, DType dtype) {
  Storage& storage = *tensor.impl().storage;
  // Both runs of a checkpoint have to do the same work.
  if (tensor.dtype() != DType::f32 || size_of(dtype) != 2 || checkpoint_run() != 0) return {};
  storage.rounded_to.store(dtype, std::memory_order_relaxed);
  const Tensor& rounded = storage.by_products.rounded;
  if (!rounded.defined() || rounded.dtype() != dtype) return {};
  array_of(tensor);  // which notes a capture
  if (!storage.by_products_hold()) return {};
  if (CaptureRecord* capture_record = CaptureRecord::current()) capture_record->note_rounded(tensor, rounded);
  View view = tensor.impl();
  view.storage = rounded.impl().storage, view.dtype = dtype;
  return make_tensor(std::move(view));
}

Tensor column_sums_by_product(const Tensor& tensor) {
  Storage& storage = *tensor.impl().storage;
  if (!storage.by_products.column_sums.defined() || !storage.by_products_hold() || !takes_by_products(tensor))
    return {};
  // As their sole owner, a bias takes the sums with no copy.
  const Tensor parts = std::exchange(storage.by_products.column_sums, {});
  if (parts.size(1) != tensor.size(-1)) return {};
  return parts.size(0) == 1 ? parts.reshape(parts.size(1)) : sum(parts, 0);
}

Tensor next_rounded_copy(const Tensor& parameter) {
  Storage& storage = *parameter.impl().storage;
  Tensor rounded = std::exchange(storage.by_products, {}).rounded;
  const DType dtype = storage.rounded_to.exchange(DType::f32, std::memory_order_relaxed);
  // The copy of a huge weight is left to the tape, which frees it before the weight's gradient needs memory.
  constexpr int64_t kMostElements = 1 << 25;
  if (dtype == DType::f32 || !takes_by_products(parameter) || parameter.numel() > kMostElements) return {};
  array_of(parameter);
  if (storage.capture != nullptr) return {};
  // A tape may still need the old values.
  if (!rounded.defined() || rounded.dtype() != dtype || rounded.impl().storage.use_count() > 1) {
    const MemoryStats memory = memory_stats(parameter.device());
    if (memory.in_use + parameter.numel() * size_of(dtype) > memory.peak) return {};
    rounded = empty(parameter.shape(), {dtype, parameter.device()});
  }
  ++rounded.impl().storage->version;
  if (CaptureRecord* capture_record = CaptureRecord::current()) capture_record->note_rounded(parameter, rounded);
  return rounded;
}

}  // namespace norma::detail
