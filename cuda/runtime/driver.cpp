// The few calls of CUDA's driver that its runtime has no form of. They may be used only if there is a GPU.
#include <cuda.h>
#include <dlfcn.h>

#include <atomic>

#include "cuda/runtime/context.hpp"

namespace norma::gpu {
namespace {

/// Null if the driver, which the runtime has loaded, is too old to have the function.
template <class Function>
Function* driver_function(const char* name) {
  static void* const driver = dlopen("libcuda.so.1", RTLD_NOW);
  return reinterpret_cast<Function*>(dlsym(driver, name));
}

}  // namespace

cudaError_t push_primary_context(int device) {
  static const auto get_device = driver_function<decltype(cuDeviceGet)>("cuDeviceGet");
  static const auto retain = driver_function<decltype(cuDevicePrimaryCtxRetain)>("cuDevicePrimaryCtxRetain");
  static const auto push = driver_function<decltype(cuCtxPushCurrent)>("cuCtxPushCurrent_v2");
  // They are retained until the program ends.
  static auto* const contexts = new std::vector<std::atomic<CUcontext>>(device_count());
  CUcontext context = (*contexts)[device];
  CUresult status = CUDA_SUCCESS;
  if (context == nullptr) {
    CUdevice handle = 0;
    status = get_device(&handle, device);
    if (status == CUDA_SUCCESS) status = retain(&context, handle);
    if (status == CUDA_SUCCESS) (*contexts)[device] = context;
  }
  // The runtime's errors have the numbers of the driver's.
  return static_cast<cudaError_t>(status == CUDA_SUCCESS ? push(context) : status);
}

void pop_context() noexcept {
  static const auto pop = driver_function<decltype(cuCtxPopCurrent)>("cuCtxPopCurrent_v2");
  CUcontext popped = nullptr;
  pop(&popped);
}

bool is_in_green_context(cudaStream_t stream) {
  // Drivers and headers before CUDA 12.4 have no green contexts.
  static const auto get = driver_function<CUresult(CUstream, void**)>("cuStreamGetGreenCtx");
  void* green = nullptr;
  return get != nullptr && get(stream, &green) == CUDA_SUCCESS && green != nullptr;
}

}  // namespace norma::gpu
