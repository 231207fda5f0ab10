#include "python/tensors.hpp"

#include <ATen/EmptyTensor.h>
#include <ATen/Parallel.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <dlfcn.h>
#include <omp.h>

#include <mutex>
#include <norma/create.hpp>
#include <string>

#include "core/backend/backend.hpp"
#include "python/call.hpp"

namespace norma::pytorch {
namespace {

Device device_of(c10::Device device) { return device.is_cuda() ? Device::cuda(device.index()) : Device::cpu(); }

/// The function is in PyTorch's CUDA library, which a build against the CPU's PyTorch cannot link.
void* current_torch_stream(int device) {
  static const auto get = reinterpret_cast<int32_t (*)(int32_t, void**)>(
      dlsym(dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD), "aoti_torch_get_current_cuda_stream"));
  void* stream = nullptr;
  TORCH_CHECK(get != nullptr && get(device, &stream) == 0, "norma_torch: got a CUDA tensor, but needs its stream");
  return stream;
}

/// It allocates on the current device.
c10::Allocator* allocator_of(bool is_cuda) {
  return is_cuda ? at::detail::getCUDAHooks().getCUDADeviceAllocator() : c10::GetCPUAllocator();
}

/// Norma's temporaries then count in PyTorch's statistics, and belong to its streams and CUDA graphs.
void lend_allocator(c10::Device device) {
  struct Lent : backend::Block {
    c10::DataPtr memory;
  };
  backend::backend_of(device_of(device)).allocator().borrow_from([device](std::size_t bytes) {
    c10::DataPtr memory = allocator_of(device.is_cuda())->allocate(bytes);
    return backend::CachingAllocator::Handle(new Lent{{memory.get(), bytes}, std::move(memory)},
                                             [](backend::Block* block) { delete static_cast<Lent*>(block); });
  });
}

}  // namespace

DType dtype_of(at::ScalarType dtype) {
  static constexpr std::array<std::pair<at::ScalarType, DType>, 8> kPairs = {{{at::kFloat, DType::f32},
                                                                              {at::kBFloat16, DType::bf16},
                                                                              {at::kHalf, DType::f16},
                                                                              {at::kDouble, DType::f64},
                                                                              {at::kByte, DType::u8},
                                                                              {at::kLong, DType::i64},
                                                                              {at::kInt, DType::i32},
                                                                              {at::kBool, DType::boolean}}};
  for (const auto& [theirs, ours] : kPairs) {
    if (theirs == dtype) return ours;
  }
  throw Refusal(c10::str("norma_torch: got a tensor of ", dtype, ", but needs f64, f32, f16 or bf16"));
}

bool is_element_aligned(const at::Tensor& tensor) {
  return backend::are_aligned(tensor.element_size(), tensor.const_data_ptr());
}

DeviceScope::DeviceScope(const at::Tensor& x) {
  const c10::Device device = x.device();
  static std::array<std::once_flag, 1 + std::numeric_limits<int8_t>::max()> lent;  // the CPU's, and each GPU's
  std::call_once(lent.at(device.is_cuda() ? 1 + device.index() : 0), lend_allocator, device);
  if (device.is_cuda()) {
    device_.reset_device(device);
    stream_.emplace(current_torch_stream(device.index()), gpu::StreamGuard::Unordered{});
  } else {
    // PyTorch may have an OpenMP library of its own, and gives a thread its count only when that thread asks.
    omp_set_num_threads(at::get_num_threads());
  }
}

at::Tensor DeviceScope::empty(at::IntArrayRef sizes, at::ScalarType dtype, at::MemoryFormat format) const {
  const bool is_cuda = stream_.has_value();
  const c10::DispatchKeySet keys(is_cuda ? c10::DispatchKey::CUDA : c10::DispatchKey::CPU);
  return at::detail::empty_generic(sizes, allocator_of(is_cuda), keys, dtype, format);
}

Tensor DeviceScope::borrow(const at::Tensor& given) {
  if (!given.defined()) return {};
  const DType dtype = dtype_of(given.scalar_type());
  const bool is_usable = is_element_aligned(given) && !given.is_neg() && !given._is_zerotensor();
  const at::Tensor& tensor = is_usable ? given : copies_.emplace_back(given.clone());
  return from_blob(tensor.const_data_ptr(), Shape(tensor.sizes().begin(), tensor.sizes().end()),
                   {dtype, device_of(tensor.device())},
                   tensor.is_contiguous() ? std::vector<int64_t>() : tensor.strides().vec());
}

}  // namespace norma::pytorch
