#include <algorithm>
#include <norma/create.hpp>

#include "core/base/trace.hpp"
#include "core/tensor/capture_record.hpp"
#include "core/tensor/fingerprint.hpp"

namespace norma {

using namespace detail;

Tensor empty(const Shape& shape, const TensorOptions& options) {
  const int64_t count = shape.numel();
  if (count > (int64_t{1} << 62) / size_of(options.dtype)) {
    fail("empty: the byte count of {} {} overflows; it needs to be at most 2^62", options.dtype, shape);
  }
  backend::Backend& device = backend::backend_of(options.device);
  auto storage = std::make_shared<Storage>(options.device, nullptr);
  if (count > 0) {
    storage->block = device.allocator().allocate(count * size_of(options.dtype));
    storage->data = storage->block->data;
    if (CaptureRecord* capture_record = CaptureRecord::current()) capture_record->note_new(storage);
  }
  return Tensor(std::make_shared<TensorImpl>(std::move(storage), options.dtype, shape));
}

Tensor full(const Shape& shape, double value, const TensorOptions& options) {
  Tensor result = empty(shape, options);
  result.fill(value);
  return result;
}

Tensor zeros(const Shape& shape, const TensorOptions& options) { return full(shape, 0, options); }
Tensor ones(const Shape& shape, const TensorOptions& options) { return full(shape, 1, options); }

Tensor arange(int64_t count, const TensorOptions& options) {
  const backend::Trace trace("arange");
  if (count < 0) fail("arange: got a count of {}, but needs 0 or more", count);
  Tensor result = empty(count, options);
  if (count > 0) backend_of(result).generate({backend::Sequence::count_up, count, array_of(result), nullptr});
  return result;
}

Tensor from_blob(const void* data, const Shape& shape, const TensorOptions& options,
                 const std::vector<int64_t>& strides) {
  backend::backend_of(options.device);
  if (shape.numel() > 0 && data == nullptr) fail("from_blob: got a null pointer, but shape {} needs memory", shape);
  if (!backend::are_aligned(size_of(options.dtype), data)) {
    fail("from_blob: got address {}, but {} needs a multiple of {}", data, options.dtype, size_of(options.dtype));
  }
  auto storage = std::make_shared<Storage>(options.device, const_cast<void*>(data));
  Tensor result(std::make_shared<TensorImpl>(std::move(storage), options.dtype, shape));
  if (!strides.empty()) {
    if (std::ssize(strides) != shape.rank() || *std::min_element(strides.begin(), strides.end()) < 0) {
      fail("from_blob: got strides {}, but shape {} needs {} of them, each 0 or more", strides, shape, shape.rank());
    }
    std::ranges::copy(strides, result.impl().strides.begin());
  }
  return result;
}

Tensor detail::from_host(const void* data, std::size_t count, DType dtype, const Shape& shape) {
  if (static_cast<int64_t>(count) != shape.numel()) {
    fail("from_vector: got {} values, but shape {} needs {}", count, shape, shape.numel());
  }
  Tensor result = empty(shape, {dtype});
  backend::cpu_backend().upload(array_of(result).data, data, count * size_of(dtype));
  note_work(result.impl(), std::string_view(static_cast<const char*>(data), count * size_of(dtype)));
  return result;
}

Tensor tensor(std::initializer_list<std::initializer_list<double>> rows, const TensorOptions& options) {
  const std::size_t width = rows.size() == 0 ? 0 : rows.begin()->size();
  std::vector<double> values;
  for (const auto& row : rows) {
    if (row.size() != width) fail("tensor: got a row of {} values, but each needs {} as the first", row.size(), width);
    values.insert(values.end(), row);
  }
  return copy_of(from_vector(values, {rows.size(), width}), options);
}

}  // namespace norma
