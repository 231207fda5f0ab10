#include "python/tensors.hpp"

#include <dlfcn.h>
#include <omp.h>
#include <torch/csrc/stable/ops.h>

#include <algorithm>
#include <norma/create.hpp>
#include <norma/error.hpp>
#include <string>

namespace norma::pytorch {
namespace {

using torch::headeronly::IntHeaderOnlyArrayRef;
using Strides = std::array<int64_t, kMaxRank>;

/// The axis that is `position`-th in memory, the outermost first.
std::size_t axis_at(std::size_t position, std::size_t rank, Layout layout) {
  if (layout == Layout::row_major || position == 0) return position;
  return position + 1 == rank ? 1 : position + 1;
}

Strides dense_strides(IntHeaderOnlyArrayRef sizes, Layout layout) {
  Strides strides = {};
  int64_t stride = 1;
  for (std::size_t position = sizes.size(); position-- > 0;) {
    const std::size_t axis = axis_at(position, sizes.size(), layout);
    strides.at(axis) = stride;
    stride *= std::max<int64_t>(sizes[axis], 1);
  }
  return strides;
}

/// The stable ABI has some functions only in PyTorch's CUDA library, which a build against the CPU's PyTorch cannot
/// link.
template <class... Parameters>
auto cuda_function(const std::string& name) {
  void* found = dlsym(dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD), name.c_str());
  if (found == nullptr) throw Error("norma_torch: got a CUDA tensor, but needs " + name + " of libtorch_cuda.so");
  return reinterpret_cast<AOTITorchError (*)(Parameters...)>(found);
}

void* current_torch_stream(int device) {
  static const auto get = cuda_function<int32_t, void**>("aoti_torch_get_current_cuda_stream");
  void* stream = nullptr;
  TORCH_ERROR_CODE_CHECK(get(device, &stream));
  return stream;
}

}  // namespace

DType dtype_of(ScalarType dtype) {
  switch (dtype) {
    case ScalarType::Double:
      return DType::f64;
    case ScalarType::Float:
      return DType::f32;
    case ScalarType::Half:
      return DType::f16;
    case ScalarType::BFloat16:
      return DType::bf16;
    case ScalarType::Long:
      return DType::i64;
    case ScalarType::Int:
      return DType::i32;
    case ScalarType::Byte:
      return DType::u8;
    case ScalarType::Bool:
      return DType::boolean;
    default:
      throw Error(std::string("norma_torch: got a tensor of ") + toString(dtype) + ", but needs f64, f32, f16 or bf16");
  }
}

Device device_of(const TorchTensor& tensor) {
  return tensor.is_cuda() ? Device::cuda(tensor.get_device_index()) : Device::cpu();
}

Shape shape_of(const TorchTensor& tensor, Layout layout) {
  const IntHeaderOnlyArrayRef sizes = tensor.sizes();
  Shape shape;
  for (std::size_t position = 0; position < sizes.size(); ++position) {
    shape.push_back(sizes[axis_at(position, sizes.size(), layout)]);
  }
  return shape;
}

// The C function costs less than the stable `empty`, which goes through the dispatcher.
TorchTensor allocate(const TorchTensor& like, IntHeaderOnlyArrayRef sizes, ScalarType dtype, Layout layout) {
  int32_t device_type = 0;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_device_type(like.get(), &device_type));
  AtenTensorHandle handle = nullptr;
  TORCH_ERROR_CODE_CHECK(
      aoti_torch_empty_strided(static_cast<int64_t>(sizes.size()), sizes.data(), dense_strides(sizes, layout).data(),
                               torch::stable::detail::to<int32_t>(torch::stable::detail::from(dtype)), device_type,
                               like.get_device_index(), &handle));
  return TorchTensor(handle);
}

TorchTensor packed(const TorchTensor& tensor, Layout layout, int alignment) {
  const IntHeaderOnlyArrayRef sizes = tensor.sizes(), strides = tensor.strides();
  const Strides dense = dense_strides(sizes, layout);
  bool is_packed = reinterpret_cast<std::uintptr_t>(tensor.const_data_ptr()) % alignment == 0;
  for (std::size_t axis = 0; axis < sizes.size(); ++axis) is_packed &= sizes[axis] == 1 || strides[axis] == dense[axis];
  if (is_packed) return tensor;
  TorchTensor copy = allocate(tensor, sizes, tensor.scalar_type(), layout);
  return torch::stable::copy_(copy, tensor);
}

Tensor borrow(const TorchTensor& tensor, const Shape& shape) {
  return from_blob(tensor.const_data_ptr(), shape, {dtype_of(tensor.scalar_type()), device_of(tensor)});
}

// A tensor would cost more, and its making goes through the dispatcher.
Scratch gpu_scratch(int64_t bytes) {
  static const auto take = cuda_function<uint64_t, void**>("aoti_torch_cuda_caching_allocator_raw_alloc");
  static const auto give_back = cuda_function<void*>("aoti_torch_cuda_caching_allocator_raw_delete");
  void* data = nullptr;
  TORCH_ERROR_CODE_CHECK(take(bytes, &data));
  return {data, give_back};
}

DeviceScope::DeviceScope(Device device) {
  if (!device.is_cuda()) {
    // PyTorch may have an OpenMP library of its own, and gives a thread its count only when that thread asks.
    omp_set_num_threads(static_cast<int>(torch::stable::get_num_threads()));
    return;
  }
  device_.emplace(device.index());
  stream_.emplace(current_torch_stream(device.index()), gpu::StreamGuard::Unordered{});
}

}  // namespace norma::pytorch
